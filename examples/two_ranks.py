"""Two processes make one run, with a table by rank."""

import pytorch_lightning as pl
from toy import Classifier, batches

from lightning_prof import SimpleProfiler

profiler = SimpleProfiler()
pl.Trainer(max_epochs=1, profiler=profiler, accelerator="cpu", strategy="ddp", devices=2).fit(Classifier(), batches())
