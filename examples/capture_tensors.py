"""Statistics of each parameter, gradient, update and output, for ten steps."""

import pytorch_lightning as pl
from toy import Classifier, batches

from lightning_prof import Capture, SimpleProfiler

profiler = SimpleProfiler(captures=[Capture("tensors", start=2, steps=10)])
pl.Trainer(max_epochs=1, profiler=profiler).fit(Classifier(), batches())
