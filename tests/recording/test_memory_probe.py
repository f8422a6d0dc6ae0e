import platform

import pytest
import pytorch_lightning as pl
import torch
from toys import fit

from lightning_prof import SimpleProfiler
from lightning_prof.recording import memory_probe


@pytest.mark.skipif(platform.libc_ver() < ("glibc", "2.33"), reason="needs mallinfo2")
def test_small_blocks_are_charged_to_the_action_that_keeps_them(monkeypatch):
    monkeypatch.setattr(memory_probe, "_LONGEST_READING_NS", 10**10)

    class Keeper(pl.Callback):
        def on_train_start(self, *_):
            stage, self.kept = profiler._current, []
            probe = memory_probe.MemoryProbe(stage.session, stage.scheduler.post)
            stage.scheduler.post(probe._start)

        def on_train_batch_end(self, *_):
            self.kept += [torch.ones(10_000) for _ in range(10)]

    fit(profiler := SimpleProfiler(), batches=40, callbacks=[Keeper()])
    gains = profiler.run.lead.state["heap_gains"]
    assert max(gains, key=gains.get).endswith("Keeper.on_train_batch_end")
    assert max(gains.values()) == pytest.approx(400_000, rel=0.2)
