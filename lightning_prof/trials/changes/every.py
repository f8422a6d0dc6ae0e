"""All kinds of change. A new one is a class, its fields in `Options`, and an entry here."""

from __future__ import annotations

from lightning_prof.trials.changes import ddp, kernels, loading, numbers
from lightning_prof.trials.changes.change import SettingChange

KINDS: tuple[type[SettingChange], ...] = (
    numbers.Precision,
    numbers.TensorFloat,
    numbers.AnomalyMode,
    kernels.ChannelsLast,
    kernels.CudnnBenchmark,
    kernels.FusedOptimizer,
    kernels.Compile,
    loading.Workers,
    loading.Threads,
    loading.MicroBatches,
    ddp.DataParallel,
)
