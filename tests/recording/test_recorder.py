import contextlib
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic import BACKWARD, FORWARD, Clock, Script

from lightning_prof.action_names import TOO_MANY_NAMES
from lightning_prof.actions import Role
from lightning_prof.faults import Faults
from lightning_prof.recording import nesting
from lightning_prof.recording.recorder import Recorder


def by_name(script):
    return {row["name"]: row for row in script.run().to_dict()["actions"]}


def test_self_time_and_statistics_are_exact():
    script = Script()
    for inner_s in [1] * 98 + [2, 7]:
        with script.inside("outer"):
            script.clock.wait(0.5)
            script.spend("inner", inner_s)
    rows = by_name(script)
    assert (rows["outer"]["total_s"], rows["outer"]["self_s"]) == (157, 50)
    assert [rows["inner"][key] for key in ("count", "mean_s", "median_s", "p99_s", "max_s")] == [100, 1.07, 1, 2, 7]


def test_kept_durations_stay_in_order_across_folds():
    script = Script()
    for number in range(1500):
        script.spend("a", number)
        if number % 400 == 0:
            script.session.recorder.fold()
    slot = [stats.name for stats in script.rank_data().state.actions].index("a")
    assert script.session.recorder.ledger.durations.kept_s(slot) == list(range(1500))


def test_recursion_counts_each_moment_once():
    script = Script()
    script.spend(("again", "again", "again"), 2)
    row = by_name(script)["again"]
    assert (row["count"], row["total_s"], row["self_s"]) == (3, 2, 2)


def test_overlapping_ranges_keep_their_own_totals():
    script = Script()
    first, second = script.inside("first"), script.inside("second")
    for edge in (first.__enter__, second.__enter__, lambda: first.__exit__(None, None, None)):
        edge()
        script.clock.wait(1)
    second.__exit__(None, None, None)
    rows = by_name(script)
    assert [(rows[name]["total_s"], rows[name]["self_s"]) for name in ("first", "second")] == [(2, 1), (2, 2)]


def test_a_range_can_go_from_one_hook_to_another():
    script = Script()
    span = script.inside("both")
    with script.inside("[Callback]C.on_train_batch_start"):
        span.__enter__()
    script.spend(FORWARD, 3)
    with script.inside("[Callback]C.on_train_batch_end"):
        span.__exit__(None, None, None)
    data = script.run().to_dict()
    assert (by_name(script)["both"]["total_s"], data["phases"]["forward"], data["notes"]) == (3, 3, [])


def test_an_action_left_open_is_closed_with_its_parent_and_disclosed():
    script = Script()
    with script.inside(FORWARD):
        script.inside("optimizer_step").__enter__()
        script.clock.wait(1)
    script.spend(BACKWARD, 2)
    assert by_name(script)["optimizer_step"]["total_s"] == 1
    assert "optimizer_step was left open" in script.run().summary()


def test_a_range_takes_its_phase_or_that_of_its_parent():
    script = Script()
    with script.inside(FORWARD):
        script.spend("plain", 1)
        with script.inside("tokenize", "data"):
            script.spend("deeper", 2)
    phases = script.run().to_dict()["phases"]
    assert (phases["forward"], phases["data"]) == (1, 2)


def test_validation_in_a_fit_is_one_phase_but_its_checkpoint_is_not():
    script = Script()
    script.session.recorder.ledger.nesting.checkpoint_callbacks.add("ModelCheckpoint")

    def after_epoch():
        script.validate(10, {"[Callback]ModelCheckpoint.on_validation_batch_end": 0.1})

    phases = script.train(100, after_epoch=after_epoch).run().to_dict()["phases"]
    assert [phases[key] for key in ("validation", "checkpoint", "data", "forward")] == [0.07, 1, 0.05, 0.65]


def test_a_week_in_one_action_is_exact():
    script = Script()
    for _ in range(5):
        script.spend("long", 7 * 86400)
        script.session.recorder.fold()
    assert by_name(script)["long"]["total_s"] == 35 * 86400


def test_names_past_the_limit_share_one_row():
    script = Script()
    for number in range(30_000):
        script.spend(f"name {number}", 1)
    script.spend(FORWARD, 5)
    rows = by_name(script)
    assert len(rows) <= nesting.MAX_NAMES + 2
    assert rows[TOO_MANY_NAMES]["count"] > 27_000
    assert (sum(row["self_s"] for row in rows.values()), rows[FORWARD]["self_s"]) == (30_005, 5)
    assert script.inside.cache_info().currsize < 7000
    assert "Names past the first" in script.run().summary()


def test_a_span_that_is_dropped_needs_no_garbage_collection():
    recorder = Script().session.recorder
    assert sys.getrefcount(recorder.plain_span("once")) == sys.getrefcount(object())


def test_nesting_past_the_limit_loses_no_time():
    script = Script()
    with contextlib.ExitStack() as stack:
        for depth in range(10_000):
            stack.enter_context(script.inside(f"level {depth % 150}"))
            script.clock.wait(1)
    script.spend("after", 1)
    run = script.run()
    assert sum(row["self_s"] for row in by_name(script).values()) == run.lead.wall_s == 10_001
    assert run.lead.nodes[-1].parent == 0
    assert "nested deeper than 100" in run.summary()
    assert run.to_html()


def test_a_range_that_leaks_in_every_step_leaves_the_account_whole():
    script = Script()

    def leak(step):
        with script.inside(FORWARD):
            script.inside("leak").__enter__()
        return 0.013

    data = script.train(400, {BACKWARD: leak}).run().to_dict()
    assert (data["phases"]["backward"], len(script.rank_data().nodes)) == (pytest.approx(5.2), 7)
    assert "never ended" in data["notes"][0]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["train", "train", "validate"]), st.sampled_from([4, 4, 4, 3, None]), st.integers(0, 9)
        )
    )
)
def test_each_row_has_its_own_step_size_epoch_and_flags(steps):
    session, expected, first = Script().session, [], set()
    take_step = session.each_call_a_step(lambda _, samples: setattr(session, "samples", samples))
    epochs = dict.fromkeys(session.loops, 0)
    for name, samples, chance in steps:
        session.loop = loop = session.loops[name]
        if chance == 0:
            epochs[name] += 1
            first.add(name)
            session.begin_pass(loop)
        session.epoch = epochs[name]
        if samples is not None:
            expected.append(
                (loop.index, sum(row[0] == loop.index for row in expected), epochs[name], samples, 2 * (name in first))
            )
            first.discard(name)
        take_step(None, samples)
        if chance == 1:
            session.recorder.fold()
    rows = session.snapshot()[1]["steps"]
    assert (
        list(zip(*(rows[key].tolist() for key in ("loop", "step", "epoch", "samples", "flags")), strict=True))
        == expected
    )


EDGES = st.lists(
    st.tuples(
        st.sampled_from(["start", "stop", "step", "fold"]),
        st.sampled_from(["a", "b", FORWARD, "optimizer_step", "[Python]gc"]),
        st.integers(0, 10**6),
    ),
    max_size=80,
)


def play(edges, folds):
    script = Script()
    session = script.session
    for what, name, microseconds in edges:
        script.clock.wait(microseconds / 1e6)
        if what == "step" and not session.begin_step(session.loops["train"]):
            session.samples = 1
            session.end_step()
        elif what == "start":
            script.inside(name).__enter__()
        elif what == "stop":
            script.inside(name).__exit__(None, None, None)
        elif what == "fold" and folds:
            session.recorder.fold()
    return script.rank_data()


@given(EDGES)
def test_self_times_sum_to_wall_time_for_any_order_of_events(edges):
    part = play(edges, folds=True)
    steps, _ = part.sample("steps")
    assert sum(node.self_ns for node in part.nodes) == sum(edge[2] for edge in edges) * 1000
    assert steps.self_s(np.zeros(len(part.nodes), int), 1)[:, 0] == pytest.approx(steps["wall_ns"] / 1e9)
    assert not any("failed" in note for note in part.state.notes)


@given(EDGES)
def test_where_the_folds_fall_changes_nothing(edges):
    one, other = play(edges, folds=True), play(edges, folds=False)
    assert (one.nodes, one.state.actions) == (other.nodes, other.state.actions)
    for key, column in one.sample("steps")[0].columns.items():
        assert column.tolist() == other.sample("steps")[0][key].tolist()


def test_ctrl_c_at_any_line_of_the_fold_loses_nothing():
    def run(interrupt_at):
        script = Script().train(3, {"early": 0.001})
        script.session.recorder.fold()
        script.train(4, {("late", "inner"): 0.002})
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            if (
                frame.f_code.co_name in ("fold", "_fold_or_give_up", "snapshot")
                and "recorder" in frame.f_code.co_filename
            ):
                return None  # Python takes no signal between their `finally` and what it undoes
            if (
                event == "line"
                and "lightning_prof/recording" in frame.f_code.co_filename
                and frame.f_code.co_name != "snapshot"
            ):
                lines += 1
                if lines == interrupt_at:
                    raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        with contextlib.suppress(KeyboardInterrupt):
            script.session.snapshot()
        sys.settrace(None)
        done = script.train(2).run()
        data = done.to_dict()
        return lines, (data["phases"], data["actions"], data["steps"], data["notes"], done.table("steps"))

    lines, expected = run(None)
    assert lines > 300
    for interrupt_at in range(1, lines, 7):
        assert run(interrupt_at)[1] == expected, interrupt_at


def test_actions_outside_a_stage_keep_their_names_and_times_for_months():
    clock = Clock()
    recorder = Recorder(clock, "other", Faults())
    day_s = 86_400
    for name, days in [("short", 1), ("long", 40), ("short", 2)]:
        with recorder.span(name):
            clock.wait(days * day_s)
        clock.wait(20 * day_s)
    totals = {each.name: (each.calls, each.total_ns / 1e9 / day_s) for each in recorder.snapshot().actions}
    assert totals == {"short": (2, 3), "long": (1, 40)}


@pytest.mark.parametrize("folds_in_the_pause", [False, True])
def test_a_pause_takes_no_time_whenever_the_events_are_folded(folds_in_the_pause):
    script = Script()
    recorder = script.session.recorder
    for _ in range(3):
        with script.inside("outer"):
            script.spend("inner", 2)
        recorder.pause()
        script.clock.wait(5000)
        if folds_in_the_pause:
            recorder.fold()
        recorder.resume()
    assert (by_name(script)["inner"]["total_s"], script.rank_data().state.wall_ns) == (6, 6e9)


def test_what_is_open_is_known_before_and_after_a_fold():
    script = Script()
    recorder = script.session.recorder
    hook = "[LightningModule]Net.teardown"
    script.spend(hook, 1)
    seen = [recorder.is_any_open([Role.HOOK])]
    with script.inside(hook):
        seen += [recorder.is_any_open([Role.HOOK]), recorder.is_any_open([Role.HOOK]), recorder.is_any_open([])]
    assert [*seen, recorder.is_any_open([Role.HOOK])] == [False, True, True, False, False]
