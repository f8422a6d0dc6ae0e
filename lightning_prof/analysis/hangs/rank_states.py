"""What each rank was doing when a job hung, and the text that describes groups of ranks in the same state."""

from __future__ import annotations

import collections
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lightning_prof.analysis.hangs import location
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.units import listed, plural
from lightning_prof.store.state import Collective, StackSnapshot, State

_MAX_GROUPS = 4


class Activity(enum.Enum):
    WAITING = enum.auto()  # in a collective
    STUCK = enum.auto()  # outside any collective
    FAILED = enum.auto()  # with an error of its own
    KILLED = enum.auto()  # or interrupted, while it was making progress
    FINISHED = enum.auto()
    RUNNING = enum.auto()  # according to its last saved state


@dataclass(frozen=True)
class RankState:
    job: Job
    activity: Activity
    snapshot: StackSnapshot | None = None

    @property
    def rank(self) -> int:
        return self.job.rank_data.rank

    @property
    def state(self) -> State:
        return self.job.state

    @property
    def stalled_s(self) -> float:
        return 0.0 if self.snapshot is None else self.snapshot.duration_ns / 1e9

    def batches_started(self, loop: str) -> int:
        """The number of batches started, including the step that is blocked.

        A step that ended with an error is already in the loop's count.
        """
        if self.snapshot is not None and self.snapshot.in_step and self.snapshot.loop == loop:
            return self.snapshot.step + 1
        return self.job.rank_data.count(loop)


def rank_state(job: Job) -> RankState:
    state = job.state
    snapshot = state.hang or state.ongoing_stall
    if location.failed_in_a_collective(state):
        return RankState(job, Activity.WAITING, snapshot if snapshot and _is_waiting(snapshot) else state.failure)
    if state.status == "failed" and state.hang is None and not (snapshot and location.timed_out(state)):
        return RankState(job, Activity.FAILED, state.failure)
    if snapshot is not None:
        return RankState(job, Activity.WAITING if _is_waiting(snapshot) else Activity.STUCK, snapshot)
    return RankState(
        job, {"finished": Activity.FINISHED, "running": Activity.RUNNING}.get(state.status, Activity.KILLED)
    )


def _is_waiting(snapshot: StackSnapshot) -> bool:
    """Whether the rank waits for a collective.

    On a GPU the host blocks wherever it next needs a result, and only the flight recorder shows what it waits for.
    """
    phase = location.innermost_phase(snapshot)
    is_pending = snapshot.collective is not None and snapshot.collective.is_pending
    return snapshot.in_collective or phase == "communication" or (is_pending and phase != "data")


def format_ranks(ranks: Sequence[RankState]) -> str:
    return f"rank {listed([each.rank for each in ranks])}"


def groups(ranks: Sequence[RankState]) -> Iterator[str]:
    """A sentence for each group of ranks in the same state. The smallest group comes first, as the likely cause."""
    by_description = collections.defaultdict(list)
    for each in ranks:
        by_description[_describe(each)].append(each)
    ordered = sorted(by_description.items(), key=lambda item: len(item[1]))
    shown = ordered if len(ordered) <= _MAX_GROUPS else [*ordered[: _MAX_GROUPS - 1], ordered[-1]]
    for description, group in shown:
        yield f"{format_ranks(group).capitalize()} {description}."
    if others := len(ranks) - sum(len(group) for _, group in shown):
        yield f"Elsewhere: {plural(others, 'rank')}."


def _describe(rank: RankState) -> str:
    snapshot = rank.snapshot
    loop = rank.job.run.main_loop
    if snapshot is None:
        ending = {Activity.FINISHED: "has finished", Activity.RUNNING: "was last seen moving"}.get(
            rank.activity, rank.state.status
        )
        when = " at its last save" if rank.state.status == "died" else ""
        return f"{ending}, with {plural(rank.job.rank_data.count(loop), f'{loop} batch')} seen{when}"
    verb = {Activity.WAITING: "waits", Activity.STUCK: "stands"}.get(rank.activity, "failed")
    facts = [f"{plural(rank.batches_started(loop), f'{loop} batch')} seen"]
    if snapshot.epoch is not None:
        facts.insert(0, f"epoch {snapshot.epoch}")
    text = f"{verb} {location.position(snapshot)} ({', '.join(facts)})"
    if hook := location.innermost_hook(rank.job, snapshot, otherwise=""):
        text += f", in {hook}"
    text += location.at_line(snapshot)
    if rank.activity is Activity.WAITING:
        return f"{text}, for {_waited_for(snapshot)}"
    return text if snapshot.collective is None else f"{text}, after {_collective_text(snapshot.collective)}"


def _waited_for(snapshot: StackSnapshot) -> str:
    purpose = ""
    if snapshot.metric:
        purpose = f" of the metric {snapshot.metric!r}"
    elif snapshot.actions and snapshot.actions[-1].endswith("gradient_sync"):
        purpose = " of the gradients"
    elif snapshot.actions and snapshot.actions[-1].endswith("batch_broadcast"):
        purpose = ", which Lightning makes before each batch"
    return ("a collective" if snapshot.collective is None else _collective_text(snapshot.collective)) + purpose


def _collective_text(collective: Collective) -> str:
    group = f" in group {collective.group}" if collective.group else ""
    return f"{collective.name or 'collective'} #{collective.number}{group}"
