"""The hosts for `with profiler:`, `run` and `TrainerCallback`. Lightning's host is created in `Profiler.setup`."""

from __future__ import annotations

from lightning_prof.hosts.loop.host import LoopHost
from lightning_prof.hosts.transformers.host import TransformersHost

HOSTS: tuple[type[LoopHost], ...] = (TransformersHost, LoopHost)  # the first whose framework is in use is chosen


def host_for_a_block() -> LoopHost:
    return next(each for each in HOSTS if each.is_in_use())()
