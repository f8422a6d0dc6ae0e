"""Finds why a job hangs, or why it ended while one rank waited for another."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from lightning_prof.action_names import parse
from lightning_prof.analysis.finding import Explained, Finding, Specificity
from lightning_prof.analysis.hangs import location, rank_states
from lightning_prof.analysis.hangs.rank_states import Activity, RankState, format_ranks
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.lines import sampled
from lightning_prof.analysis.ranks import collectives
from lightning_prof.analysis.units import duration, listed
from lightning_prof.remedies.records import Edit, Inspect, Remedy, Setting, Term, Text
from lightning_prof.store.pace import SAVE_EVERY_S
from lightning_prof.store.state import BusyWorker, Call, StackSnapshot

_SILENT_WORKER_NS = 3_000_000_000  # a worker sends a message each second


class _Cause(NamedTuple):
    rank: int | None
    culprit: str
    evidence: str
    remedies: list[Remedy]
    stack: tuple[Call, ...] = ()


class _Ranks:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.all = [rank_states.rank_state(Job(job.run, rank_data, job.thresholds)) for rank_data in job.run.ranks]
        self.waiting = self.with_activity(Activity.WAITING)

    def with_activity(self, *activities: Activity) -> list[RankState]:
        return [each for each in self.all if each.activity in activities]

    def exited_first(self) -> list[RankState]:
        """The ranks that exited while others kept running, the likeliest cause first.

        A kill of the whole job ends all ranks together, and so gives none.
        """
        if not self.waiting:
            return []
        last_update_ns = max(each.state.updated_unix_ns for each in self.waiting)
        others_noticed = any(location.failed_in_a_collective(each.state) or each.state.hang for each in self.waiting)
        gone = [
            each
            for each in self.with_activity(Activity.KILLED)
            if others_noticed
            or last_update_ns - each.state.updated_unix_ns > 1.5e9 * (each.state.save_every_s or SAVE_EVERY_S)
        ]
        return self.with_activity(Activity.FAILED) or sorted(gone, key=lambda each: each.state.updated_unix_ns)


def hang(job: Job) -> Iterator[Finding]:
    if job.run.complete and all(rank_data.state.hang is None for rank_data in job.run.ranks):
        return
    ranks = _Ranks(job)
    if not _is_a_hang(ranks):
        return
    # Ranks can differ without harm, so causes that match what they wait in are tried before mere differences.
    causes = (
        _exited_first,
        _stuck,
        _uneven_in_current_loop,
        _metric_waited_for,
        _checkpoint_on_some_ranks,
        _uneven_in_any_loop,
        _metric_on_some_ranks,
        _missing_rank,
        _mismatched_collectives,
    )
    cause = next(filter(None, (find(ranks) for find in causes)))
    evidence = cause.evidence
    if not ranks.with_activity(Activity.STUCK) and (stalled_s := max(each.stalled_s for each in ranks.all)):
        evidence += f" Nothing has moved for {duration(stalled_s)}."
    remedies = cause.remedies
    with_file = [each for each in ranks.all if each.snapshot and each.snapshot.file]
    if (shown := min(with_file, key=lambda each: each.rank != cause.rank, default=None)) and shown.snapshot:
        remedies = [*remedies, Inspect(f"All threads' stacks are in {shown.snapshot.file}.")]
    groups = tuple(rank_states.groups(ranks.all)) if job.run.world_size > 1 else ()
    # Claim the waiting time, or other rules would report it as a cost of every step.
    waiting_in = {
        name for each in ranks.all if each.snapshot for name in each.snapshot.actions[-1:]
    } | collectives.actions(job)
    explains = Explained(job.wall_s, Specificity.HANG).within(waiting_in)
    yield Finding("hang", cause.culprit, evidence, remedies, explains, cause.rank, cause.stack, evidence_points=groups)


def _is_a_hang(ranks: _Ranks) -> bool:
    blocked = ranks.with_activity(Activity.WAITING, Activity.STUCK)
    if any(each.state.hang or location.timed_out(each.state) for each in blocked):
        return True
    if ranks.job.run.world_size == 1:
        return False
    if ranks.exited_first() or any(location.failed_in_a_collective(each.state) for each in blocked):
        return True
    # NCCL kills the process when its timeout expires, and so does a user who has waited long enough.
    return any(each.state.status != "running" and each.stalled_s >= _hang_threshold_s(each) for each in ranks.waiting)


def _hang_threshold_s(rank: RankState) -> float:
    """How long a killed rank must have waited for that to count as a hang.

    It is at most half the collective's timeout, since the last saved state may be some seconds older than the kill.
    """
    timeout_s = rank.snapshot.collective.timeout_s if rank.snapshot and rank.snapshot.collective else None
    return min(rank.job.thresholds.last_wait_s, (timeout_s or float("inf")) / 2)


def _stack(rank_state: RankState) -> tuple[Call, ...]:
    return () if rank_state.snapshot is None else location.own_stack(rank_state.job, rank_state.snapshot)


def _exited_first(ranks: _Ranks) -> _Cause | None:
    exited = ranks.exited_first()
    if not exited:
        return None
    first = exited[0]
    who = f"Rank {first.rank} on {first.state.host}"
    if first.activity is Activity.FAILED:
        evidence = f"{who} failed first, with {first.state.error.rstrip('.')}."
        advice = f"Mend the error of rank {first.rank}. Those of the other ranks only follow from it."
    else:
        evidence = f"{who} died, and left the others waiting."
        advice = (
            f"Read the log of rank {first.rank}, and its machine's (dmesg). It left no error, so it crashed or was "
            "killed: for memory, by the scheduler, or with its machine."
        )
    return _Cause(first.rank, f"rank {first.rank}", evidence, [Inspect(advice)], _stack(first))


def _stuck(ranks: _Ranks) -> _Cause | None:
    stuck = [
        (each.snapshot.step, each.rank, each, each.snapshot)
        for each in ranks.with_activity(Activity.STUCK)
        if each.snapshot
    ]
    if not stuck:
        return None
    *_, first, snapshot = min(stuck)
    culprit = location.innermost_hook(first.job, snapshot)
    place = location.at_line(snapshot)
    evidence = f"Nothing has moved for {duration(first.stalled_s)} {location.position(snapshot)}: {culprit}{place}."
    rank = first.job.rank
    if rank is not None:
        evidence = f"Rank {rank} on {first.state.host} never arrived. {evidence}"
        if ranks.waiting:
            evidence += f" Waiting for it: {format_ranks(ranks.waiting)}."
    if snapshot.busy_workers:
        return _stuck_worker(_Cause(rank, culprit, evidence, []), snapshot.busy_workers)
    advice = f"Look at what {snapshot.where if place else culprit} waits for."
    loader = first.job.tree.loader(snapshot.loop)
    if location.innermost_phase(snapshot) == "data" and loader.num_workers and not snapshot.own_frames:
        advice = (
            f"The loop waits for a worker of {loader.dataset}, which has not told where it is: it may be stuck in C "
            "code, or lines=False is set. Without workers the line shows."
        )
    return _Cause(rank, culprit, evidence, [Inspect(advice)], _stack(first))


def _stuck_worker(cause: _Cause, workers: list[BusyWorker]) -> _Cause:
    worker = workers[0]
    stack = tuple(call for call in reversed(worker.calls) if call.is_own)
    is_silent = worker.silent_ns > _SILENT_WORKER_NS
    evidence = f"{cause.evidence} DataLoader worker {worker.index} (process {worker.pid}) is stuck"
    if is_silent:
        evidence += " in code that holds the GIL, and was last seen"
    if stack:
        evidence += f" at {sampled.short_place(stack[0].file, stack[0].line)}"
    if worker.calls and not worker.calls[-1].is_own:
        evidence += f" in {sampled.callee_name(worker.calls[-1])}"
    evidence += "."
    if len(workers) > 1:
        evidence += f" Also busy: worker {listed([each.index for each in workers[1:]])}."
    advice = (
        "Look at what the worker waits for there, and give it a time limit. If it is a lock, a connection or a pool "
        'of threads from before the fork, open it in the worker, or use multiprocessing_context="spawn".'
    )
    return cause._replace(evidence=evidence, remedies=[Edit(advice, stack)], stack=stack)


def _uneven_in_current_loop(ranks: _Ranks) -> _Cause | None:
    """Looks for uneven batch counts in training, and in any loop in which a rank waits inside a step.

    Every training step has a collective, but the steps of other loops need not.
    """
    inside = [each.snapshot.loop for each in ranks.waiting if each.snapshot and each.snapshot.in_step]
    return _uneven_batches(ranks, ["train", *inside])


def _uneven_in_any_loop(ranks: _Ranks) -> _Cause | None:
    return _uneven_batches(ranks, [loop for each in ranks.all for loop in each.state.pass_edges])


def _uneven_batches(ranks: _Ranks, loops: list[str]) -> _Cause | None:
    """Looks for ranks with different numbers of batches.

    Ranks step together, so their passes should end at the same batch counts.
    """
    for loop in dict.fromkeys(loops):
        distinct = {
            (tuple(each.state.pass_edges.get(loop, ())), each.batches_started(loop)): each for each in ranks.all
        }
        pairs = [pair for pair in itertools.permutations(distinct.values(), 2) if _ended_sooner(*pair, loop)]
        if not pairs:
            continue
        fewer, more = min(pairs, key=lambda pair: _shortest_pass(pair[0], loop))
        dataset = fewer.job.tree.loader(loop).dataset
        evidence = (
            f"The ranks have uneven numbers of batches: a {loop} pass of rank {fewer.rank} had "
            f"{_shortest_pass(fewer, loop):,}, and rank {more.rank} has more batches "
            f"({_longer_pass_text(more, fewer, loop)})."
        )
        text = f"Give every rank the same number of batches: even out the shards of {dataset}."
        limit = Setting(
            {"limit_batches": _shortest_pass(fewer, loop)},
            targets=(loop,),
            effect="numerics",
            caveat="That drops the rest.",
        )
        return _Cause(fewer.rank, dataset, evidence, [Edit(text, effect="numerics"), limit])
    return None


def _ended_sooner(one: RankState, other: RankState, loop: str) -> bool:
    """Whether `one` ended a pass at a batch count that `other` went past without ending its pass."""
    edges = one.state.pass_edges.get(loop, [])
    other_edges = other.state.pass_edges.get(loop, [])
    return bool(other_edges) and any(
        other_edges[0] < end < other.batches_started(loop) and end not in other_edges for end in edges[1:]
    )


def _pass_lengths(rank_state: RankState, loop: str) -> list[int]:
    return [end - start for start, end in itertools.pairwise(rank_state.state.pass_edges[loop])]


def _shortest_pass(rank_state: RankState, loop: str) -> int:
    return min(_pass_lengths(rank_state, loop))


def _longer_pass_text(more: RankState, fewer: RankState, loop: str) -> str:
    longest = max(_pass_lengths(more, loop), default=0)
    if longest > _shortest_pass(fewer, loop):
        return f"{longest:,}"
    return f"at least {max(more.batches_started(loop) - more.state.pass_edges[loop][-1], longest):,}"


def _metric_waited_for(ranks: _Ranks) -> _Cause | None:
    return (
        _metric_on_some_ranks(ranks) if any(each.snapshot and each.snapshot.metric for each in ranks.waiting) else None
    )


def _metric_on_some_ranks(ranks: _Ranks) -> _Cause | None:
    known = [
        (each, each.snapshot) for each in ranks.waiting if each.snapshot and each.snapshot.synced_metrics is not None
    ]
    names = [set(snapshot.synced_metrics or ()) for _, snapshot in known]
    # A metric that one rank has and another lacks takes the place of another's collective, so it may wait elsewhere.
    mismatched = sorted(set().union(*names) - set.intersection(*names)) if names else []
    reducing = [(each, snapshot) for each, snapshot in known if snapshot.metric]
    if (
        not mismatched
        and len({snapshot.metric for _, snapshot in known}) < 2
        and not (reducing and ranks.with_activity(Activity.FINISHED))
    ):
        return None
    waited_for = [snapshot.metric for _, snapshot in reducing]
    name = next((each for each in waited_for if each in mismatched), None) or (mismatched or waited_for)[0]
    logging = [
        each
        for each, snapshot in known
        if (name in (snapshot.synced_metrics or ()) if mismatched else snapshot.metric == name)
    ]
    evidence = f"The metric {name!r} is logged with sync_dist=True on {format_ranks(logging)}, and not on all ranks."
    advice = (
        f"Call self.log({name!r}, ..., sync_dist=True) on every rank, in the same steps. For a value of one rank "
        "alone, use rank_zero_only=True without sync_dist."
    )
    stack = next((_stack(each) for each, snapshot in reducing if snapshot.metric == name), ())
    return _Cause(logging[0].rank, name, evidence, [Edit(advice, stack)], stack)


def _checkpoint_on_some_ranks(ranks: _Ranks) -> _Cause | None:
    saving = [each for each in ranks.waiting if each.snapshot and _is_saving(each.snapshot)]
    if not saving or len(saving) == len(ranks.all) or (snapshot := saving[0].snapshot) is None:
        return None
    first = saving[0]
    evidence = f"Only {format_ranks(saving)} saves a checkpoint, and saving waits for all ranks."
    advice: Text = ("Call ", Term.SAVE_CHECKPOINT, "() on every rank, without a check of the rank: only rank 0 writes.")
    if not snapshot.own_frames:
        advice = "Give every rank the same checkpoint callbacks, and log the metric that they monitor on every rank."
    return _Cause(
        first.rank, location.innermost_hook(first.job, snapshot), evidence, [Edit(advice, _stack(first))], _stack(first)
    )


def _is_saving(snapshot: StackSnapshot) -> bool:
    is_in_action = any(parse(name).phase == "checkpoint" for name in snapshot.actions)
    return is_in_action or any(frame.endswith("(save_checkpoint)") for frame in snapshot.stack)


def _missing_rank(ranks: _Ranks) -> _Cause | None:
    missing = ranks.job.run.missing_ranks or [
        each.rank for each in ranks.with_activity(Activity.KILLED, Activity.RUNNING)
    ]
    if not missing:
        return None
    evidence = f"Rank {listed(missing)} never arrived, and {format_ranks(ranks.waiting)} waits."
    advice = (
        f"Read the log of rank {missing[0]}: it died, or is busy with work that the others do not have. If that work "
        "is meant to take so long, give the process group a longer timeout."
    )
    return _Cause(missing[0], f"rank {missing[0]}", evidence, [Inspect(advice)])


def _mismatched_collectives(ranks: _Ranks) -> _Cause:
    """The fallback cause, for when every rank is waiting or has finished.

    A rank that waits in the user's code is the likeliest to have diverged from the others.
    """
    first = min(ranks.waiting, key=lambda each: (not _stack(each), each.rank))
    culprit = first.job.model if first.snapshot is None else location.innermost_hook(first.job, first.snapshot)
    pending = {each.snapshot.collective if each.snapshot else None for each in ranks.waiting}
    if finished := ranks.with_activity(Activity.FINISHED):
        evidence = (
            f"{format_ranks(ranks.waiting).capitalize()} waits for a rank that has finished ({finished[0].rank})."
        )
    elif len(pending) == 1 and len({_stack(each) for each in ranks.waiting}) == 1 and _has_named_collective(first):
        evidence = "All ranks are in the same collective, and it does not complete."
        advice = "The code agrees, so look at the network and the devices. NCCL_DEBUG=INFO shows what NCCL sees."
        return _Cause(None, culprit, evidence, [Inspect(advice)], _stack(first))
    else:
        evidence = "The ranks wait in different collectives, so none can complete."
    advice = (
        "Every rank must make the same collectives in the same order. Look for one under a condition on the rank or "
        "on the data, and for a batch or a backward pass that some ranks skip."
    )
    return _Cause(first.rank, culprit, evidence, [Inspect(advice)], _stack(first))


def _has_named_collective(rank_state: RankState) -> bool:
    return bool(rank_state.snapshot and rank_state.snapshot.collective and rank_state.snapshot.collective.name)
