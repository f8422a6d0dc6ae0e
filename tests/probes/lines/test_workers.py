"""The sampler in real DataLoader workers."""

import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset
from toys import Toy, doing, eventually, our_warnings, python, script, trainer

from lightning_prof import SimpleProfiler, load, native
from lightning_prof.probes.lines import worker_sampler

JOB = """
import random
import numpy as np

class Blur:
    def __call__(self, row):
        time.sleep(0.004)
        return row

class Rows(torch.utils.data.Dataset):
    offset = 0

    def __len__(self):
        return 120

    def __getitem__(self, index):
        with record("item"):
            noise = [torch.rand(()).item(), random.random(), np.random.rand(), index, self.offset]
            return Blur()(torch.tensor(noise + [0.0] * 3))

def start(worker):
    torch.utils.data.get_worker_info().dataset.offset = worker + 1

def collate(rows):
    time.sleep(0.016)
    return torch.stack(rows)

class Keeping(Toy):
    def training_step(self, batch, index):
        self.batches.append(batch.tolist())
        return super().training_step(batch / 100, index)

def batches(profiler, **options):
    model = Keeping()
    model.batches = []
    rows = DataLoader(Rows(), 4, shuffle=True, num_workers=2, worker_init_fn=start, collate_fn=collate, **options)
    trainer(profiler, max_epochs=2).fit(model, rows)
    assert rows.worker_init_fn is start
    return model.batches
"""


@pytest.mark.parametrize(("context", "persistent"), [("fork", False), ("fork", True), ("spawn", True)])
def test_workers_are_sampled_and_make_the_same_batches(context, persistent):
    body = f"""
        options = dict(multiprocessing_context="{context}", persistent_workers={persistent})
        plain = batches(None, **options)
        assert {{row[4] for batch in plain for row in batch}} == {{1, 2}}
        assert batches(SimpleProfiler(), **options) == plain
    """
    python(script(body, JOB))
    data = load(".").to_dict()
    in_workers = {row["source"] for row in data["lines"] if row["where"] == "workers" and row["phase"] == "data"}
    assert {"time.sleep(0.004)", "time.sleep(0.016)"} <= in_workers
    assert {("transform", "Blur"), ("collate", "collate")} <= {(row["part"], row["name"]) for row in data["loading"]}
    (item,) = [row for row in data["actions"] if row["name"] == "item"]
    assert (item["count"], item["where"], data["notes"]) == (240, "workers", [])


class Wrapped:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from self.rows


def has_sampler(rows):
    return torch.stack(rows) * bool(native.running)


def test_an_idle_worker_has_no_lines_and_stops_sampling_after_the_stage():
    rows = DataLoader(torch.ones(160, 8), 4, num_workers=2, persistent_workers=True, collate_fn=has_sampler)
    trainer(profiler := SimpleProfiler()).fit(doing(lambda *_: time.sleep(0.04)), Wrapped(rows))
    assert profiler.run.lead.state.workers.time["train"].alive_ns > 1e9
    assert "__iter__" not in [row["function"] for row in profiler.run.to_dict()["lines"] if row["where"] == "workers"]
    eventually(lambda: not torch.cat(list(rows)).any())


class Failing(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 20:
            raise KeyError("a bad row")
        return torch.ones(8)


def test_a_workers_error_passes_and_torchs_loop_is_put_back(recwarn):
    before = worker_sampler.worker_loop()
    rows = DataLoader(Failing(), 4, num_workers=1, persistent_workers=True)
    with pytest.raises(KeyError, match="a bad row"):
        trainer(SimpleProfiler()).fit(Toy(), rows)
    assert (worker_sampler.worker_loop(), our_warnings(recwarn)) == (before, [])


def test_a_fault_in_a_workers_sampler_costs_one_warning(monkeypatch, recwarn):
    monkeypatch.setattr(worker_sampler._WorkerSampler, "take", lambda *_: 1 / 0)

    def collate(rows):
        time.sleep(0.03)
        return torch.stack(rows)

    trainer(profiler := SimpleProfiler()).fit(
        Toy(), DataLoader(torch.ones(80, 8), 4, num_workers=2, collate_fn=collate)
    )
    assert profiler.run.lead.count("train") == 20
    assert ["ZeroDivisionError" in text for text in our_warnings(recwarn)] == [True]


def test_a_persistent_loader_is_sampled_in_a_second_stage_and_works_after_it():
    def collate(rows):
        time.sleep(0.03)
        return torch.stack(rows)

    rows = DataLoader(torch.ones(120, 8), 4, num_workers=1, persistent_workers=True, collate_fn=collate)
    trainer(profiler := SimpleProfiler()).validate(Toy(), rows)
    trainer(profiler).test(Toy(), rows)
    assert profiler.run.lead.count("test") == 30
    assert [row["loop"] for row in profiler.run.to_dict()["loading"] if row["part"] == "collate"] == ["test"]
    assert len(list(rows)) == 30
