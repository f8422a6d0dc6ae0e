"""Needs torch_xla. On a machine without a TPU, docs/xla.md gives the variables to set first."""

import pytorch_lightning as pl
from toy import Classifier, batches

from lightning_prof import Capture, XLAProfiler


class AnyXlaDevice(pl.accelerators.XLAAccelerator):
    """Lightning's own accepts only a TPU. On one, accelerator="tpu" does."""

    @staticmethod
    def is_available():
        return True


profiler = XLAProfiler(port=9012, captures=[Capture("xla", start=10, steps=5)])
pl.Trainer(max_epochs=1, accelerator=AnyXlaDevice(), devices=1, profiler=profiler).fit(Classifier(), batches())
