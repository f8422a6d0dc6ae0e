"""The same as a callback, which also sends phase times to the Trainer's logger."""

import pytorch_lightning as pl
from toy import Classifier, batches

from lightning_prof import ProfilerCallback

callback = ProfilerCallback(log=True)
pl.Trainer(max_epochs=1, callbacks=[callback], log_every_n_steps=10).fit(Classifier(), batches())
