"""The cost of one action, folding included, beside Lightning's profilers. With torch_xla, of one marked action."""

import importlib.util
import tempfile
import time

import pytorch_lightning as pl
from jobs import spread

import lightning_prof

NAMES = [f"[LightningModule]Net.hook_{number}" for number in range(18)]


def cost_ns(profiler, names, actions):
    started = time.process_time_ns()  # of all threads
    for _ in range(actions // len(names)):
        for name in names:
            with profiler.profile(name):
                pass
    return (time.process_time_ns() - started) / actions


def record_ns(actions=90_000):
    started = time.process_time_ns()
    for _ in range(actions):
        with lightning_prof.record("range"):
            pass
    return (time.process_time_ns() - started) / actions


def compare(profilers, names, actions):
    rounds = [{label: cost_ns(each, names, actions) for label, each in profilers.items()} for _ in range(15)]
    first = next(iter(profilers))
    for label in profilers:
        ratios = [costs[label] / costs[first] for costs in rounds]
        print(f"{label:28}{min(costs[label] for costs in rounds):8.0f} ns  {spread(ratios)}")


if __name__ == "__main__":
    print(f"{'record(), no profiler':28}{min(record_ns() for _ in range(5)):8.0f} ns")
    with tempfile.TemporaryDirectory() as folder:
        ours = lightning_prof.SimpleProfiler(folder)
        ours.setup("fit")
        theirs = {name: getattr(pl.profilers, name)() for name in ("PassThroughProfiler", "SimpleProfiler")}
        compare({**theirs, "ours": ours}, NAMES, 90_000)
        print(f"{'record(), recording':28}{min(record_ns() for _ in range(5)):8.0f} ns")
        ours.teardown("fit")
    if importlib.util.find_spec("torch_xla"):
        both = {"Lightning's XLAProfiler": pl.profilers.XLAProfiler(9013), "ours": lightning_prof.XLAProfiler(None)}
        compare(both, ["[Strategy]S.training_step", "[Strategy]S.backward"], 2000)
