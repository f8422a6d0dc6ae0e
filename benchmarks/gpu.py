"""Wall time for each step on a GPU, against no profiler; and what a trace leaves behind. About two minutes."""

import tempfile
import time

import jobs
import pytorch_lightning as pl
import torch
from torch import nn

from lightning_prof import Capture, SimpleProfiler

WARM_UP, STEPS, ROUNDS = 20, 150, 3
# The first keeps the device busy. The second is bound by its launches, so it shows every cost on the host.
SHAPES = {"large kernels": (1024, 64), "small kernels": (64, 2)}


def step_s(profiler, width, batch_size):
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    net = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
    model, marks = jobs.Job(net, torch.ones(1), 1, lambda net, batch: net(batch).square().mean()), []
    tokens = torch.randn(batch_size, 128, width, device="cuda")
    model.train_dataloader = lambda: torch.utils.data.DataLoader([tokens] * 1000, batch_size=None)

    def each_step(index):
        if index in (WARM_UP, WARM_UP + STEPS):
            torch.cuda.synchronize()
            marks.append(time.perf_counter())

    model.each_step = each_step
    with tempfile.TemporaryDirectory() as folder:
        options = {
            **jobs.QUIET,
            "accelerator": "cuda",
            "devices": 1,
            "precision": "16-mixed",
            "default_root_dir": folder,
        }
        pl.Trainer(max_steps=WARM_UP + STEPS + 1, profiler=profiler, **options).fit(model)
    return (marks[1] - marks[0]) / STEPS


if __name__ == "__main__":
    jobs.quiet()
    print(torch.cuda.get_device_name())
    for label, shape in SHAPES.items():
        for name in ("ours:SimpleProfiler", "lightning:SimpleProfiler"):
            ratios = [step_s(jobs.profiler(name), *shape) / step_s(None, *shape) for _ in range(ROUNDS)]
            print(f"{label:16}{name:28}{jobs.spread(ratios)}")
    small = SHAPES["small kernels"]
    before_s = [step_s(None, *small) for _ in range(ROUNDS)]
    step_s(SimpleProfiler(captures=[Capture("torch", start=2, steps=3)]), *small)
    print(f"{'small kernels':16}{'after a trace':28}{jobs.spread([step_s(None, *small) / each for each in before_s])}")
