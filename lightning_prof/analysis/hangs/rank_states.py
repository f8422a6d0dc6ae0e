"""What each rank was doing when a job stopped moving, and how ranks that were doing the same are described."""

from __future__ import annotations

import collections
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lightning_prof.analysis.hangs import location
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.units import listed, plural
from lightning_prof.store.state import Collective, StackSnapshot, State

_MOST_GROUPS = 4


class Activity(enum.Enum):
    WAITS = enum.auto()  # in a collective
    STUCK = enum.auto()  # in work of its own
    FAILED = enum.auto()  # with an error of its own
    GONE = enum.auto()  # killed or interrupted while it was moving
    FINISHED = enum.auto()
    MOVES = enum.auto()  # as far as its last save tells


@dataclass(frozen=True)
class RankState:
    job: Job
    doing: Activity
    seen: StackSnapshot | None = None

    @property
    def rank(self) -> int:
        return self.job.rank_data.rank

    @property
    def state(self) -> State:
        return self.job.state

    @property
    def quiet_s(self) -> float:
        return 0.0 if self.seen is None else self.seen.duration_ns / 1e9

    def batches_begun(self, loop: str) -> int:
        """A step that waits counts, and an error that ends it has counted it."""
        if self.seen is not None and self.seen.in_step and self.seen.loop == loop:
            return self.seen.step + 1
        return self.job.rank_data.count(loop)


def of_rank(job: Job) -> RankState:
    state = job.state
    seen = state.hang or state.ongoing_stall
    if location.failed_in_a_collective(state):
        return RankState(job, Activity.WAITS, seen if seen and _is_waiting(seen) else state.failure)
    if state.status == "failed" and state.hang is None and not (seen and location.timed_out(state)):
        return RankState(job, Activity.FAILED, state.failure)
    if seen is not None:
        return RankState(job, Activity.WAITS if _is_waiting(seen) else Activity.STUCK, seen)
    return RankState(job, {"finished": Activity.FINISHED, "running": Activity.MOVES}.get(state.status, Activity.GONE))


def _is_waiting(seen: StackSnapshot) -> bool:
    """On a GPU the host waits wherever it next needs a result, and only the flight recorder tells what for."""
    phase = location.innermost_phase(seen)
    is_pending = seen.collective is not None and seen.collective.is_pending
    return seen.in_collective or phase == "communication" or (is_pending and phase != "data")


def ranks_named(ranks: Sequence[RankState]) -> str:
    return f"rank {listed([each.rank for each in ranks])}"


def groups(ranks: Sequence[RankState]) -> Iterator[str]:
    """A sentence for each group of ranks that are at one place. The smallest comes first, as the likely cause."""
    together = collections.defaultdict(list)
    for each in ranks:
        together[_place(each)].append(each)
    ordered = sorted(together.items(), key=lambda item: len(item[1]))
    shown = ordered if len(ordered) <= _MOST_GROUPS else [*ordered[: _MOST_GROUPS - 1], ordered[-1]]
    for place, group in shown:
        yield f"{ranks_named(group).capitalize()} {place}."
    if others := len(ranks) - sum(len(group) for _, group in shown):
        yield f"Elsewhere: {plural(others, 'rank')}."


def _place(at: RankState) -> str:
    seen = at.seen
    loop = at.job.run.main_loop
    if seen is None:
        ending = {Activity.FINISHED: "has finished", Activity.MOVES: "was last seen moving"}.get(
            at.doing, at.state.status
        )
        when = " at its last save" if at.state.status == "died" else ""
        return f"{ending}, with {plural(at.job.rank_data.count(loop), f'{loop} batch')} seen{when}"
    verb = {Activity.WAITS: "waits", Activity.STUCK: "stands"}.get(at.doing, "failed")
    facts = [f"{plural(at.batches_begun(loop), f'{loop} batch')} seen"]
    if seen.epoch is not None:
        facts.insert(0, f"epoch {seen.epoch}")
    text = f"{verb} {location.position(seen)} ({', '.join(facts)})"
    if hook := location.hook_of(at.job, seen, otherwise=""):
        text += f", in {hook}"
    text += location.at_line(seen)
    if at.doing is Activity.WAITS:
        return f"{text}, for {_waited_for(seen)}"
    return text if seen.collective is None else f"{text}, after {_numbered(seen.collective)}"


def _waited_for(seen: StackSnapshot) -> str:
    purpose = ""
    if seen.metric:
        purpose = f" of the metric {seen.metric!r}"
    elif seen.actions and seen.actions[-1].endswith("gradient_sync"):
        purpose = " of the gradients"
    elif seen.actions and seen.actions[-1].endswith("batch_broadcast"):
        purpose = ", which Lightning makes before each batch"
    return ("a collective" if seen.collective is None else _numbered(seen.collective)) + purpose


def _numbered(collective: Collective) -> str:
    group = f" in group {collective.group}" if collective.group else ""
    return f"{collective.name or 'collective'} #{collective.number}{group}"
