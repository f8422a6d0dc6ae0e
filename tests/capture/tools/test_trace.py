import copy
import inspect
import pickle
import sys
import time
from pathlib import Path

import pytest
import torch
from synthetic import Script
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset
from toys import QUIET, Toy, capture_file, doing, fit, loader, python, script, trace_names, traced, trainer, windows

from lightning_prof import Capture, PyTorchProfiler, SimpleProfiler, Thresholds, load_trace, native, record
from lightning_prof.report import capture_text
from lightning_prof.store.state import CaptureEntry
from lightning_prof.traces.windows import result_of

WINDOW = {"wait": 1, "warmup": 1, "active": 2, "repeat": 1}


def modules(profiler):
    return {row["name"]: row for row in profiler.run.to_dict()["modules"]}


class SleepsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, rows):
        return rows.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(0.05)
        return gradient * 1


class Slow(nn.Module):
    def forward(self, rows):
        return SleepsInBackward.apply(rows)


class Wrapping(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.first, self.inner, self.call = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), Slow(), nn.Tanh()), call

    def forward(self, rows):
        return self.call(self.inner, self.first(rows))


def twice_backward(inner, rows):
    (gradient,) = torch.autograd.grad(inner(rows).sum(), rows, create_graph=True)
    return gradient


@pytest.mark.parametrize("with_stack", [False, True])
@pytest.mark.parametrize(
    ("call", "sleeps"),
    [
        (lambda inner, rows: inner(rows), 1),
        (lambda inner, rows: inner(inner(rows)), 2),
        (lambda inner, rows: checkpoint(inner, rows, use_reentrant=True), 1),
        (lambda inner, rows: checkpoint(inner, rows, use_reentrant=False), 1),
        (twice_backward, 2),
    ],
    ids=["custom function", "shared module", "reentrant checkpoint", "checkpoint", "double backward"],
)
def test_backward_time_lands_on_the_module_that_made_it(call, sleeps, with_stack):
    if with_stack and torch.__version__ < "2.9":
        pytest.skip("this torch's Python tracer fails an assertion of its own in custom backward functions")
    fit(profiler := PyTorchProfiler(schedule=WINDOW, with_stack=with_stack), Toy(Wrapping(call)), batches=4)
    found = modules(profiler)
    assert found["net.inner.1"]["backward_s"] >= 2 * sleeps * 0.05
    assert all(found[name]["backward_s"] > 0 for name in ("net.first", "net.inner.0", "net.inner.2"))
    assert max(found, key=lambda name: found[name]["backward_s"]) == "net.inner.1"


def test_a_module_that_sleeps_is_a_hotspot_and_a_large_one_is_not():
    fit(profiler := PyTorchProfiler(), Toy(Wrapping(lambda inner, rows: inner(rows))), batches=20)
    assert [(each["kind"], each["culprit"]) for each in profiler.run.to_dict()["findings"]] == [
        ("hotspot", "net.inner.1")
    ]
    fit(profiler := PyTorchProfiler(), Toy(nn.Sequential(nn.Linear(8, 2048), nn.Linear(2048, 4096))), batches=20)
    assert "hotspot" not in [each["kind"] for each in profiler.run.to_dict()["findings"]]


def test_a_recurrent_layer_is_one_operator_however_many_its_backward_has():
    class Recurrent(nn.RNN):  # torch_xla replaces nn.GRU with one that runs only on its devices
        def forward(self, rows):
            return super().forward(rows.expand(100, -1, -1))[0]

    fit(profiler := PyTorchProfiler(schedule=WINDOW), Toy(nn.Sequential(Recurrent(8, 4))))
    part = profiler.run.lead
    (module,) = [row for row in part.result(part.state.captures[0]).modules if row.name == "net.0"]
    assert 0 < module.operators < 20


def test_memory_and_flops_are_there_only_when_asked_for():
    fit(profiler := PyTorchProfiler(schedule=WINDOW, profile_memory=True, with_flops=True))
    assert modules(profiler)["net.2"]["flops"] == 2 * 3 * (2 * 4 * 16 * 2)  # two steps; forward and two gradients
    assert modules(profiler)["net.0"]["bytes"] >= 2 * 4 * 16 * 4
    assert all(heading in profiler.summary() for heading in ("Self Mem", "FLOPs"))
    fit(profiler := PyTorchProfiler(schedule=WINDOW))
    assert (modules(profiler)["net.2"]["flops"], modules(profiler)["net.2"]["bytes"]) == (None, None)


def test_our_sums_agree_with_torchs_own():
    fit(profiler := PyTorchProfiler(schedule=WINDOW))
    part = profiler.run.lead
    ours = {row.name: row for row in part.result(part.state.captures[0]).operators}
    theirs = {row.key: row for row in profiler.function_events.key_averages()}
    for name in ("aten::addmm", "aten::linear", "AddmmBackward0"):
        assert ours[name].count == theirs[name].count
        assert ours[name].self_cpu_s * 1e6 == pytest.approx(theirs[name].self_cpu_time_total, abs=1)


def test_lightnings_files_and_names_are_kept():
    def work(loop, index):
        with record("mine"):
            pass

    fit(
        PyTorchProfiler("out", "perf", schedule=torch.profiler.schedule(**WINDOW), export_to_flame_graph=True),
        doing(work),
    )
    (file,) = Path("out").glob("fit-perf-*training_step.*.pt.trace.json")
    expected = {"ProfilerStep#2", "[pl][profile]mine", "[pl][module]torch.nn.modules.linear.Linear: net.0"}
    assert expected <= set(trace_names(file))
    assert traced(file) == [2, 3]
    stacks = next(Path("out").glob("*.stack")).read_text().splitlines()
    assert all(line.rpartition(" ")[2].isdigit() for line in stacks)
    assert any("training_step" in line and "aten::addmm" in line for line in stacks)
    assert "aten::" in Path("out/fit-perf.txt").read_text()


def test_a_handler_gets_each_cycle_and_may_save_it():
    handler = torch.profiler.tensorboard_trace_handler("mine")
    fit(profiler := PyTorchProfiler(schedule={**WINDOW, "repeat": 2}, on_trace_ready=handler), batches=14)
    assert sorted(map(traced, Path("mine").iterdir())) == [[2, 3], [6, 7]]
    assert profiler.run.to_dict()["notes"] == []


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"group_by_input_shapes": True, "row_limit": -1}, "[[4, 8], [16, 8], [16]]"),
        ({"table_kwargs": {"max_name_column_width": 30}}, "Self CPU %"),
        ({"sort_by_key": "count", "row_limit": 1}, "aten::"),
        (
            {"with_stack": True, "with_modules": True, "experimental_config": {"verbose": True}, "activities": ["cpu"]},
            "net.0",
        ),
        ({"schedule": None}, "train steps 0-5"),
    ],
)
def test_options_have_their_effect(options, shown):
    fit(profiler := PyTorchProfiler(export_to_chrome=False, **options))
    assert shown in profiler.summary()
    assert profiler.run.to_dict()["notes"] == []
    assert not list(Path().rglob("*.trace.json"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"with_flop": True}, "Did you mean 'with_flops'"),
        ({"sort_by_key": "speed"}, "sort_by_key"),
        ({"schedule": {"activ": 1}}, "Did you mean 'active'"),
        ({"schedule": {"active": 0}}, "no valid"),
        ({"schedule": lambda step: 1}, "ProfilerAction"),
        ({"table_kwargs": {"sort_by": "x"}}, "sort_by"),
    ],
)
def test_wrong_arguments_raise(options, message):
    with pytest.raises((ValueError, KeyError), match=message):
        PyTorchProfiler(**options)


def test_it_takes_every_argument_of_torchs_profiler():
    assert (
        inspect.signature(torch.profiler.profile).parameters.keys()
        <= inspect.signature(PyTorchProfiler).parameters.keys()
    )


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.ones(2, 8))


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        (loader(3), {"max_epochs": 10}, (2, 3)),
        (loader(30), {"accumulate_grad_batches": 8}, (6, 3)),
        (loader(1), {}, (0, 1)),
        (DataLoader(Stream()), {}, (0, 2)),
    ],
)
def test_the_default_window_is_bounded_and_holds_an_update(data, options, expected):
    trainer(profiler := PyTorchProfiler(), **options).fit(Toy(), data)
    assert windows(profiler.run) == [("train", *expected)]
    assert "Optimizer.step#SGD.step" in trace_names(capture_file(profiler.run))


def test_the_model_copies_pickles_and_scripts_inside_a_window():
    def work(loop, index):
        for twin in (copy.deepcopy(model.net), pickle.loads(pickle.dumps(model.net))):
            assert not any(part._forward_hooks or part._forward_pre_hooks for part in twin.modules())
        assert torch.jit.script(model.net)(torch.ones(1, 8)).shape == (1, 2)

    fit(PyTorchProfiler(schedule=WINDOW), model := doing(work), batches=4)


@pytest.mark.parametrize("whole", [False, True], ids=["a part", "the whole module"])
@pytest.mark.parametrize("make", [PyTorchProfiler, lambda: PyTorchProfiler(schedule=WINDOW), SimpleProfiler])
def test_the_compiler_sees_the_same_graphs(make, whole, recwarn):
    class Plain(Toy):
        def training_step(self, batch, index):
            return self.net(batch).sum()

    def graphs(profiler):
        seen = []
        torch.compiler.reset()
        compiled = torch.compile(
            Plain() if whole else Plain().net,
            backend=lambda graph, _: (
                seen.append([str(node.target) for node in graph.graph.nodes if node.op != "placeholder"]) or graph
            ),
        )
        fit(profiler, compiled if whole else Plain(compiled), batches=8)
        return seen

    assert graphs(make()) == graphs(None) != []
    assert not any("global hooks" in str(each.message) for each in recwarn)


def test_it_stands_back_inside_the_users_own_profiler():
    with torch.profiler.profile() as outer, pytest.warns(UserWarning, match="stands back"):
        fit(PyTorchProfiler())
    assert sum(event.name.startswith("seen/") for event in outer.events()) == 6


def test_it_gives_way_to_a_torch_profiler_that_starts_later():
    """In a process of its own, since getting this wrong is a crash."""
    body = """
        def inside(loop, index):
            if index == 3:
                with torch.profiler.profile() as theirs:
                    torch.ones(2).cumsum(0)
                assert "aten::cumsum" in [event.name for event in theirs.events()]

        fit(ours := PyTorchProfiler("ours"), doing(inside))
        assert traced(capture_file(ours.run)) == [2, 3]

        for start in (0, 2):  # while Lightning's waits, and while it warms up
            callback = ProfilerCallback(SimpleProfiler("beside", captures=[Capture("torch", start=start, steps=1)]))
            schedule = torch.profiler.schedule(wait=2, warmup=3, active=2)
            theirs = pl.profilers.PyTorchProfiler("theirs", schedule=schedule)
            fit(theirs, batches=9, callbacks=[callback])
            assert theirs.function_events
    """
    assert "stands back" in python(script(body)).stderr


def test_a_handler_gets_no_warm_up_step():
    handler = torch.profiler.tensorboard_trace_handler("mine")
    fit(PyTorchProfiler(schedule=WINDOW, on_trace_ready=handler), batches=5, val=1, val_check_interval=1)
    assert sorted(step for file in Path("mine").iterdir() for step in traced(file)) == [2, 3]


def test_alone_it_traces_from_its_first_action():
    profiler = PyTorchProfiler("out", "alone")
    with profiler.profile("mine"):
        torch.ones(3).cumsum(0)
    profiler.describe()
    assert {"[pl][profile]mine", "aten::cumsum"} <= {event.name for event in profiler.function_events}
    assert "aten::cumsum" in Path("out/alone.txt").read_text()
    assert "aten::cumsum" in trace_names(next(Path("out").glob("alone.*.pt.trace.json")))
    with profiler.profile("around"):
        fit(profiler)
    assert windows(profiler.run) == [("train", 2, 3)]
    assert not torch.autograd._profiler_enabled()


def test_an_action_inside_compiled_code_leaves_it_one_graph():
    class Timing(Toy):
        def training_step(self, batch, index):
            with self.trainer.profiler.profile("inside"):
                return self.net(batch).sum()

    assert fit(SimpleProfiler(), torch.compile(Timing(), backend="eager", fullgraph=True)).trainer.state.finished


def test_an_empty_capture_gives_an_empty_table():
    entry = CaptureEntry(tool="torch", loop="train")
    assert len(list(capture_text.render_one(entry, result_of(None, {}), Script().run(), Thresholds()))) == 2


def test_lightning_cli_builds_it_from_yaml(monkeypatch):
    pytest.importorskip("jsonargparse")
    import yaml
    from pytorch_lightning.cli import LightningCLI

    class Model(Toy):
        def __init__(self):
            super().__init__()

    arguments = {"schedule": WINDOW, "with_flops": True, "captures": [{"tool": "sample", "start": 5, "steps": 1}]}
    profiler = {"class_path": "lightning_prof.PyTorchProfiler", "init_args": arguments}
    callbacks = [{"class_path": "lightning_prof.ProfilerCallback"}]
    Path("job.yaml").write_text(yaml.dump({"trainer": {**QUIET, "profiler": profiler, "callbacks": callbacks}}))
    monkeypatch.setattr(sys, "argv", ["train.py", "--config", "job.yaml"])
    cli = LightningCLI(Model, run=False, seed_everything_default=False)
    cli.trainer.fit(cli.model, loader(7))
    assert cli.trainer.profiler.captures == [Capture("sample", start=5, steps=1)]
    assert windows(cli.trainer.profiler.run) == [("train", 2, 2), ("train", 5, 1)]


def test_function_events_has_the_latest_window_of_each_loop():
    fit(profiler := PyTorchProfiler(schedule={"wait": 1, "active": 1}), batches=4, val=2)
    assert {event.name for event in profiler.function_events if event.name.startswith("seen/")} == {
        "seen/train/3",
        "seen/validate/1",
    }
    assert profiler.function_events.key_averages().table()


@pytest.mark.parametrize("in_a_trainer", [False, True])
def test_the_narrowest_table_is_still_a_table(in_a_trainer):
    def rule_length(**table_kwargs):
        profiler = PyTorchProfiler(table_kwargs=table_kwargs or None)
        if in_a_trainer:
            fit(profiler)
        else:
            with profiler.profile("a"):
                torch.ones(1)
        assert "Self CPU" in profiler.summary()
        return max(line.count("-") for line in profiler.summary().splitlines())

    assert 50 < rule_length(max_name_column_width=1) < rule_length(max_name_column_width=5)
    assert in_a_trainer or rule_length(max_name_column_width=5) < rule_length()


@pytest.mark.parametrize("options", [{}, {"schedule": None}])
def test_an_evaluation_loops_first_trace_has_its_opening_hooks(options):
    fit(profiler := PyTorchProfiler(**options), batches=1, val=1)
    names = {event.name for event in profiler.function_events}
    assert {"[pl][profile][LightningModule]Toy.on_validation_start", "seen/validate/0", "seen/train/0"} <= names


@pytest.mark.filterwarnings("ignore:.*length")
def test_an_evaluation_loop_without_batches_leaves_no_trace():
    trainer(profiler := PyTorchProfiler(schedule=None)).validate(Toy(), loader(0), verbose=False)
    assert windows(profiler.run) == []


def test_a_trace_that_torch_cannot_end_leaves_room_for_the_next(monkeypatch, recwarn):
    disable = torch.autograd.profiler._disable_profiler

    def disable_and_fail():
        disable()
        raise RuntimeError("Python replay stack is empty.")

    with monkeypatch.context() as patch:
        patch.setattr(torch.autograd.profiler, "_disable_profiler", disable_and_fail)
        fit(SimpleProfiler(captures=[Capture("torch", start=1, steps=1)]))
    assert any("replay stack" in str(each.message) for each in recwarn)
    fit(profiler := SimpleProfiler(captures=[Capture("torch", start=1, steps=1)]))
    assert windows(profiler.run) == [("train", 1, 1)]


def test_a_window_is_read_on_another_thread_and_as_any_trace_is(monkeypatch):
    threads = []

    def noting(*arguments):
        threads.append(native.running.get(native.get_ident()))
        return result_of(*arguments)

    monkeypatch.setattr("lightning_prof.traces.windows.result_of", noting)
    fit(profiler := SimpleProfiler(captures=[Capture("torch", start=1, steps=3)]))
    assert threads == ["traces"]
    (trace,) = load_trace(capture_file(profiler.run)).to_dict()["traces"]
    assert [each["step"] for each in trace["steps"]] == [1, 2, 3]
    operators = profiler.run.lead.result(profiler.run.lead.captures[0]).operators
    assert [each.self_cpu_s for each in operators] == sorted((each.self_cpu_s for each in operators), reverse=True)
    assert {each.name for each in operators} == {each["name"] for each in trace["operators"]}
