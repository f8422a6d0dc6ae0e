"""Stack samples of the whole run, as a call tree and a file for speedscope."""

import pytorch_lightning as pl
from toy import Classifier, batches

from lightning_prof import Capture, SimpleProfiler

profiler = SimpleProfiler(captures=[Capture("sample")])
pl.Trainer(max_epochs=1, profiler=profiler).fit(Classifier(), batches())
