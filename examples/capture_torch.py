"""Time by operator and by module, and a trace for Perfetto."""

import pytorch_lightning as pl
from toy import Classifier, batches

from lightning_prof import PyTorchProfiler

profiler = PyTorchProfiler(schedule={"wait": 5, "warmup": 1, "active": 3, "repeat": 1}, with_flops=True)
pl.Trainer(max_epochs=1, profiler=profiler).fit(Classifier(), batches())
