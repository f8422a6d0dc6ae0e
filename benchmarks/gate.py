"""`compare --fail-above 10%` on real fits, identical or with a planted slowdown of 30%: one run a side, and five."""

import tempfile
import time

import jobs
import pytorch_lightning as pl

from lightning_prof import SimpleProfiler, Thresholds
from lightning_prof.analysis.comparison.run_comparison import compare

ROUNDS, STEPS = 50, 100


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
    base, same, slowed = zip(*((fit(), fit(), fit(Planted())) for _ in range(ROUNDS)), strict=True)
    for runs in (1, 5):
        sides = [slice(first, first + runs) for first in range(0, ROUNDS, runs)]
        false_alarms = sum(compare(base[side], same[side], Thresholds(), 0.1).regression for side in sides)
        results = [compare(base[side], slowed[side], Thresholds(), 0.1) for side in sides]
        caught = sum(result.regression for result in results)
        named = sum(result.regression and result.culprit == "Planted.on_train_batch_end" for result in results)
        print(f"{runs} a side, of {len(sides)}: {false_alarms} identical fail; {caught} slowdowns fail, {named} named")
