"""Real Trainers, in every way that they run."""

import contextlib
import copy
import gc
import os
import pickle
import threading
import types
import weakref
from pathlib import Path

import psutil
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.tuner import Tuner
from synthetic import Clock
from torch.utils.data import DataLoader, IterableDataset
from toys import STEP, Manual, Toy, actions, doing, eventually, fit, loader, python, trainer, weights

from lightning_prof import Capture, Profiler, ProfilerCallback, PyTorchProfiler, SimpleProfiler, load, native
from lightning_prof.recording import durations


def counts(run):
    data = run.to_dict()
    assert sum(data["phases"].values()) == pytest.approx(data["wall_s"], rel=1e-9)
    assert not any("failed" in note or "left open" in note for note in data["notes"])
    return {loop: each["count"] for loop, each in data["steps"].items()}


def test_every_second_lands_in_its_phase():
    clock = Clock()

    class Exact(SimpleProfiler):
        _clock = clock

    class Loader(DataLoader):
        def __iter__(self):
            clock.wait(1)
            return super().__iter__()

    class Logger(pl.loggers.CSVLogger):
        def log_metrics(self, *args, **kwargs):
            clock.wait(2)

    class Model(Toy):
        def prepare_data(self):
            clock.wait(3)

        def work(self, loop, index):
            clock.wait(5 if loop == "train" else 7)
            self.log(loop, 1.0)

        def backward(self, loss):
            clock.wait(11)
            super().backward(loss)

        def optimizer_zero_grad(self, *args):
            clock.wait(13)

        def on_after_batch_transfer(self, batch, index):
            clock.wait(17 * self.trainer.training)
            return batch

        def on_train_batch_end(self, *args):
            clock.wait(19)

        def on_save_checkpoint(self, checkpoint):
            clock.wait(23)

    job = trainer(
        profiler := Exact(), logger=Logger("logs"), log_every_n_steps=1, enable_checkpointing=True, max_epochs=2
    )
    job.fit(Model(), Loader(torch.ones(12, 8), batch_size=4), loader(2))
    data = profiler.run.to_dict()
    expected = {
        "setup": 3,
        "data": 2,
        "forward": 30,
        "backward": 66,
        "optimizer": 78,
        "transfer": 102,
        "callbacks": 114,
    }
    assert {k: v for k, v in data["phases"].items() if v} == expected | {
        "validation": 28,
        "checkpoint": 46,
        "logging": 16,
    }
    assert data["steps"]["train"]["median_s"] == 5 + 11 + 13 + 17 + 19 + 2
    assert data["steps"]["train"]["samples"] == 24


def test_it_sees_the_same_actions_as_lightnings_own():
    fit(theirs := pl.profilers.SimpleProfiler(), val=2)
    fit(ours := SimpleProfiler(), val=2)
    expected = {name: len(durations) for name, durations in theirs.recorded_durations.items()}
    assert {name: len(ours.recorded_durations[name]) for name in expected} == expected


def test_one_profiler_serves_each_stage_and_trainer_apart():
    job, model = trainer(profiler := SimpleProfiler(), num_sanity_val_steps=2, max_epochs=2), Toy()
    job.fit(model, loader(4), [loader(2), loader(3)])
    assert counts(profiler.run) == {"train": 8, "validate": 10, "sanity": 4}
    for stage in ("validate", "test", "predict"):
        getattr(job, stage)(model, loader(3))
        assert (profiler.run.stage, counts(profiler.run)) == (stage, {stage: 3})
        assert STEP not in actions(profiler.run)
    fit(profiler, default_root_dir="second")
    assert counts(load("second")) == {"train": 6}
    assert len(list(Path("profile").iterdir())) == 4


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.ones(5, 4, 8))


class TakesTheIterator(Toy):
    def training_step(self, dataloader_iter):
        return self.loss("train", next(dataloader_iter)[0])

    def validation_step(self, dataloader_iter):
        self.loss("validate", next(dataloader_iter)[0])


@pytest.mark.parametrize("make", [SimpleProfiler, PyTorchProfiler])
@pytest.mark.parametrize(
    ("model", "data", "options", "expected"),
    [
        (Manual, loader(5), {}, (5, 5)),
        (Toy, loader(5), {"accumulate_grad_batches": 2}, (5, 5)),
        (Toy, DataLoader(Stream(), batch_size=None), {"max_epochs": 2}, (10, 10)),
        (TakesTheIterator, loader(5), {}, (5, 5)),
        (Toy, loader(5), {"fast_dev_run": True}, (1, 1)),
        (Toy, loader(5), {"max_steps": 3, "val_check_interval": 2}, (3, 5)),
    ],
    ids=["manual", "accumulation", "no length", "dataloader_iter", "fast_dev_run", "max_steps"],
)
@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
def test_steps_are_counted_in_batches(make, model, data, options, expected):
    trainer(profiler := make(), **options).fit(model(), data, data)
    assert tuple(counts(profiler.run).values()) == expected


def test_manual_backward_is_backward():
    fit(profiler := SimpleProfiler(), Manual())
    assert actions(profiler.run)["[Strategy]SingleDeviceStrategy.backward"]["count"] == 6


def test_a_checkpoint_callback_of_any_name_is_in_the_checkpoint_phase():
    class Uploader(pl.callbacks.ModelCheckpoint):
        pass

    fit(profiler := SimpleProfiler(), callbacks=[Uploader()], enable_checkpointing=True)
    hooks = [node for node in profiler.run.lead.nodes if node.action.short == "Uploader.on_train_batch_end"]
    assert [node.phase for node in hooks] == ["checkpoint"]


def test_a_resumed_run_counts_its_own_steps():
    job = trainer(max_steps=3, max_epochs=2)
    job.fit(Toy(), loader(5))
    job.save_checkpoint("a.ckpt")
    trainer(profiler := SimpleProfiler(), max_epochs=2).fit(model := Toy(), loader(5), ckpt_path="a.ckpt")
    assert counts(profiler.run) == {"train": model.seen["train"]}


@pytest.mark.parametrize("by_callback", [False, True])
def test_the_tuner_works_and_its_steps_are_told_apart(by_callback):
    profiler = PyTorchProfiler()
    job, model = trainer(callbacks=[ProfilerCallback(profiler)]) if by_callback else trainer(profiler), Toy()
    Tuner(job).lr_find(model, loader(6), num_training=5, update_attr=False, early_stop_threshold=None)
    assert counts(profiler.run) == {"train": 0, "tune": 5}
    job.fit(model, loader(6))
    assert counts(profiler.run) == {"train": 6}


@pytest.mark.parametrize(
    "order", ["import lightning.pytorch as L", "import lightning_prof.callback, lightning.pytorch as L"]
)
def test_the_other_package_works_in_any_import_order(order):
    pytest.importorskip("lightning")
    code = f"""{order}
from lightning_prof import ProfilerCallback, SimpleProfiler
from toys import QUIET, Steps, loader
class Model(Steps, L.LightningModule): pass
for given in ({{"profiler": SimpleProfiler()}}, {{"callbacks": ProfilerCallback()}}):
    L.Trainer(**given, **QUIET).fit(Model(), loader(3))
"""
    assert python("-c", code).stderr.count("FIT Profiler Report") == 2


def test_the_callback_alone_is_enough_and_says_what_it_misses():
    job = trainer(callbacks=[callback := ProfilerCallback()])
    job.fit(Toy(), loader(4))
    assert actions(load("."))[STEP]["count"] == 4
    assert "prepare_data" in callback.profiler.summary()
    assert type(job.profiler) is pl.profilers.PassThroughProfiler


@pytest.mark.parametrize("given", ["none", "the same", "another"])
def test_profiler_and_callback_record_once(given):
    profiler = SimpleProfiler()
    callback = ProfilerCallback({"none": None, "the same": profiler, "another": PyTorchProfiler()}[given])
    fit(profiler, callbacks=[callback])
    assert len(list(Path("profile").iterdir())) == 1
    assert actions(profiler.run)[STEP]["count"] == actions(callback.profiler.run)[STEP]["count"] == 6
    assert len(profiler.run.to_dict()["captures"]) == (given == "another")


def test_another_profiler_keeps_working_beside_the_callback():
    job = trainer(theirs := pl.profilers.SimpleProfiler(".", "theirs"), callbacks=[ProfilerCallback()])
    job.fit(Toy(), loader(4))
    assert len(theirs.recorded_durations[STEP]) == actions(load("."))[STEP]["count"] == 4
    assert STEP in Path("fit-theirs.txt").read_text()
    assert job.profiler is theirs


def test_a_trainer_inside_a_trainer_has_a_run_of_its_own():
    class Testing(Toy):
        def on_train_epoch_end(self):
            trainer(profiler).test(Toy(), loader(2))

    fit(profiler := SimpleProfiler(), Testing(), max_epochs=2)
    assert counts(profiler.run) == counts(load(".")) == {"train": 12}
    assert actions(profiler.run)[STEP]["count"] == 12
    assert len(list(Path("profile").iterdir())) == 3


def test_a_subclass_of_the_callback_can_add_hooks():
    class Mine(ProfilerCallback):
        def on_train_end(self, *args):
            super().on_train_end(*args)
            self.count = self.profiler.run.lead.count("train")

    fit(None, callbacks=[callback := Mine()])
    assert callback.count == 6


def test_the_run_folder_does_not_alarm_a_csv_logger(recwarn):
    class Waiting(Toy):
        def prepare_data(self):
            eventually(lambda: load("logs"))

    fit(SimpleProfiler(), Waiting(), logger=pl.loggers.CSVLogger("logs"))
    assert not any("not empty" in str(each.message) for each in recwarn)


def test_each_validation_loader_starts_a_pass():
    trainer(profiler := SimpleProfiler()).validate(Toy(), [loader(2), loader(3)])
    assert profiler.run.lead.sample("steps")[0]["flags"].tolist() == [2, 0, 2, 0, 0]


def test_a_subclass_is_called_for_every_action():
    class Counting(Profiler):
        def __init__(self):
            super().__init__(filename="mine")
            self.calls = []

        def start(self, action_name):
            self.calls.append(action_name)
            super().start(action_name)

        def summary(self):
            return f"{self.calls.count(STEP)} steps"

    profiler = Counting()
    with profiler.profile("twice"), profiler.profile("twice"):
        fit(profiler)
    assert Path("fit-mine.txt").read_text() == "6 steps"
    assert (actions(profiler.run)[STEP]["count"], actions(profiler.run)["twice"]["count"]) == (6, 2)


def test_alone_it_is_as_strict_as_lightnings():
    profiler = SimpleProfiler("out", "alone")
    profiler.start("a")
    with pytest.raises(ValueError, match="already started"):
        profiler.start("a")
    with pytest.raises(ValueError, match="never started"):
        profiler.stop("b")
    assert list(profiler.current_actions) == ["a"]
    profiler.stop("a")
    with profiler.profile(action_name="b") as name:
        assert profiler.profile("c")(lambda: name)() == "b"
    assert profiler.summary() == profiler.summary()
    profiler.describe()
    assert actions(load("out")).keys() == profiler.recorded_durations.keys() == {"a", "b", "c"}


def test_a_caught_error_in_the_optimiser_is_mended_and_disclosed():
    class Retrying(Manual):
        def training_step(self, batch, index):
            try:
                self.optimizers().step(closure=lambda: 1 / (index - 2))
            except ZeroDivisionError:
                self.optimizers().step()

    assert fit(profiler := SimpleProfiler(), Retrying()).trainer.state.finished
    assert actions(profiler.run)["optimizer_step"]["count"] == 7
    assert "optimizer_step which has already started" in profiler.summary()


def test_durations_past_the_cap_warn_once_and_totals_stay_exact(monkeypatch):
    monkeypatch.setattr(durations, "KEPT_PER_ACTION", 4)
    fit(profiler := SimpleProfiler())
    with pytest.warns(UserWarning, match="recorded_durations holds only") as caught:
        assert len(profiler.recorded_durations[STEP]) == len(profiler.recorded_durations[STEP]) == 4
    assert (len(caught), actions(profiler.run)[STEP]["count"]) == (1, 6)


def test_summary_and_describe_in_mid_run_change_nothing():
    class Peeking(Toy):
        def work(self, loop, index):
            assert counts(profiler.run)["train"] == index
            assert "still running" in profiler.summary()
            profiler.describe()

        def teardown(self, stage):
            profiler.describe()

    fit(profiler := SimpleProfiler(filename="report"), Peeking())
    report = Path("fit-report.txt").read_text()
    assert (report.count("Profiler Report"), report.count(", still running")) == (8, 7)
    assert all(name in report for name in actions(profiler.run))
    assert profiler.summary() == profiler.summary() == load(".").summary()


def test_actions_around_a_stage_are_reported_once():
    job = trainer(profiler := SimpleProfiler())
    with profiler.profile("before"):
        pass
    with profiler.profile("around"):
        job.fit(Toy(), loader(2))
    assert {"before", "around"} <= actions(profiler.run).keys()
    job.test(Toy(), loader(2))
    assert "before" not in actions(profiler.run)


@pytest.mark.parametrize("hook", ["prepare_data", "on_train_batch_start", "on_fit_end"])
@pytest.mark.parametrize(("error", "status"), [(OSError, "failed"), (KeyboardInterrupt, "interrupted")])
def test_the_report_is_given_after_an_error(hook, error, status, monkeypatch):
    def fail(*args):
        raise error("planted")

    monkeypatch.setattr("signal.signal", lambda *args: None)  # Lightning would ignore Ctrl-C from here on
    with pytest.raises((OSError, SystemExit)):
        fit(SimpleProfiler(filename="report"), type("Failing", (Toy,), {hook: fail})())
    assert Path("fit-report.txt").read_text().count(f"{status} ({error.__name__}: planted)") == 1
    assert (load(".").to_dict()["status"], load(".").complete) == (status, False)


def test_what_we_wrap_still_pickles_and_copies_in_mid_run():
    class Copying(Toy):
        def on_train_start(self):
            assert b"lightning_prof" not in pickle.dumps(self.logger)
            twin = copy.deepcopy(self.logger)
            assert twin.save.__self__ is twin
            assert pickle.loads(pickle.dumps(self.trainer.profiler)).hang_after_s == 7

    assert fit(SimpleProfiler(hang_after_s=7), Copying(), logger=pl.loggers.CSVLogger("logs")).seen["train"] == 6


def patched_by_us(job):
    """Every attribute of the Trainer's parts, of their classes and of some modules that leads to our code."""
    call = pl.trainer.call
    loops = (job.fit_loop, job.fit_loop.epoch_loop, job.fit_loop.epoch_loop.val_loop, job.test_loop, job.predict_loop)
    objects = (job, job.strategy, job.precision_plugin, job._logger_connector, *job.loggers, *loops)
    owners = [
        *objects,
        *(cls for each in objects for cls in type(each).__mro__),
        call,
        torch.autograd,
        torch.autograd.profiler,
    ]

    def is_ours(value):
        code = value.__code__ if isinstance(value, types.FunctionType) else None
        return (
            "lightning_prof" + os.sep in code.co_filename
            if code
            else type(value).__module__.startswith("lightning_prof")
        )

    return {name for owner in owners for name, value in list(vars(owner).items()) if is_ours(value)} - {"profiler"}


@pytest.mark.parametrize("fails", [False, True])
def test_no_wrapper_stays_behind(fails):
    during = set()

    def work(loop, index):
        during.update(patched_by_us(job))
        assert not (fails and index == 3)

    job = trainer(PyTorchProfiler(), logger=pl.loggers.CSVLogger("logs"))
    with pytest.raises(AssertionError) if fails else contextlib.nullcontext():
        job.fit(doing(work), loader(6), loader(1))
    assert {"advance", "on_batch_start", "_evaluation_step", "log_metrics", "_interrupt", "_prepare_profiler"} <= during
    assert patched_by_us(job) == set()


def test_nothing_stays_hooked_after_many_fits():
    def footprint():
        gc.collect()
        threads = list(native.running)
        hooks = (
            gc.callbacks,
            torch._dynamo.callback_handler.start_callbacks,
            torch.nn.modules.module._global_forward_hooks,
        )
        return len(threads), psutil.Process().num_fds(), *map(len, hooks)

    fit(PyTorchProfiler())
    before, sessions, models = footprint(), [], []
    for _ in range(100):
        models.append(weakref.ref(fit(profiler := SimpleProfiler(), batches=1)))
        sessions.append(weakref.ref(profiler._current.session))
    assert eventually(lambda: all(now <= then for now, then in zip(footprint(), before, strict=True)))
    assert [sum(each() is not None for each in references) for references in (sessions, models)] == [1, 0]


@pytest.mark.parametrize(
    "target",
    [
        "recording.ledger.Ledger.fold",
        "recording.marks.Marks.take",
        "probes.memory.growth.MemoryProbe.tick",
        "capture.results.Results.add",
        "capture.tools.sample.Sampler.start",
        "probes.system.usage.SystemProbe.sample",
        "probes.hangs.watchdog.Watchdog.tick",
        "dynamo.CompileCallbacks.hook",
        "store.arrow.encode",
        "store.writer.RankWriter.flush",
        "capture.scheduler.Scheduler._choose",
        "capture.requests.Requests.poll",
        "hosts.lightning.loops.describe_loader",
        "hosts.lightning.settings.add_trainer",
        "stage.stage.Stage.use_device",
        "report.text._time_breakdown",
    ],
)
def test_a_fault_in_any_component_costs_one_warning(target, monkeypatch, recwarn):
    def fail(*args, **kwargs):
        raise RuntimeError("planted")

    monkeypatch.setattr(f"lightning_prof.{target}", fail)
    model = fit(
        SimpleProfiler(captures=[Capture("sample", start=2, steps=1)]), doing(lambda *_: threading.Event().wait(0.05))
    )
    assert weights(model) == weights(fit(None))
    assert sum("planted" in str(each.message) for each in recwarn) == 1


def test_a_wall_clock_that_jumps_changes_no_figure(monkeypatch):
    def work(loop, index):
        monkeypatch.setattr("time.time_ns", lambda: 10**18 - index * 10**15)

    fit(SimpleProfiler(), doing(work))
    assert load(".").complete
    assert 0 < load(".").lead.wall_s < 600


def test_a_callback_is_a_checkpoint_by_its_class_and_not_by_its_name():
    class EvaluateCheckpoint(pl.Callback):
        def on_train_batch_end(self, *args):
            pass

    class Keeper(pl.callbacks.Checkpoint):
        on_train_batch_end = EvaluateCheckpoint.on_train_batch_end

    fit(profiler := SimpleProfiler(save=False), callbacks=[EvaluateCheckpoint(), Keeper()], enable_checkpointing=True)
    phases = {node.action.short: node.phase for node in profiler.run.lead.nodes}
    assert phases["EvaluateCheckpoint.on_train_batch_end"] == "callbacks"
    assert phases["Keeper.on_train_batch_end"] == "checkpoint"
