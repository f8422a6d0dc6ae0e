"""The line sampler, in real fits. They run until enough has been sampled, however slow the machine is."""

import copy
import cProfile
import pstats
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from toys import Toy, doing, fit, loader, our_warnings, python, script, trainer, until, weights

from lightning_prof import ProfilerCallback, SimpleProfiler, load, native
from lightning_prof.probes.lines import line_counter

TABLE = {number: list(range(20)) for number in range(500)}


def samples_of(profiler, text):
    return sum(row["samples"] for row in profiler.run.to_dict()["lines"] if text in row["source"])


def has_found(profiler, kind):
    return any(finding["kind"] == kind for finding in profiler.run.to_dict()["findings"])


def fit_until(check, model, profiler=None, **options):
    profiler = profiler or SimpleProfiler()
    fit(profiler, model, batches=20_000, callbacks=[until(lambda: check(profiler))], **options)
    return profiler.run


def neighbours():
    return copy.deepcopy(TABLE)


def copying(loop, index):
    neighbours()


def test_a_line_has_its_source_its_phase_its_callers_and_what_it_calls():
    run = fit_until(lambda profiler: has_found(profiler, "hot_line"), doing(copying))
    data = load(".").to_dict()
    top = next(row for row in data["lines"] if row["function"] != "has_found")  # slow on a busy machine
    number = neighbours.__code__.co_firstlineno + 1
    assert (top["file"], top["line"], top["function"]) == (__file__, number, "neighbours")
    assert (top["phase"], top["where"], top["calls"]) == ("forward", "training", "copy.deepcopy")
    assert sum(row["total_s"] for row in data["lines"]) <= data["wall_s"]
    (finding,) = [each for each in data["findings"] if each["kind"] == "hot_line"]
    assert [place["function"] for place in finding["stack"]] == ["neighbours", "copying", "loss", "training_step"]
    assert f"at test_lines.py:{number}  return copy.deepcopy(TABLE)" in run.summary()
    assert "Your lines that took longest" in run.summary()


class Pairwise(Toy):
    def training_step(self, batch, index):
        rows = self.net(batch.repeat(5, 1))
        return sum([(one * other).sum() for one in rows for other in rows]) / 1e4


def test_a_loop_over_tiny_operators_is_counted_with_its_backward():
    run = fit_until(lambda profiler: profiler.run.lead.state.counted_lines, Pairwise())
    counted = run.lead.state.counted_lines[0]
    assert (counted.line, counted.carried) == (Pairwise.training_step.__code__.co_firstlineno + 2, False)
    assert 400 <= counted.runs <= 450
    assert counted.graph_nodes >= 800
    assert sys.gettrace() is None


def test_counting_tells_a_models_own_modules_from_one_that_is_called_for_each_row():
    layers = [torch.nn.Linear(2, 2) for _ in range(20)]
    rows = torch.ones(20, 2)

    def step():
        for layer in layers:
            layer(rows)
        for row in rows:
            layers[0](row)

    counter = line_counter.LineCounter([step.__code__])
    counter.start()
    step()
    counter.stop()
    found = {each.line - step.__code__.co_firstlineno: each for each in counter.result("train", 0)}
    assert [(found[line].runs, found[line].modules, found[line].module_calls) for line in (2, 4)] == [
        (20, 20, 20),
        (20, 1, 20),
    ]


def test_torch_still_numbers_its_graph_nodes():
    before = line_counter.graph_nodes_so_far()
    (torch.ones(1, requires_grad=True) * 2).sum()
    assert line_counter.graph_nodes_so_far() - before == 2


def test_it_can_be_turned_off():
    def work(loop, index):
        assert "lines" not in native.running.values()

    fit(profiler := SimpleProfiler(lines=False), doing(work))
    assert (profiler.run.to_dict()["lines"], profiler.run.lead.state.lines) == ([], None)
    with pytest.raises(TypeError, match="lines"):
        SimpleProfiler(lines="no")


def test_the_command_can_turn_it_off():
    python("-m", "lightning_prof", "run", "--no-lines", script("fit(None)"))
    assert load(".").lead.state.lines is None


def test_it_changes_no_weight():
    def trained(profiler):
        return weights(fit(profiler, Pairwise(), batches=60))

    assert trained(SimpleProfiler()) == trained(None)


def test_it_works_as_a_callback_and_in_a_plain_loop():
    callback = ProfilerCallback()
    enough = until(lambda: samples_of(callback.profiler, "deepcopy") > 5)
    trainer(callbacks=[callback, enough]).fit(doing(copying), loader(20_000))
    assert samples_of(callback.profiler, "deepcopy") > 5
    with SimpleProfiler() as profiler:
        for index in profiler.iterate(range(5000)):
            time.sleep(0.01)
            if index % 20 == 19 and samples_of(profiler, "time.sleep(0.01)"):
                break
    assert samples_of(profiler, "time.sleep(0.01)")


def test_a_trainer_on_another_thread_is_the_one_that_is_sampled():
    profiler = SimpleProfiler()
    thread = threading.Thread(
        target=fit_until, args=(lambda _: samples_of(profiler, "deepcopy"), doing(copying), profiler)
    )
    thread.start()
    thread.join()
    assert (samples_of(profiler, "deepcopy") > 0, samples_of(profiler, "thread.join")) == (True, 0)


def test_the_users_timer_signal_and_profiler_go_on_working(recwarn):
    ticks = []
    before = signal.signal(signal.SIGPROF, lambda *_: ticks.append(1))
    signal.setitimer(signal.ITIMER_PROF, 0.01, 0.01)
    try:
        with cProfile.Profile() as theirs:
            run = fit_until(lambda profiler: samples_of(profiler, "deepcopy") > 5, doing(copying))
        assert signal.getitimer(signal.ITIMER_PROF)[1] == pytest.approx(0.01)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    calls = {name: figures[0] for (_, _, name), figures in pstats.Stats(theirs).stats.items()}
    assert (bool(ticks), calls["neighbours"], our_warnings(recwarn)) == (True, run.lead.count("train"), [])


def test_a_debugger_or_coverage_keeps_its_hook():
    steps = []

    def trace(frame, event, argument):
        if frame.f_code is Pairwise.training_step.__code__:
            steps.append(1)

    sys.settrace(trace)
    try:
        run = fit_until(lambda profiler: samples_of(profiler, "for other in rows") > 100, Pairwise())
        assert sys.gettrace() is trace
    finally:
        sys.settrace(None)
    assert (len(steps), run.lead.state.counted_lines) == (run.lead.count("train"), [])


def test_a_job_that_is_installed_has_lines_and_its_libraries_have_none():
    packages = Path("env/site-packages")
    for name in ("trainee", "helper"):
        (packages / name).mkdir(parents=True)
    (packages / "helper/__init__.py").write_text("import time\ndef nap():\n    time.sleep(0.02)\n")
    (packages / "trainee/__init__.py").write_text(
        "import helper, toys\nclass Model(toys.Toy):\n    def work(self, loop, index):\n        helper.nap()\n"
    )
    python(script("fit(SimpleProfiler(), trainee.Model(), 30)", f"sys.path.append('{packages}')\nimport trainee"))
    rows = load(".").to_dict()["lines"]
    assert (rows[0]["source"], rows[0]["calls"]) == ("helper.nap()", "helper.nap")
    assert not any("helper" in row["file"] for row in rows)


class Hooking(Toy):
    def keep(self, module, inputs, output):
        self.kept = output.detach()

    def work(self, loop, index):
        time.sleep(0.005)
        self.net[0].register_forward_hook(self.keep)


def test_hooks_that_pile_up_are_found_with_the_line_that_adds_them():
    run = fit_until(lambda profiler: has_found(profiler, "slowdown"), Hooking())
    (finding,) = [each for each in run.to_dict()["findings"] if each["kind"] == "slowdown"]
    assert "Forward hooks pile up" in finding["evidence"]
    assert [(place["function"], place["line"]) for place in finding["stack"]] == [
        ("work", Hooking.work.__code__.co_firstlineno + 2)
    ]
