"""How true the line sampler is, and what it costs a DataLoader worker. Linux only.

python sampling.py
"""

import json
import multiprocessing
import os
import random
import time

import jobs
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_prof import SimpleProfiler

ROUNDS = 5
STEPS = 600
WORKER_SECONDS = 12
CORES = sorted(os.sched_getaffinity(0))
MATRIX = torch.randn(400, 400)
NUMBERS = [random.random() for _ in range(20_000)]
KINDS = {"Python": "sum(", "an operator": "MATRIX @", "C with the lock": "sorted(", "a sleep": "time.sleep("}


class FourLines(jobs.Job):
    def __init__(self):
        super().__init__(torch.nn.Linear(4, 1), torch.ones(4), 1)
        self.true_s = [0.0] * 4

    def training_step(self, batch, index):
        start = time.perf_counter()
        sum([number * number % 7 for number in range(30_000)])
        python = time.perf_counter()
        MATRIX @ MATRIX
        operator = time.perf_counter()
        sorted(NUMBERS)
        locked = time.perf_counter()
        time.sleep(0.003)
        spent = (python - start, operator - python, locked - operator, time.perf_counter() - locked)
        self.true_s = [before + more for before, more in zip(self.true_s, spent, strict=True)]
        return super().training_step(batch, index)


def errors():
    """Each line's sampled share of the four, less its true share, in points."""
    model = FourLines()
    profiler = SimpleProfiler(save=False)
    pl.Trainer(max_steps=STEPS, profiler=profiler, **jobs.QUIET).fit(model)
    rows = profiler.run.to_dict()["lines"]
    sampled_s = [sum(row["total_s"] for row in rows if row["source"].startswith(text)) for text in KINDS.values()]
    pairs = zip(sampled_s, model.true_s, strict=True)
    return [100 * (sampled / sum(sampled_s) - true / sum(model.true_s)) for sampled, true in pairs]


class Records(Dataset):
    """Each item is the worker's CPU time so far, with that of its threads."""

    text = json.dumps(NUMBERS[:2000])

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        torch.tensor(json.loads(self.text)).sort()
        return time.process_time()


def worker_cost_s(lines, barrier, result):
    rows = DataLoader(Records(), 32, num_workers=1, worker_init_fn=lambda _: os.sched_setaffinity(0, CORES[:1]))
    os.sched_setaffinity(0, CORES[-1:])
    with SimpleProfiler(save=False, lines=lines) as profiler:
        for index, batch in enumerate(profiler.iterate(rows)):
            if index == 0:
                barrier.wait()
                first_s = batch[-1].item()
                until = time.monotonic() + WORKER_SECONDS
            elif time.monotonic() > until:
                result.value = (batch[-1].item() - first_s) / index
                return


def worker_ratio(lines):
    """Two workers share one core, so that both meet the same noise."""
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2)
    plain = context.Value("d")
    other = context.Value("d")
    sides = [
        context.Process(target=worker_cost_s, args=(False, barrier, plain)),
        context.Process(target=worker_cost_s, args=(lines, barrier, other)),
    ]
    for side in sides:
        side.start()
    for side in sides:
        side.join()
    return other.value / plain.value


if __name__ == "__main__":
    jobs.quiet()
    rounds = [jobs.apart(errors) for _ in range(ROUNDS)]
    for kind, points in zip(KINDS, zip(*rounds, strict=True), strict=True):
        print(f"{kind:18}off by {min(points):+.1f} to {max(points):+.1f} points", flush=True)
    print(f"a worker's batch, the method's error: {jobs.spread([worker_ratio(False) for _ in range(3)])}", flush=True)
    print(f"a worker's batch, sampled: {jobs.spread([worker_ratio(True) for _ in range(ROUNDS)])}")
