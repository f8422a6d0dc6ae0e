"""The user's own profiler works as it would without us, whenever it starts. And a trace has a limit."""

import cProfile
import pstats
import sys

import pytest
import torch
from torch import nn
from toys import Toy, capture_file, doing, fit, our_warnings, python, script, traced, weights, windows

from lightning_prof import AdvancedProfiler, Capture, PyTorchProfiler, SimpleProfiler


def in_a_window(tool, **options):
    return SimpleProfiler(captures=[Capture(tool, start=2, steps=3, options=options)])


@pytest.mark.parametrize("starts_at", [0, 3])
@pytest.mark.parametrize(
    "make",
    [
        lambda: in_a_window("python"),
        lambda: in_a_window("sample"),
        lambda: in_a_window("torch", with_stack=True),
        AdvancedProfiler,
    ],
    ids=["python", "sample", "torch with stacks", "by action"],
)
@pytest.mark.filterwarnings("ignore:lightning_prof")
def test_the_users_cprofile_misses_no_step(make, starts_at):
    theirs = cProfile.Profile()

    class Profiled(Toy):
        def on_train_batch_start(self, batch, index):
            if index == starts_at:
                theirs.enable()

    try:
        fit(profiler := make(), Profiled(), batches=9)
    finally:
        theirs.disable()
    calls = [
        row[0]
        for (file, _, name), row in pstats.Stats(theirs).stats.items()
        if name == "training_step" and file.endswith("toys.py")
    ]
    assert calls == [9 - starts_at]
    assert not any("failed" in note for note in profiler.run.to_dict()["notes"])
    assert sys.getprofile() is None


def test_a_window_that_gave_way_says_so_and_keeps_what_it_had(recwarn):
    def work(loop, index):
        if index == 3:
            with cProfile.Profile():
                pass

    fit(profiler := in_a_window("python"), doing(work))
    assert windows(profiler.run) == [("train", 2, 2)]
    assert ["ends early, in train step 3: it stands back" in each for each in our_warnings(recwarn)] == [True]


def test_every_kind_of_torch_profiler_may_start_inside_a_window():
    """In a process of its own, since getting this wrong is a crash."""
    body = """
        import concurrent.futures
        from torch.autograd import profiler as old, profiler_legacy as oldest

        def use(kind):
            with kind() as theirs:
                torch.ones(2).cumsum(0)
            events = theirs.events() if hasattr(theirs, "events") else getattr(theirs, "function_events", None)
            assert events is None or "aten::cumsum" in [event.name for event in events]

        for kind in (torch.profiler.profile, old.profile, old.emit_itt, oldest.profile):
            fit(ours := PyTorchProfiler(), doing(lambda _, index: index == 3 and use(kind)))
            assert windows(ours.run) == [("train", 2, 2)] and traced(capture_file(ours.run)) == [2, 3], kind

        def on_another_thread(loop, index):
            if index == 3:
                theirs = pool.submit(use, torch.profiler.profile)
                while not theirs.done() and not joins:
                    model.net(torch.ones(8))
                    time.sleep(0.05)
                theirs.result()

        pool = concurrent.futures.ThreadPoolExecutor()
        for joins in (False, True):
            fit(ours := PyTorchProfiler(), model := doing(on_another_thread))
            assert windows(ours.run) == [("train", 2, 2)] and model.seen["train"] == 6

        def outlasting(loop, index):
            if index == 3:
                pool.submit(theirs.start).result()

        pool, theirs = concurrent.futures.ThreadPoolExecutor(1), torch.profiler.profile()
        fit(PyTorchProfiler(), doing(outlasting))
        pool.submit(theirs.stop).result()
        use(torch.profiler.profile)
    """
    assert "stands back for another torch profiler" in python(script(body)).stderr


def deep():
    torch.manual_seed(0)
    return Toy(nn.Sequential(*(nn.Linear(8, 8) for _ in range(100))))


def events_in(profiler):
    part = profiler.run.lead
    return sum(row.count for row in part.result(part.captures[0]).operators)


def test_a_long_window_closes_near_its_limit_and_says_so(recwarn):
    profiler = SimpleProfiler(captures=[Capture("torch", steps=200, options={"max_events": 30_000})])
    assert weights(fit(profiler, deep(), batches=40)) == weights(fit(None, deep(), batches=40))
    ((_, _, steps),) = windows(profiler.run)
    assert 22_000 < events_in(profiler) < 50_000
    assert traced(capture_file(profiler.run)) == list(range(steps))
    assert ["limit of about 30,000 events" in each for each in our_warnings(recwarn)] == [True]
    assert "max_events" in profiler.summary()


def test_the_limit_follows_the_free_memory_and_holds_within_one_step(monkeypatch, recwarn):
    monkeypatch.setattr("lightning_prof.probes.memory.limits.free_bytes", lambda: 800_000)
    fit(profiler := PyTorchProfiler(schedule=None), deep())
    assert (windows(profiler.run), events_in(profiler) < 1000) == ([("train", 0, 1)], True)
    assert "the free memory has room for about 100 events" in our_warnings(recwarn)[0]


def test_a_schedule_opens_again_with_its_next_cycle():
    with pytest.warns(UserWarning, match="ends early"):
        fit(profiler := PyTorchProfiler(schedule={"wait": 1, "active": 3}, max_events=10), batches=9)
    assert windows(profiler.run) == [("train", 1, 1), ("train", 5, 1)]


def test_a_model_that_takes_memory_in_its_first_step_does_not_close_the_window(recwarn):
    kept = []
    model = doing(lambda loop, index: index == 0 and kept.append(torch.ones(50_000_000)))
    fit(profiler := SimpleProfiler(captures=[Capture("torch", steps=4)]), model)
    assert (windows(profiler.run), our_warnings(recwarn)) == ([("train", 0, 4)], [])


def test_alone_the_trace_has_its_limit_too():
    profiler, net = PyTorchProfiler(max_events=2000), deep().net
    with pytest.warns(UserWarning, match="ends early"):
        for _ in range(50):
            with profiler.profile("forward"):
                net(torch.ones(8))
    assert not torch.autograd._profiler_enabled()
    assert "aten::" in profiler.summary()


@pytest.mark.filterwarnings("ignore:.*ends early")
@pytest.mark.parametrize("is_in_the_model", [True, False])
def test_the_limit_holds_within_a_step_that_calls_a_large_module_again_and_again(is_in_the_model):
    cell = nn.LSTMCell(8, 8)

    def unroll(loop, index):
        state = None
        for _ in range(500):
            state = cell(torch.ones(1, 8), state)

    model = doing(unroll)
    if is_in_the_model:
        model.cell = cell
    fit(profiler := PyTorchProfiler(schedule=None, max_events=2000), model, batches=1)
    assert 500 < events_in(profiler) < 4000


def test_events_that_would_take_all_free_memory_are_dropped(monkeypatch, recwarn):
    monkeypatch.setattr("lightning_prof.probes.memory.limits.free_bytes", lambda: 8_000_000)
    model = doing(lambda *_: [torch.ones(1) for _ in range(5000)])
    assert fit(PyTorchProfiler(schedule=None, record_module_names=False), model, batches=2).seen["train"] == 2
    assert "would take all free memory, so they are lost" in our_warnings(recwarn)[0]
