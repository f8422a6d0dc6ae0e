"""cProfile for five steps, split by the parts of a step. The .prof files open in snakeviz."""

import pytorch_lightning as pl
from toy import Classifier, batches

from lightning_prof import Capture, SimpleProfiler

profiler = SimpleProfiler(captures=[Capture("python", start=10, steps=5)])
pl.Trainer(max_epochs=1, profiler=profiler).fit(Classifier(), batches())
