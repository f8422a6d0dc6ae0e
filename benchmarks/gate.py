"""`compare --fail-above 10%` on real fits: 20 identical pairs, and 20 with a planted slowdown of 30%."""

import tempfile
import time

import jobs
import pytorch_lightning as pl

from lightning_prof import SimpleProfiler, Thresholds
from lightning_prof.analysis.comparison import compare

PAIRS, STEPS = 20, 100


class Planted(pl.Callback):
    """Makes each step 30% longer."""

    def on_train_batch_start(self, *_):
        self.started = time.perf_counter()

    def on_train_batch_end(self, *_):
        until = self.started + 1.3 * (time.perf_counter() - self.started)
        while time.perf_counter() < until:
            pass


def fit(*callbacks):
    with tempfile.TemporaryDirectory() as folder:
        profiler = SimpleProfiler(folder, save=False)
        pl.Trainer(max_steps=STEPS, profiler=profiler, callbacks=list(callbacks), **jobs.QUIET).fit(jobs.small())
        return profiler.run


if __name__ == "__main__":
    jobs.quiet()
    false_alarms = caught = 0
    for _ in range(PAIRS):
        same, base, slowed = fit(), fit(), fit(Planted())
        false_alarms += compare(base, same, Thresholds(), 0.1)["regression"]
        result = compare(base, slowed, Thresholds(), 0.1)
        caught += result["regression"] and result["culprit"] == "Planted.on_train_batch_end"
    print(f"identical pairs that fail: {false_alarms} of {PAIRS}; slowdowns caught and named: {caught} of {PAIRS}")
