"""The account and the verdict. The report is logged when the fit ends."""

import pytorch_lightning as pl
from toy import Classifier, batches

from lightning_prof import SimpleProfiler

profiler = SimpleProfiler()
pl.Trainer(max_epochs=1, profiler=profiler).fit(Classifier(), batches())
