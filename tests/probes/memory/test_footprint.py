"""Where the memory goes: the figures that are always there, and the memory capture."""

import gc
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import Toy, capture_file, fit, loader, our_warnings

from lightning_prof import Capture, SimpleProfiler, load
from lightning_prof.cli.main import main
from lightning_prof.probes.memory import graphs

ROW = 4 * 4  # bytes of one column of a batch
peeks = pytest.mark.skipif(not graphs.can_peek(), reason="this torch does not show what is saved")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, width), nn.GELU(), nn.Linear(width, 8)

    def forward(self, rows):
        return self.down(self.act(self.up(rows)))


class Adam(Toy):
    def configure_optimizers(self):
        self.optimizer = torch.optim.Adam(each for each in self.parameters() if each.requires_grad)
        return self.optimizer


def blocks():
    return nn.Sequential(Block(100), Block(1000), Block(100))


@pytest.mark.parametrize("batches", [1, 6])
def test_shared_and_frozen_tensors_count_once_and_exactly(batches):
    net = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(5)))
    net[1].weight = net[0].weight
    net[2].weight = nn.Parameter(net[0].weight.data.T)  # another tensor on the same memory
    net[4].weight.requires_grad_(False)
    fit(SimpleProfiler(), Adam(net), batches, val=1)
    memory = load(".").to_dict()["memory"]
    assert [memory[f"{part}_bytes"] for part in ("parameters", "gradients", "optimizer")] == [
        3 * 256,
        3 * 256,
        3 * (512 + 4),
    ]
    assert 1e7 < memory["peak_bytes"] < memory["limit_bytes"]
    assert "parameters 768 B, gradients 768 B, optimiser 1.55 kB" in " ".join(load(".").summary().split())


def saved_by_torchs_hooks(model):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = model.loss("train", torch.randn(4, 8))
    assert loss.requires_grad
    divisor_bytes = 8  # Lightning divides the loss by the number of accumulated batches
    return divisor_bytes + sum(storages.values()) - sum(storages.get(each.data_ptr(), 0) for each in model.parameters())


@peeks
def test_activations_are_what_torch_saves():
    model = fit(SimpleProfiler(), Toy(blocks()))
    assert load(".").to_dict()["memory"]["activations_bytes"] == saved_by_torchs_hooks(model)


def test_a_torch_that_does_not_show_them_gives_what_backward_frees(monkeypatch):
    monkeypatch.setattr(graphs, "can_peek", lambda: False)
    monkeypatch.setattr("lightning_prof.resources._MAX_READING_NS", 10**10)
    model = fit(SimpleProfiler(), Toy(nn.Sequential(Block(100_000), Block(100_000))))
    assert load(".").to_dict()["memory"]["activations_bytes"] == pytest.approx(saved_by_torchs_hooks(model), rel=0.1)


def test_garbage_that_is_collected_during_backward_is_not_counted_as_activations(monkeypatch):
    monkeypatch.setattr(graphs, "can_peek", lambda: False)
    monkeypatch.setattr("lightning_prof.resources._MAX_READING_NS", 10**10)
    cycle = [torch.ones(5_000_000)]
    cycle.append(cycle)
    held = [cycle]
    del cycle

    def collect(gradient):
        held.clear()
        gc.collect()

    model = Toy(nn.Sequential(Block(100_000), Block(100_000)))
    model.net[0].up.weight.register_hook(collect)
    fit(SimpleProfiler(), model)
    assert load(".").to_dict()["memory"]["activations_bytes"] == pytest.approx(saved_by_torchs_hooks(model), rel=0.1)


def test_a_plain_loop_that_drops_its_gradients_and_slices_its_batches():
    net = blocks()
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    with SimpleProfiler() as profiler:
        for batch in profiler.iterate(torch.randn(100_000, 8).split(4)[:5]):
            net(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    memory = profiler.run.to_dict()["memory"]
    weights_bytes = sum(each.nbytes for each in net.parameters())
    assert [memory[f"{part}_bytes"] for part in ("parameters", "gradients", "optimizer")] == [weights_bytes] * 3
    assert not graphs.can_peek() or memory["activations_bytes"] == ROW * (3 * 8 + 2 * 1200)


@pytest.mark.parametrize("can_peek", [False, pytest.param(True, marks=peeks)])
def test_a_capture_gives_what_each_module_and_each_block_keeps(can_peek, monkeypatch, recwarn):
    monkeypatch.setattr(graphs, "can_peek", lambda: can_peek)
    model = fit(SimpleProfiler(captures=[Capture("memory", start=1)]), Toy(blocks()))
    run = load(".")
    modules = {each["name"]: each for each in run.to_dict()["modules"]}
    assert [modules[f"net.1.{name}"]["saved_bytes"] for name in ("up", "act", "down")] == [
        8 * ROW,
        1000 * ROW,
        1000 * ROW,
    ]
    assert (modules["net.1"]["saved_bytes"], modules["net.1"]["saved_total_bytes"]) == (0, 2008 * ROW)
    assert sum(each["saved_bytes"] for each in modules.values()) == saved_by_torchs_hooks(model)
    assert "Checkpointing each of net.0 to net.2 would free about 6.40 kB" in run.summary()
    assert "net.1 (Block)" in run.summary()
    assert "32.1 kB" in run.to_html()
    assert our_warnings(recwarn) == []


def test_a_checkpointed_block_keeps_nothing_inside_and_is_not_run_again_for_us():
    class Checkpointed(Block):
        calls = 0

        def inner(self, rows):
            self.calls += 1
            return super().forward(rows)

        def forward(self, rows):
            return checkpoint(self.inner, rows, use_reentrant=False)

    net = nn.Sequential(Block(100), Checkpointed(1000))
    fit(SimpleProfiler(captures=[Capture("memory"), Capture("torch", start=3)]), Toy(net))
    modules = {each["name"]: each for each in load(".").to_dict()["modules"]}
    assert (modules["net.1.act"]["saved_bytes"], modules["net.0.act"]["saved_bytes"], net[1].calls) == (
        0,
        100 * ROW,
        12,
    )
    assert modules["net.0.act"]["forward_s"] > 0


@pytest.mark.parametrize("can_peek", [False, pytest.param(True, marks=peeks)])
def test_a_change_in_place_still_raises(can_peek, monkeypatch):
    class Overwrites(Toy):
        def loss(self, loop, batch):
            return self.net(batch).sigmoid().add_(1).sum()

    monkeypatch.setattr(graphs, "can_peek", lambda: can_peek)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fit(SimpleProfiler(captures=[Capture("memory")]), model := Overwrites())
    assert model.global_step == 0


def test_the_snapshot_is_stored_as_json_and_written_for_the_viewer_on_request(monkeypatch, capsys):
    snapshot = {"segments": [{"address": 1 << 40, "blocks": []}], "device_traces": [[{"action": "alloc"}]]}
    recording = []
    fit(SimpleProfiler(captures=[Capture("memory")]))
    assert main(["report", ".", "--memory-snapshot", "a.pickle"]) == 2
    assert "no memory snapshot" in capsys.readouterr().err
    monkeypatch.setattr("lightning_prof.capture.tools.memory._may_record_history", lambda: True)
    monkeypatch.setattr(torch.cuda.memory, "_record_memory_history", lambda *on, **_: recording.append(not on))
    monkeypatch.setattr(torch.cuda.memory, "_snapshot", lambda: snapshot)
    with SimpleProfiler(captures=[Capture("memory")]) as profiler:
        for batch in profiler.iterate(loader(4)):
            blocks()(batch).sum().backward()
    assert (recording, json.loads(capture_file(load(".")).read_text())) == ([True, False], snapshot)
    assert main(["report", ".", "--memory-snapshot", "a.pickle"]) == 0
    assert pickle.loads(Path("a.pickle").read_bytes()) == snapshot
