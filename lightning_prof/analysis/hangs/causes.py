"""A job that does not move, or that ended while some rank waited for another."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from lightning_prof.action_names import parse
from lightning_prof.analysis.finding import Explained, Finding, Specificity
from lightning_prof.analysis.hangs import location, rank_states
from lightning_prof.analysis.hangs.rank_states import Activity, RankState, ranks_named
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
        self.all = [rank_states.of_rank(Job(job.run, part, job.limits)) for part in job.run.ranks]
        self.waiting = self.doing(Activity.WAITS)

    def doing(self, *doings: Activity) -> list[RankState]:
        return [each for each in self.all if each.doing in doings]

    def left_first(self) -> list[RankState]:
        """Those that ended while others went on, which a kill of the whole job does not do. The likeliest is first."""
        if not self.waiting:
            return []
        heard_ns = max(each.state.updated_unix_ns for each in self.waiting)
        was_missed = any(location.failed_in_a_collective(each.state) or each.state.hang for each in self.waiting)
        gone = [
            each
            for each in self.doing(Activity.GONE)
            if was_missed or heard_ns - each.state.updated_unix_ns > 1.5e9 * (each.state.save_every_s or SAVE_EVERY_S)
        ]
        return self.doing(Activity.FAILED) or sorted(gone, key=lambda each: each.state.updated_unix_ns)


def hang(job: Job) -> Iterator[Finding]:
    if job.run.complete and all(part.state.hang is None for part in job.run.ranks):
        return
    ranks = _Ranks(job)
    if not _is_a_hang(ranks):
        return
    # Ranks can differ without harm. So what they are waiting in comes before what merely differs.
    causes = (
        _left_first,
        _stuck,
        _uneven_now,
        _metric_waited_for,
        _checkpoint_on_some,
        _uneven_earlier,
        _metric_on_some,
        _absent,
        _disagreement,
    )
    cause = next(filter(None, (find(ranks) for find in causes)))
    evidence = cause.evidence
    if not ranks.doing(Activity.STUCK) and (quiet_s := max(each.quiet_s for each in ranks.all)):
        evidence += f" Nothing has moved for {duration(quiet_s)}."
    remedies = cause.remedies
    with_file = [each for each in ranks.all if each.seen and each.seen.file]
    if (shown := min(with_file, key=lambda each: each.rank != cause.rank, default=None)) and shown.seen:
        remedies = [*remedies, Inspect(f"All threads' stacks are in {shown.seen.file}.")]
    groups = tuple(rank_states.groups(ranks.all)) if job.run.world_size > 1 else ()
    # The wait would otherwise pass for a cost of every step.
    waiting_in = {name for each in ranks.all if each.seen for name in each.seen.actions[-1:]} | collectives.actions(job)
    explains = Explained(job.wall_s, Specificity.HANG).within(waiting_in)
    yield Finding("hang", cause.culprit, evidence, remedies, explains, cause.rank, cause.stack, evidence_points=groups)


def _is_a_hang(ranks: _Ranks) -> bool:
    standing = ranks.doing(Activity.WAITS, Activity.STUCK)
    if any(each.state.hang or location.timed_out(each.state) for each in standing):
        return True
    if ranks.job.run.world_size == 1:
        return False
    if ranks.left_first() or any(location.failed_in_a_collective(each.state) for each in standing):
        return True
    # NCCL ends the process when its time is up, and so does a person who has waited long enough.
    return any(each.state.status != "running" and each.quiet_s >= _patience_s(each) for each in ranks.waiting)


def _patience_s(at: RankState) -> float:
    """The last save may be some seconds older than the end."""
    timeout_s = at.seen.collective.timeout_s if at.seen and at.seen.collective else None
    return min(at.job.limits.last_wait_s, (timeout_s or float("inf")) / 2)


def _stack(at: RankState) -> tuple[Call, ...]:
    return () if at.seen is None else location.own_stack(at.job, at.seen)


def _left_first(ranks: _Ranks) -> _Cause | None:
    left = ranks.left_first()
    if not left:
        return None
    first = left[0]
    who = f"Rank {first.rank} on {first.state.host}"
    if first.doing is Activity.FAILED:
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
    stuck = [(each.seen.step, each.rank, each, each.seen) for each in ranks.doing(Activity.STUCK) if each.seen]
    if not stuck:
        return None
    *_, first, seen = min(stuck)
    culprit = location.hook_of(first.job, seen)
    place = location.at_line(seen)
    evidence = f"Nothing has moved for {duration(first.quiet_s)} {location.position(seen)}: {culprit}{place}."
    rank = first.job.rank
    if rank is not None:
        evidence = f"Rank {rank} on {first.state.host} never arrived. {evidence}"
        if ranks.waiting:
            evidence += f" Waiting for it: {ranks_named(ranks.waiting)}."
    if seen.busy_workers:
        return _stuck_worker(_Cause(rank, culprit, evidence, []), seen.busy_workers)
    advice = f"Look at what {seen.where if place else culprit} waits for."
    loader = first.job.tree.loader(seen.loop)
    if location.innermost_phase(seen) == "data" and loader.num_workers and not seen.own_frames:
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
        evidence += " in code that holds Python's interpreter lock, and was last seen"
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


def _uneven_now(ranks: _Ranks) -> _Cause | None:
    """Each step of training has a collective. Those of other loops need not."""
    inside = [each.seen.loop for each in ranks.waiting if each.seen and each.seen.in_step]
    return _uneven_batches(ranks, ["train", *inside])


def _uneven_earlier(ranks: _Ranks) -> _Cause | None:
    return _uneven_batches(ranks, [loop for each in ranks.all for loop in each.state.pass_edges])


def _uneven_batches(ranks: _Ranks, loops: list[str]) -> _Cause | None:
    """Ranks take their steps together, so their passes should end at the same counts."""
    for loop in dict.fromkeys(loops):
        alike = {(tuple(each.state.pass_edges.get(loop, ())), each.batches_begun(loop)): each for each in ranks.all}
        pairs = [pair for pair in itertools.permutations(alike.values(), 2) if _ended_sooner(*pair, loop)]
        if not pairs:
            continue
        fewer, more = min(pairs, key=lambda pair: _pass_length(pair[0], loop))
        dataset = fewer.job.tree.loader(loop).dataset
        evidence = (
            f"The ranks have uneven numbers of batches: a {loop} pass of rank {fewer.rank} had "
            f"{_pass_length(fewer, loop):,}, and rank {more.rank} has more batches ({_more_text(more, fewer, loop)})."
        )
        text = f"Give every rank the same number of batches: even out the shards of {dataset}."
        limit = Setting(
            {"limit_batches": _pass_length(fewer, loop)},
            targets=(loop,),
            effect="numerics",
            caveat="That drops the rest.",
        )
        return _Cause(fewer.rank, dataset, evidence, [Edit(text, effect="numerics"), limit])
    return None


def _ended_sooner(one: RankState, other: RankState, loop: str) -> bool:
    """Whether a pass of one rank ended at a count that the other has gone past within a pass."""
    edges = one.state.pass_edges.get(loop, [])
    its = other.state.pass_edges.get(loop, [])
    return bool(its) and any(its[0] < end < other.batches_begun(loop) and end not in its for end in edges[1:])


def _passes(at: RankState, loop: str) -> list[int]:
    return [end - start for start, end in itertools.pairwise(at.state.pass_edges[loop])]


def _pass_length(at: RankState, loop: str) -> int:
    return min(_passes(at, loop))


def _more_text(more: RankState, fewer: RankState, loop: str) -> str:
    longest = max(_passes(more, loop), default=0)
    if longest > _pass_length(fewer, loop):
        return f"{longest:,}"
    return f"at least {max(more.batches_begun(loop) - more.state.pass_edges[loop][-1], longest):,}"


def _metric_waited_for(ranks: _Ranks) -> _Cause | None:
    return _metric_on_some(ranks) if any(each.seen and each.seen.metric for each in ranks.waiting) else None


def _metric_on_some(ranks: _Ranks) -> _Cause | None:
    known = [(each, each.seen) for each in ranks.waiting if each.seen and each.seen.synced_metrics is not None]
    names = [set(seen.synced_metrics or ()) for _, seen in known]
    # A metric that one rank has and another lacks takes the place of another's collective, so it may wait elsewhere.
    odd = sorted(set().union(*names) - set.intersection(*names)) if names else []
    reducing = [(each, seen) for each, seen in known if seen.metric]
    if not odd and len({seen.metric for _, seen in known}) < 2 and not (reducing and ranks.doing(Activity.FINISHED)):
        return None
    waited_for = [seen.metric for _, seen in reducing]
    name = next((each for each in waited_for if each in odd), None) or (odd or waited_for)[0]
    logging = [each for each, seen in known if (name in (seen.synced_metrics or ()) if odd else seen.metric == name)]
    evidence = f"The metric {name!r} is logged with sync_dist=True on {ranks_named(logging)}, and not on all ranks."
    advice = (
        f"Call self.log({name!r}, ..., sync_dist=True) on every rank, in the same steps. For a value of one rank "
        "alone, use rank_zero_only=True without sync_dist."
    )
    stack = next((_stack(each) for each, seen in reducing if seen.metric == name), ())
    return _Cause(logging[0].rank, name, evidence, [Edit(advice, stack)], stack)


def _checkpoint_on_some(ranks: _Ranks) -> _Cause | None:
    saving = [each for each in ranks.waiting if each.seen and _is_saving(each.seen)]
    if not saving or len(saving) == len(ranks.all) or (seen := saving[0].seen) is None:
        return None
    first = saving[0]
    evidence = f"Only {ranks_named(saving)} saves a checkpoint, and saving waits for all ranks."
    advice: Text = ("Call ", Term.SAVE_CHECKPOINT, "() on every rank, without a check of the rank: only rank 0 writes.")
    if not seen.own_frames:
        advice = "Give every rank the same checkpoint callbacks, and log the metric that they monitor on every rank."
    return _Cause(first.rank, location.hook_of(first.job, seen), evidence, [Edit(advice, _stack(first))], _stack(first))


def _is_saving(seen: StackSnapshot) -> bool:
    is_in_action = any(parse(name).phase == "checkpoint" for name in seen.actions)
    return is_in_action or any(frame.endswith("(save_checkpoint)") for frame in seen.stack)


def _absent(ranks: _Ranks) -> _Cause | None:
    absent = ranks.job.run.missing_ranks or [each.rank for each in ranks.doing(Activity.GONE, Activity.MOVES)]
    if not absent:
        return None
    evidence = f"Rank {listed(absent)} never arrived, and {ranks_named(ranks.waiting)} waits."
    advice = (
        f"Read the log of rank {absent[0]}: it died, or is busy with work that the others do not have. If that work "
        "is meant to take so long, give the process group a longer timeout."
    )
    return _Cause(absent[0], f"rank {absent[0]}", evidence, [Inspect(advice)])


def _disagreement(ranks: _Ranks) -> _Cause:
    """Each rank waits or has finished. One that waits in a line of the user's is the likeliest to have strayed."""
    first = min(ranks.waiting, key=lambda each: (not _stack(each), each.rank))
    culprit = first.job.model if first.seen is None else location.hook_of(first.job, first.seen)
    pending = {each.seen.collective if each.seen else None for each in ranks.waiting}
    if finished := ranks.doing(Activity.FINISHED):
        evidence = f"{ranks_named(ranks.waiting).capitalize()} waits for a rank that has finished ({finished[0].rank})."
    elif len(pending) == 1 and len({_stack(each) for each in ranks.waiting}) == 1 and _is_named(first):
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


def _is_named(at: RankState) -> bool:
    return bool(at.seen and at.seen.collective and at.seen.collective.name)
