"""How one loop gets its batches: its waits, the starts of its loader, and the samples of whoever makes them."""

from __future__ import annotations

import functools

from msgspec import Struct

from lightning_prof.actions import Role
from lightning_prof.analysis.data import item_parts
from lightning_prof.analysis.data.item_parts import ItemPart, Kind
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.lines import sampled
from lightning_prof.analysis.lines.sampled import Stack, Where
from lightning_prof.analysis.steps import Steps
from lightning_prof.analysis.system import cores
from lightning_prof.store.format import FIRST_OF_PASS
from lightning_prof.store.table import Array

_UNEVEN = 1.5  # workers that all begin at once are slower over their first batch


class LoadingRow(Struct, frozen=True):
    loop: str
    part: Kind
    name: str
    where: Where
    total_s: float


class BatchMaking:
    def __init__(self, job: Job, steps: Steps) -> None:
        tree = job.tree
        self.job = job
        self.steps = steps
        self.loop = steps.loop
        self.loader = tree.loader(steps.loop)
        self.fetches = tree.below(tree.select(lambda node: node.action.is_fetch, steps.loop))
        self.starts = tree.below(tree.select(lambda node: node.action.role is Role.LOADER_START, steps.loop))
        self.is_first = steps.rows["flags"] & FIRST_OF_PASS > 0
        self.passes = round(float(steps.weights[self.is_first].sum()))
        self.waits_s = steps.time_in(self.fetches)

    @functools.cached_property
    def parts(self) -> dict[ItemPart, list[Stack]]:
        """On the training thread and in workers together, the heaviest first."""
        here = [stack for stack in self.job.stacks_in(self.fetches + self.starts) if stack.phase != "setup"]
        in_workers = [stack for stack in self.job.worker_stacks if stack.loop == self.loop]
        return item_parts.split(here + in_workers, self.loader)

    def stacks(self, *kinds: Kind) -> list[Stack]:
        return [stack for part, its in self.parts.items() if part.kind in kinds for stack in its]

    @property
    def item_stacks(self) -> list[Stack]:
        """All that workers do, or could do."""
        return self.stacks("read", "decode", "transform", "collate", "dataset")

    @property
    def usual_wait_s(self) -> float:
        later = ~self.is_first
        return float(self.waits_s[later].mean()) if later.any() else 0.0

    @property
    def mean_wait_s(self) -> float:
        return self.steps.mean(self.waits_s)

    @functools.cached_property
    def waited_s(self) -> float:
        """All the time that fetches held the job up, without the starts of passes."""
        return max(0.0, self.job.cost_s(self.fetches) - self.start_wait_s)

    @functools.cached_property
    def needs_a_core(self) -> bool:
        return cores.loading_needs_a_core(self.job, self.loop, self.loader.num_workers or 0, self.waited_s)

    @property
    def rest_s(self) -> float:
        """A step without its wait."""
        return max(self.steps.mean(self.steps.wall_s - self.waits_s), 1e-9)

    @property
    def batch_s(self) -> float:
        """What one process needs to make a batch."""
        workers = self.loader.num_workers
        if not workers:
            return self.mean_wait_s
        if in_workers := [stack for stack in self.item_stacks if stack.where == "workers"]:
            return sampled.total_s(in_workers) / self.steps.count
        keeps_up = self.usual_wait_s < 0.1 * self.rest_s
        return 0.0 if keeps_up else (self.usual_wait_s + self.rest_s) * workers

    @functools.cached_property
    def start_waits_s(self) -> Array:
        """For each pass's first batch, the wait that making it does not explain: workers start, or a stream opens."""
        usual_s = self.usual_wait_s
        if self.loader.num_workers:  # nothing is prefetched yet, so the whole making of the batch shows
            usual_s = max(usual_s, _UNEVEN * self.batch_s)
        if self.loader.persistent_workers:  # they have started, and while they keep up a batch can take this long
            usual_s = max(usual_s, (self.loader.num_workers or 0) * self.rest_s)
        beyond_s: Array = (self.waits_s - usual_s).clip(0) * self.is_first
        if self.is_first.all() and not self.loader.num_workers:
            beyond_s[:] = 0
        return beyond_s

    @property
    def start_wait_s(self) -> float:
        return float(self.start_waits_s @ self.steps.weights)

    def rows(self) -> list[LoadingRow]:
        return [
            LoadingRow(self.loop, part.kind, part.name, where, sampled.total_s(there))
            for part, its in self.parts.items()
            for where, there in sampled.grouped(its, lambda stack: stack.where).items()
        ]


def of_each_loop(job: Job) -> list[BatchMaking]:
    return [BatchMaking(job, steps) for steps in job.loops.values()]
