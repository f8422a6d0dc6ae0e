"""On the real torch_xla, with its CPU device: `make test-xla`."""

import gzip
import importlib.util
import json
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import pytorch_lightning as pl
import torch
from toys import STEP, Manual, Toy, capture_file, doing, loader, trainer, weights

from lightning_prof import Capture, ProfilerCallback, SimpleProfiler, XLAProfiler, record

HAS_XLA = importlib.util.find_spec("torch_xla") is not None
xla = pytest.mark.xla


class OnCpu(pl.accelerators.XLAAccelerator):
    @staticmethod
    def is_available():
        return True


def on_xla(profiler, **options):
    return trainer(profiler, accelerator=OnCpu(), **options)


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def events(profiler):
    files = capture_file(profiler.run).parent.parent.rglob("*.trace.json.gz")
    return [event for file in files for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]]


def step_numbers(profiler):
    return sorted(int(event["args"]["step_num"]) for event in events(profiler) if "step_num" in event.get("args", {}))


@pytest.mark.skipif(HAS_XLA, reason="is about machines without torch_xla")
def test_without_torch_xla_the_error_has_the_install_command():
    with pytest.raises(ModuleNotFoundError, match="pip install torch_xla"):
        XLAProfiler()
    with pytest.raises(RuntimeError, match="pip install torch_xla"):
        trainer(SimpleProfiler(captures=[Capture("xla")])).fit(Toy(), loader(2))


@pytest.mark.parametrize("port", [-1, 0, 70000, "9012", 1.5, True])
def test_an_invalid_port_raises_at_construction(port):
    with pytest.raises(ValueError, match="port must be"):
        XLAProfiler(port)


@xla
def test_the_server_is_up_for_each_stage_and_released_after_it(port):
    profiler, up = XLAProfiler(port), []
    on_xla(profiler).fit(doing(lambda *_: up.append(listening(port))), loader(1))
    assert not listening(port)
    with pytest.raises(ZeroDivisionError):
        on_xla(profiler).fit(doing(lambda *_: (up.append(listening(port)), 1 / 0)), loader(1))
    assert not listening(port)
    twin = pickle.loads(pickle.dumps(profiler))
    on_xla(None, callbacks=[ProfilerCallback(twin)]).fit(doing(lambda *_: up.append(listening(port))), loader(1))
    on_xla(XLAProfiler(port=None)).fit(doing(lambda *_: up.append(listening(port))), loader(1))
    assert up == [True, True, True, False]


@xla
def test_a_busy_port_is_named_before_training(port):
    with socket.create_server(("127.0.0.1", port)), pytest.raises(OSError, match=f"port {port}"):
        on_xla(XLAProfiler(port)).fit(model := Toy(), loader(2))
    assert not model.seen


@xla
@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
def test_compiles_and_executions_equal_those_of_an_unprofiled_run(stage):
    import torch_xla
    from torch_xla.core import xla_model
    from torch_xla.debug import metrics

    def counted(profiler, width):
        torch_xla.sync()
        xla_model.wait_device_ops()
        metrics.clear_all()
        torch.manual_seed(0)
        model = Toy(torch.nn.Linear(8, width))
        getattr(on_xla(profiler), stage)(model, loader(6))
        xla_model.wait_device_ops()
        names = ("UncachedCompile", "CachedCompile", "ExecuteComputation", "MarkStep")
        return [metrics.counter_value(name) for name in names], weights(model)

    def profiler():
        return XLAProfiler(None, captures=[Capture("xla", start=2, loop="train" if stage == "fit" else stage)])

    width = 10 * len(stage) + 100 * (stage == "validate")  # shapes that nothing has compiled yet
    counted(None, width + 2)  # compiles the graphs that do not depend on the width
    assert counted(profiler(), width)[0] == counted(None, width + 1)[0]
    assert counted(profiler(), width) == counted(None, width)


@xla
@pytest.mark.parametrize("make", [lambda **options: XLAProfiler(None, **options), SimpleProfiler])
@pytest.mark.parametrize(("model", "options"), [(Toy, {"accumulate_grad_batches": 2}), (Manual, {})])
def test_a_window_has_a_marker_for_each_training_step(make, model, options):
    class Marked(model):
        def work(self, loop, index):
            with record("outer"), record("inner"):
                pass

    on_xla(profiler := make(captures=[Capture("xla", start=2, steps=3)]), val_check_interval=4, **options).fit(
        Marked(), loader(6), loader(2)
    )
    names = [event.get("name", "") for event in events(profiler)]
    assert step_numbers(profiler) == [2, 3, 4]
    assert names.count("outer") == names.count("inner") == sum(name.endswith("backward") for name in names) == 3
    assert profiler.run.to_dict()["notes"] == []


@xla
@pytest.mark.parametrize("loop", ["validate", "test", "predict"])
def test_the_other_loops_have_markers(loop):
    getattr(on_xla(profiler := XLAProfiler(None, captures=[Capture("xla", start=1, steps=2, loop=loop)])), loop)(
        Toy(), loader(4)
    )
    assert step_numbers(profiler) == [1, 2]


@xla
def test_a_subclass_chooses_what_is_marked():
    class Mine(XLAProfiler):
        STEP_FUNCTIONS = frozenset({"on_train_batch_end"})
        RECORD_FUNCTIONS = frozenset({"optimizer_zero_grad"})

    on_xla(profiler := Mine(None, captures=[Capture("xla", start=1, steps=2)])).fit(Toy(), loader(4))
    names = " ".join(event.get("name", "") for event in events(profiler))
    assert step_numbers(profiler) == [2, 3]
    assert "optimizer_zero_grad" in names
    assert ".backward" not in names


@xla
def test_alone_it_has_lightnings_map_counter_and_server(port):
    profiler = XLAProfiler(port)
    for count in (1, 2):
        profiler.start(STEP)
        assert (list(profiler._recording_map), profiler._step_recoding_map) == ([STEP], {STEP: count})
        profiler.stop(STEP)
    assert listening(port)
    profiler.describe()
    assert not profiler._recording_map
    assert not listening(port)


@xla
def test_a_folder_that_cannot_be_written_leaves_the_tracer_free():
    Path("taken").write_text("a file")
    with pytest.warns(UserWarning, match="Cannot write"):
        on_xla(XLAProfiler(None, dirpath="taken/a", captures=[Capture("xla")])).fit(Toy(), loader(4))
    on_xla(profiler := XLAProfiler(None, captures=[Capture("xla")])).fit(Toy(), loader(4))
    assert step_numbers(profiler) == [0, 1, 2]


@xla
def test_another_process_captures_through_the_port(port):
    from xprof.profile_data import ProfileData

    class UntilTraced(Toy):
        client = None

        def work(self, loop, index):
            code = f"import torch_xla.debug.profiler as xp; xp.trace('127.0.0.1:{port}', 'remote', duration_ms=1500)"
            self.client = self.client or subprocess.Popen([sys.executable, "-c", code])
            self.trainer.should_stop = self.client.poll() is not None

    on_xla(XLAProfiler(port), max_epochs=-1, max_time={"minutes": 3}).fit(model := UntilTraced(), loader(50))
    assert model.client.wait(60) == 0
    data = ProfileData.from_file(str(next(Path("remote").rglob("*.xplane.pb"))))
    found = [event for plane in data.planes for line in plane.lines for event in line.events]
    assert any("step_num" in dict(event.stats) for event in found)
    assert any(event.name.endswith(".backward") for event in found)


@xla
def test_the_report_gives_compile_time_and_the_steps_that_recompiled():
    from torch_xla.debug import metrics

    metrics.clear_all()
    batches = [torch.ones(size, 8) for size in (4, 4, 4, 4, 5, 6, 7, 5, 9, 10, 11, 12, 13, 14, 4)]
    on_xla(profiler := XLAProfiler(None)).fit(
        Toy(torch.nn.Linear(8, 77)), torch.utils.data.DataLoader(batches, batch_size=None)
    )
    data = profiler.run.to_dict()
    assert profiler.run.table("xla")["compiles"].to_pylist()[3:9] == [0, 1, 1, 1, 0, 1]
    assert data["phases"]["compile"] == pytest.approx(metrics.metric_data("CompileTime")[1] / 1e9, rel=0.1)
    assert sum(data["phases"].values()) == pytest.approx(data["wall_s"])
    run = profiler.run
    run.thresholds = type(run.thresholds)(min_saving_s=0.01)
    assert (
        "steps 4, 5, 6, 8"
        in next(each for each in run.to_dict()["findings"] if each["kind"] == "recompile")["evidence"]
    )
    assert "tracing time" in " ".join(profiler.summary().split())


@xla
@pytest.mark.parametrize(
    ("call", "operator"), [(None, None), (torch.Tensor.item, "_local_scalar_dense"), (torch.unique, "unique")]
)
def test_a_transfer_or_a_fallback_in_each_step_is_a_host_sync(call, operator):
    class Syncing(Toy):
        def training_step(self, batch, index):
            loss = self.loss("train", batch)
            call and call(loss.detach())
            return loss

    on_xla(profiler := XLAProfiler(None)).fit(Syncing(), loader(12))
    findings = [each for each in profiler.run.to_dict()["findings"] if each["kind"] == "host_sync"]
    assert [(each["culprit"], operator in each["evidence"]) for each in findings] == [
        ("Syncing.training_step", True)
    ] * bool(call)


@xla
def test_a_plain_loop_counts_the_device_from_its_first_step():
    import torch_xla

    net = torch.nn.Linear(8, 55).to(torch_xla.device())
    with SimpleProfiler() as profiler:
        for batch in profiler.iterate(loader(3), "predict"):
            output = net(batch.to(torch_xla.device()))
            torch_xla.sync()
    rows = profiler.run.table("xla")
    assert (rows["step"].to_pylist(), rows["compiles"][0].as_py(), output.shape[1]) == ([0, 1, 2], 1, 55)


@xla
def test_the_users_own_trace_may_start_inside_a_window():
    import torch_xla.debug.profiler as xp

    def work(loop, index):
        if index == 2:
            xp.start_trace("theirs")
        elif index == 4:
            xp.stop_trace()

    with pytest.warns(UserWarning, match="stands back"):
        on_xla(profiler := SimpleProfiler(captures=[Capture("xla", start=1, steps=3)])).fit(doing(work), loader(6))
    assert list(Path("theirs").rglob("*.xplane.pb"))
    assert capture_file(profiler.run).exists()


@xla
def test_a_loss_that_is_not_finite_is_seen_in_what_lightning_fetches_and_costs_no_execution():
    from torch_xla.debug import metrics

    class Logging(Toy):
        def training_step(self, batch, index):
            loss = self.net(batch).square().mean()
            self.log("train_loss", loss)
            return loss

    def executions(profiler):
        rows = torch.ones(40, 8)
        rows[17] = torch.nan
        metrics.clear_all()
        job = on_xla(profiler, logger=pl.loggers.CSVLogger("."), log_every_n_steps=2)
        job.fit(Logging(), torch.utils.data.DataLoader(rows, 4))
        return metrics.metric_data("ExecuteTime")[0]

    profiler = SimpleProfiler()
    assert executions(profiler) == executions(None)
    report = profiler.run.to_dict()
    assert (report["findings"][0]["kind"], report["findings"][0]["step"]) == ("not_finite", 5)
    assert (report["memory"]["parameters_bytes"], report["notes"]) == (712, [])


@xla
@pytest.mark.parametrize("tool", ["tensors", "memory"])
def test_tools_that_would_change_the_graphs_stand_back(tool):
    with pytest.warns(UserWarning, match="stands back: on XLA"):
        on_xla(SimpleProfiler(captures=[Capture(tool)])).fit(Toy(), loader(4))


def interfaces_of_server(port):
    mine = psutil.Process().net_connections("tcp")
    found = set()
    for each in mine:
        if each.status == psutil.CONN_LISTEN and each.laddr.port == port:
            with socket.fromfd(each.fd, each.family, each.type) as listener:
                found.add(listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).rstrip(b"\0"))
    return found


@xla
@pytest.mark.parametrize(("options", "interface"), [({}, b"lo"), ({"public": True}, b"")])
def test_the_server_answers_only_this_machine_unless_it_is_public(port, options, interface):
    seen = []
    model = doing(lambda *_: seen.append((interfaces_of_server(port), listening(port))))
    on_xla(XLAProfiler(port, **options)).fit(model, loader(1))
    assert seen == [({interface}, True)]


@xla
def test_a_server_that_cannot_be_kept_to_this_machine_is_ended_and_training_goes_on(port, monkeypatch):
    monkeypatch.setattr(socket, "SO_BINDTODEVICE", 9999)
    up = []
    with pytest.warns(UserWarning, match="public=True"):
        on_xla(XLAProfiler(port)).fit(doing(lambda *_: up.append(listening(port))), loader(2))
    assert up == [False, False]
