"""With us or without us, a job trains the same weights, saves the same checkpoints and draws the same numbers."""

import copy
import io
import pickle
import random
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from toys import Manual, Toy, doing, fit, loader, our_warnings, python, script, trainer, weights

from lightning_prof import AdvancedProfiler, Capture, ProfilerCallback, PyTorchProfiler, SimpleProfiler


def window(tool, **options):
    return SimpleProfiler(
        captures=[Capture(tool, start=1, steps=2, every=4, options=options), Capture(tool, loop="validate", steps=1)]
    )


TOOLS = {
    "none": SimpleProfiler,
    "by action": AdvancedProfiler,
    "default trace": PyTorchProfiler,
    "torch": lambda: window("torch", profile_memory=True),
    "torch at its limit": lambda: window("torch", max_events=50),
    "python": lambda: window("python"),
    "sample": lambda: window("sample"),
    "tensors": lambda: window("tensors"),
    "memory": lambda: SimpleProfiler(captures=[Capture("memory", start=1, steps=2, every=4)]),
}
CHOICES = {
    "manual": [False, False, True],
    "as_callback": [False, True],
    "workers": [0, 0, 1],
    "resumed": [False, True],
    "accumulate_grad_batches": [1, 3],
    "gradient_clip_val": [None, 0.1],
    "precision": ["32-true", "bf16-mixed", "64-true"],
    "val_check_interval": [1.0, 2],
    "num_sanity_val_steps": [0, 2],
    "limit_train_batches": [1.0, 4],
    "reload_dataloaders_every_n_epochs": [0, 1],
}


class Drawing:
    """Every step draws from all three generators, and the loss depends on it."""

    def loss(self, loop, batch):
        return super().loss(loop, batch + random.random() + np.random.rand())


class Automatic(Drawing, Toy):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class ByHand(Drawing, Manual):
    pass


def plain(thing):
    if isinstance(thing, dict):
        return {key: plain(value) for key, value in thing.items()}
    if isinstance(thing, (list, tuple)):
        return [plain(each) for each in thing]
    return (thing.dtype, thing.tolist()) if isinstance(thing, torch.Tensor) else thing


def outcome(profiler, manual, as_callback, workers, resumed, **options):
    if manual:
        options |= {"accumulate_grad_batches": 1, "gradient_clip_val": None}
    pl.seed_everything(5, verbose=False)
    for epochs in (1, 3) if resumed else (2,):
        model = ByHand() if manual else Automatic()
        callbacks = [pl.callbacks.ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=1)]
        if as_callback and profiler:
            callbacks.append(ProfilerCallback(profiler))
        job = trainer(
            None if as_callback else profiler,
            callbacks=callbacks,
            enable_checkpointing=True,
            max_epochs=epochs,
            **options,
        )
        start = "saved/step=1.ckpt" if epochs == 3 else None
        job.fit(model, loader(6, shuffle=True, num_workers=workers), loader(2), ckpt_path=start)
    checkpoints = {}
    for file in Path("saved").iterdir():
        assert b"lightning_prof" not in file.read_bytes()
        checkpoints[file.name] = plain(torch.load(file, weights_only=False))
        file.unlink()
    assert len(checkpoints) > 2
    return weights(model), checkpoints, torch.get_rng_state().tolist(), random.random(), np.random.rand()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("tool", TOOLS)
def test_a_matrix_of_set_ups_and_tools(tool, seed, recwarn, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")  # so that it is taken away again
    chance = random.Random(f"{tool} {seed}")
    set_up = {name: chance.choice(values) for name, values in CHOICES.items()}
    assert outcome(TOOLS[tool](), **set_up) == outcome(None, **set_up), set_up
    assert [each for each in our_warnings(recwarn) if "ends early" not in each] == []


def test_the_same_on_two_ranks():
    body = """
        def outcome(profiler):
            model = fit(profiler, batches=12, val=2, strategy="ddp", devices=2, accumulate_grad_batches=2)
            return weights(model), torch.get_rng_state().tolist()

        expected = outcome(None)
        for tool in ("torch", "python", "sample", "tensors", "memory"):
            assert outcome(SimpleProfiler(captures=[Capture(tool, start=1, steps=3, ranks=[1])])) == expected
        print("same")
    """
    assert python(script(body)).stdout.count("same") == 2


class AtEachHook(pl.Callback):
    """Calls a function in the hooks at which a Trainer differs most."""

    def __init__(self, look):
        self.look = look

    def __getstate__(self):
        return {"look": None}

    def call(self, job, *args, **kwargs):
        self.look(job)

    setup = on_train_start = on_before_backward = on_validation_batch_end = on_train_epoch_end = teardown = call


def modules_in(data):
    """Those that loading it would import."""
    found = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(module)
            return super().find_class(module, name)

    Listing(io.BytesIO(data)).load()
    return {module for module in found if module.startswith("lightning_prof")}


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps, lambda job: pickle.dumps(copy.deepcopy(job))])
@pytest.mark.parametrize("as_callback", [False, True])
def test_a_trainer_pickles_at_any_moment_with_only_what_the_user_gave_it(dumps, as_callback):
    found = []
    callbacks = [ProfilerCallback()] * as_callback + [AtEachHook(lambda job: found.append(modules_in(dumps(job))))]
    job = trainer(None if as_callback else SimpleProfiler(), callbacks=callbacks, logger=pl.loggers.CSVLogger("."))
    batches = [torch.ones(4, 8)] * 2
    job.fit(Toy(), Batches(batches), Batches(batches))
    given = {"lightning_prof.profilers.simple", *["lightning_prof.callback"] * as_callback}
    assert found == [given] * 8


class Batches:
    """A DataLoader's iterator cannot be pickled, with us or without."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def test_under_run_a_trainer_pickles_as_it_does_without_us():
    Path("train.py").write_text("""
import copy, pickle, zlib
from toys import *

class Peeking(Toy):
    def on_train_start(self):
        for job in (self.trainer, copy.deepcopy(self.trainer)):
            assert b"lightning_prof" not in pickle.dumps(job)
            print(type(pickle.loads(pickle.dumps(job)).profiler).__name__)

class Batches:
    def __iter__(self):
        return iter([torch.ones(4, 8)] * 3)

for profiler in (None, pl.profilers.SimpleProfiler()):
    job = trainer(profiler)
    assert b"lightning_prof" not in pickle.dumps(job)
    pickle.loads(pickle.dumps(job)).fit(Peeking(), Batches())
""")
    done = python("-m", "lightning_prof", "run", "train.py")
    assert done.stdout.split() == ["PassThroughProfiler"] * 2 + ["SimpleProfiler"] * 2
    assert len(list(Path("profile").iterdir())) == 2


def test_a_profiler_with_closures_pickles_and_copies():
    seen = []
    profiler = PyTorchProfiler(
        schedule=lambda step: torch.profiler.ProfilerAction(3 * (step == 2)),
        on_trace_ready=lambda trace: seen.append(profiler and trace.step_num),
    )
    for twin in (copy.copy(profiler), copy.deepcopy(profiler)):
        fit(twin)
    fit(twin := pickle.loads(pickle.dumps(profiler)))
    assert seen == [3, 3]
    assert [(each["start"], each["steps"]) for each in twin.run.to_dict()["captures"]] == [(2, 1)]


def test_profilers_that_the_last_release_pickled_load_and_work():
    simple, traced, advanced, callback = pickle.loads(
        (Path(__file__).parent / "profilers/pickled-by-0.1.0.pkl").read_bytes()
    )
    for profiler in (simple, traced, advanced):
        fit(pickle.loads(pickle.dumps(profiler)))
        fit(profiler)
    fit(None, callbacks=[callback])
    assert (simple.hang_after_s, callback.profiler.run.lead.count("train")) == (7, 6)
    assert [each.run.to_dict()["captures"][0]["tool"] for each in (simple, traced, advanced)] == [
        "sample",
        "torch",
        "python",
    ]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_model_that_is_traced_or_exported_inside_a_window_is_the_same():
    def graphs(profiler):
        def work(loop, index):
            if index == 3:
                net = copy.copy(model.net).eval()
                example = torch.ones(1, 8)
                found.append([node.kind() for node in torch.jit.trace(net, example).inlined_graph.nodes()])
                found.append(torch.fx.symbolic_trace(net).code)
                found.append(make_fx(net)(example).code)
                found.append([str(node.target) for node in torch.export.export(net, (example,)).graph.nodes])

        found = []
        fit(profiler, model := doing(work))
        return found

    from torch.fx.experimental.proxy_tensor import make_fx

    assert graphs(PyTorchProfiler()) == graphs(None)


@pytest.mark.parametrize("model", ["Toy", "Manual"])
@pytest.mark.parametrize("devices", [1, 2])
def test_the_compiler_sees_the_same_frames_and_graphs(model, devices):
    preamble = f"""
        from torch._dynamo.utils import counters

        class Plain({model}):
            def loss(self, loop, batch):
                return self.net(batch).square().mean()
    """
    body = f"""
        def compiled(profiler):
            graphs = []
            torch.compiler.reset()
            counters.clear()
            model = torch.compile(Plain(), backend=lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph)
            fit(profiler, model, val=2, devices={devices}, strategy="{"ddp" if devices > 1 else "auto"}")
            return graphs, counters["frames"]["total"], weights(model)

        compiled(None)
        expected = compiled(None)
        assert expected[0]
        windows = [Capture("tensors", steps=2), Capture("memory", start=3, steps=1)]
        for profiler in (SimpleProfiler(), PyTorchProfiler(), SimpleProfiler(captures=windows)):
            graphs, frames, trained = compiled(profiler)
            assert (graphs, trained) == (expected[0], expected[2]), (graphs, expected[0])
            # The optimiser's wrapper, which has no graph, is compiled again when a window's hook on it goes.
            assert frames <= expected[1] + bool(profiler.captures), (frames, expected[1])
    """
    assert "lightning_prof:" not in python(script(body, preamble)).stderr


def test_compiled_autograd_trains_on_two_ranks():
    preamble = """
        class Compiled(Toy):
            def backward(self, loss):
                with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                    loss.backward()
    """
    body = """
        torch._dynamo.config.optimize_ddp = "python_reducer"
        trained = [weights(fit(each, Compiled(), strategy="ddp", devices=2)) for each in (None, SimpleProfiler())]
        assert trained[0] == trained[1]
    """
    assert "lightning_prof:" not in python(script(body, preamble)).stderr
