"""Under `lightning-prof run`, a script does what it does by itself."""

import json
import re
from pathlib import Path

import pytest
from toys import python

from lightning_prof import load

RUN = ("-m", "lightning_prof", "run")
PLAIN = """
import random, sys, time, torch
random.seed(0)
torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(torch.randn(80, 8), batch_size=4)
def train(each_step=lambda: time.sleep(0.03)):
    for batch in loader:
        optimizer.zero_grad()
        model(batch * random.random()).pow(2).mean().backward()
        optimizer.step()
        each_step()
"""
LIGHTNING = """
import sys, time, torch
import pytorch_lightning as pl
class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 1)
    def forward(self, batch):
        return self.net(batch)
    def training_step(self, batch, index):
        return self(batch).pow(2).mean()
    def validation_step(self, batch, index):
        self(batch)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
def trainer(**more):
    return pl.Trainer(max_epochs=1, logger=False, enable_progress_bar=False, enable_checkpointing=False, **more)
model, loader = Model(), torch.utils.data.DataLoader(torch.ones(8, 8), batch_size=4)
def train():
    trainer().fit(model, loader)
"""


def both(code, *arguments):
    """What it prints by itself, and the finished process under `run`."""
    Path("train.py").write_text(code)
    alone = python("train.py", *arguments).stdout
    done = python(*RUN, "train.py", *arguments)
    assert not re.search("lightning.prof:|Traceback", done.stderr), done.stderr
    return alone, done


@pytest.mark.parametrize("script", [PLAIN, LIGHTNING], ids=["plain", "Lightning"])
def test_no_file_beside_the_script_is_run_or_hidden(script):
    listing = "import atexit; atexit.register(lambda: print(*{name.partition('.')[0] for name in sys.modules}))"
    alone, done = both(f"{script}{listing}\ntrain()")
    ours = set(done.stdout.split()) - set(alone.split()) - {"lightning_prof", "sitecustomize"}
    ours.discard("psutil")  # it looks itself up by that name, so there the profiler warns and stands back
    assert "msgspec" in ours
    if script is PLAIN:
        assert not ours & {"pytorch_lightning", "lightning", "rich"}
    for name in ours | {"tokenizers"} - set(alone.split()) if script is PLAIN else ours:
        Path(f"{name}.py").write_text(f"print('{name} of the project')")
    alone, done = both(f"{script}train()\nimport msgspec")
    assert (done.stdout, alone.count("of the project")) == (alone, 1)
    assert "Profiler Report" in done.stderr


def test_a_file_of_the_script_with_a_name_of_the_standard_librarys():
    Path("html.py").write_text("mine = True")
    alone, done = both(f"import html{PLAIN}train()\nimport html as again\nprint(again is html, html.mine)")
    assert done.stdout == alone == "True True\n"
    assert "Profiler Report" in done.stderr


def test_late_imports_draw_the_same_numbers():
    late = "import fsspec, msgspec, psutil, pyarrow, rich.progress, yaml, pytorch_lightning"
    alone, done = both(f"{PLAIN}train()\n{late}\nprint(random.random(), torch.rand(1), model.weight.tolist())")
    assert done.stdout == alone


COMPILED = """
import json, torch
graphs = []
def backend(graph, inputs):
    graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
    return graph
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(3))
    def forward(self, x):
        for block in self.blocks[:-1]:
            x = torch.nn.Sequential(block, torch.nn.ReLU())(x) if MAKES_MODULES else block(x).relu()
        return self.blocks[-1](x)
for MAKES_MODULES in (False, True):
    model = Model()
    compiled = torch.compile(model, fullgraph=not MAKES_MODULES, backend=backend)
    compiled(torch.ones(4, 8))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", enabled=False)

    @torch.compile(backend=backend)
    def whole_step(rows):
        model.train()
        scaler.scale(model(rows).pow(2).mean() * 2).backward()
        optimizer.step()
        model.eval()
        return rows + 1

    for step in range(3):
        compiled(torch.ones(4, 8)).pow(2).mean().backward()
        optimizer.step()
    for rows in torch.utils.data.DataLoader(torch.ones(12, 8), 4):
        whole_step(rows)
print(json.dumps(graphs))
"""


def test_the_compiler_sees_the_same_graphs():
    alone, done = both(COMPILED)
    assert len(json.loads(alone)) > 2
    without_addresses = [re.sub("0x\\w+", "", each) for each in (done.stdout, alone)]
    assert json.loads(without_addresses[0]) == json.loads(without_addresses[1])


def test_a_script_that_joins_all_its_threads_ends():
    alone, done = both(f"{PLAIN}train()\nimport threading\nprint([each.join() for each in threading.enumerate()[1:]])")
    assert done.stdout == alone


GREENLETS = """
def count():
    for _ in range(40):
        sum(each * each for each in range(2000))
        gevent.sleep(0)
def each_step():
    gevent.joinall([gevent.spawn(count) for _ in range(3)], raise_error=True)
gevent.spawn(lambda: [train(each_step) for _ in range(3)]).get()
print(model.weight.tolist(), sys.gettrace())
"""


@pytest.mark.parametrize("patched", ["never", "first", "after torch"])
def test_a_job_with_greenlets(patched):
    pytest.importorskip("gevent")
    patch = "import gevent.monkey; gevent.monkey.patch_all()\n"
    alone, done = both(f"import gevent\n{patch * (patched == 'first')}{PLAIN}{patch * (' ' in patched)}{GREENLETS}")
    assert done.stdout == alone
    state = load(".").lead.state
    assert state.loops["train"].count == 60
    assert any(call.function == "count" for call in state.lines.calls)


def test_the_profiler_can_be_imported_after_gevent_has_patched():
    pytest.importorskip("gevent")
    block = "import lightning_prof\nwith lightning_prof.SimpleProfiler() as profiler:\n    train()\n"
    Path("train.py").write_text(f"import gevent.monkey; gevent.monkey.patch_all(){PLAIN}{block}")
    assert "lightning_prof:" not in python("train.py").stderr
    assert load(".").lead.state.lines.stacks


def test_short_stages_are_joined_without_the_time_between_them():
    code = """
import gc, weakref
for index in range(20):
    its_trainer = trainer()
    its_trainer.predict(model, loader)
    its_trainer.validate(model, loader, verbose=False)
    time.sleep(3 * (index == 10))
for _ in range(3):
    train()
gone = weakref.ref(model)
del model, its_trainer
gc.collect()
print(gone(), len(gc.callbacks))
"""
    alone, done = both(LIGHTNING + code)
    assert done.stdout == alone
    assert sorted(re.findall(r"(\w+) Profiler Report", done.stderr)) == ["FIT", "FIT", "PREDICT", "VALIDATE"]
    (folder,) = Path("profile").glob("predict-*")
    report = load(folder).to_dict()
    assert (report["status"], report["steps"]["predict"]["count"]) == ("finished", 40)
    assert "It joins 20 calls of predict, without the time between them." in report["notes"]
    assert report["wall_s"] == pytest.approx(sum(report["phases"].values()))
    assert report["wall_s"] < 3
    assert load("profile").to_dict()["steps"]["train"]["count"] == 4


def test_short_stages_are_joined_on_all_ranks_alike():
    code = """
model.forward = lambda batch: time.sleep(slow_s * its_trainer.global_rank)
its_trainer = trainer(devices=2, strategy="ddp")
for slow_s in (0, 0, 0, 2.1, 0):
    its_trainer.predict(model, loader)
"""
    Path("train.py").write_text(LIGHTNING + code)
    python(*RUN, "train.py")
    runs = [load(folder) for folder in Path("profile").glob("predict-*")]
    assert len(runs) <= 2
    assert all(run.complete for run in runs)
    assert [sum(run.ranks[rank].count("predict") for run in runs) for rank in (0, 1)] == [5, 5]
