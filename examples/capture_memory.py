"""What each module keeps for backward, rolled up by block."""

import pytorch_lightning as pl
from toy import Classifier, batches

from lightning_prof import Capture, SimpleProfiler

profiler = SimpleProfiler(captures=[Capture("memory", start=2, steps=1)])
pl.Trainer(max_epochs=1, profiler=profiler).fit(Classifier(), batches())
