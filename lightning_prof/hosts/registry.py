"""The hosts of `with profiler:`, which `run` and `TrainerCallback` use too. Lightning's begins in `Profiler.setup`."""

from __future__ import annotations

from lightning_prof.hosts.loop.host import LoopHost
from lightning_prof.hosts.transformers.host import TransformersHost

HOSTS: tuple[type[LoopHost], ...] = (TransformersHost, LoopHost)  # the first that is in use gets the block


def host_for_a_block() -> LoopHost:
    return next(each for each in HOSTS if each.is_in_use())()
