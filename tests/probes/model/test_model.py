"""Reading the model's make and torch's switches."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from toys import Toy, eventually, fit

from lightning_prof import SimpleProfiler, resources
from lightning_prof.probes.model import probe as probe
from lightning_prof.store.state import OptimizerFacts


class Words(Toy):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)))
        self.table = nn.Embedding(200, 4)
        self.tied = nn.Embedding(10, 4)
        self.head = nn.Linear(4, 10, bias=False)
        self.head.weight = self.tied.weight
        self.frozen = nn.Conv2d(1, 2, 3, bias=False, dtype=torch.float64).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        return self.net(batch).sum() + self.table(torch.arange(10)).sum()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 1:
            eventually(lambda: self.trainer.profiler._current.scheduler._inbox)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def test_the_make_of_a_model():
    profiler = SimpleProfiler()
    fit(profiler, Words(), detect_anomaly=True, gradient_clip_val=1.0)
    state = profiler.run.lead.state
    facts = state.model
    assert facts.parameters == {"float32": 36 + 8 + 800 + 40, "float64": 18}
    assert (facts.trained, facts.trained_tensors, facts.without_gradient) == (884, 6, 1)
    assert (facts.layers, facts.batch_norms, facts.convolution_parameters) == (6, 1, 18)
    assert [(each.name, each.rows, each.touched_share) for each in facts.embeddings] == [("table", 200, 0.05)]
    assert facts.optimizers == [OptimizerFacts("AdamW", could_fuse=True, has_state=True, has_weight_decay=True)]
    assert (state.settings.detect_anomaly, state.settings.clips_gradients) == (True, True)


def test_a_parametrised_weight_is_not_computed():
    class Counting(nn.Module):
        calls = 0

        def forward(self, weight):
            self.calls += 1
            return weight

    model = Toy()
    model.table = nn.Embedding(10, 4)
    counting = Counting()
    parametrize.register_parametrization(model.table, "weight", counting)
    before = counting.calls
    profiler = SimpleProfiler()
    fit(profiler, model)
    assert profiler.run.lead.state.model.trained == 218
    assert counting.calls == before


@pytest.mark.parametrize(
    ("kind", "arguments", "dtype", "expected"),
    [
        (torch.optim.Adam, {}, torch.float32, True),
        (torch.optim.Adam, {"fused": True}, torch.float32, False),
        (torch.optim.Adam, {}, torch.complex64, False),
        (torch.optim.RMSprop, {}, torch.float32, False),
        (type("Own", (torch.optim.Adam,), {}), {}, torch.float32, False),
    ],
)
def test_which_optimisers_could_be_fused(kind, arguments, dtype, expected):
    assert probe.could_fuse(kind([nn.Parameter(torch.ones(2, dtype=dtype))], **arguments)) == expected


@pytest.mark.parametrize(
    ("capability", "types"), [((6, 1), []), ((7, 0), ["fp16"]), ((9, 0), ["bf16", "fp16", "tf32"])]
)
def test_the_fast_types_of_a_gpu(monkeypatch, capability, types):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert probe.fast_types(torch.device("cuda")) is None
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert probe.fast_types(torch.device("cuda")) == types


@pytest.mark.parametrize(
    ("line", "types"),
    [
        ("flags\t: fpu avx512f avx512_bf16", ["bf16"]),
        ("flags\t: fpu avx2 f16c", []),
        ("Features\t: fp asimdhp bf16", ["bf16", "fp16"]),
        ("cpu\t: POWER9", None),
    ],
)
def test_the_fast_types_of_a_cpu(monkeypatch, tmp_path, line, types):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\n{line}\n")
    monkeypatch.setattr(resources, "_CPU_INFO", tmp_path / "cpuinfo")
    assert resources.fast_types_of_cpu.__wrapped__() == types
