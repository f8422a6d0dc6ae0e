"""A script that knows of no profiler. Try, in two terminals:

lightning-prof run --dir runs --config captures.yaml unmodified.py 1000
lightning-prof capture runs --tool torch --steps 5
"""

import sys

import pytorch_lightning as pl
from toy import Classifier, batches

pl.Trainer(max_epochs=int(sys.argv[1]) if sys.argv[1:] else 1).fit(Classifier(), batches())
