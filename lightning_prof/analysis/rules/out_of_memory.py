"""A job that ended for want of memory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from lightning_prof.analysis import holders, memory, shortages, whereabouts
from lightning_prof.analysis.job import Finding, Job
from lightning_prof.analysis.rules import leaks, memory_advice
from lightning_prof.analysis.rules.memory_advice import Change
from lightning_prof.analysis.shortages import Need
from lightning_prof.analysis.units import listed, size
from lightning_prof.store.state import Shortage

_NO_SHARED_MEMORY = re.compile(r"Bus error|insufficient shared memory|allocate shared memory|file </torch_")
_TOO_LARGE = "That one tensor is larger than the limit, so check its shape, and any broadcasting."
_LARGE_BATCH = 1.25  # times the usual one
_HOLDS_MUCH = 0.25  # of the process's memory
_NEGLIGIBLE = 0.02
_FRAGMENTED = 0.1  # of the device


def out_of_memory(job: Job) -> Iterator[Finding]:
    """A kill of one rank takes the others along, and those that share its limit were as near to it."""
    ranks = [Job(job.run, part, job.limits) for part in job.run.parts]
    if without := [each for each in ranks if _NO_SHARED_MEMORY.search(each.part.state.error)]:
        yield _shared_memory(without[0])
        return
    short = [(each, shortage) for each in ranks if (shortage := shortages.of_rank(each)) is not None]
    if short:
        yield _finding(*max(short, key=lambda pair: (pair[1].has_failed, pair[1].room.own_bytes)))


def _shared_memory(job: Job) -> Finding:
    loader = job.tree.loader(job.run.main_loop)
    failure = job.part.state.failure
    when = "" if failure is None else f" {whereabouts.position(failure)}"
    evidence = f"A DataLoader worker ran out of shared memory{when}. Workers hand their batches over in /dev/shm."
    advice = (
        "Make /dev/shm larger (docker run --shm-size=8g; in Kubernetes an emptyDir with the medium Memory), or lower "
        f"num_workers (it is {loader.num_workers}) or prefetch_factor."
    )
    return Finding("out_of_memory", loader.dataset, evidence, advice, None, job.rank)


def _finding(job: Job, shortage: Shortage) -> Finding:
    need = shortages.need_of(job, shortage)
    stack = whereabouts.own_stack(job, shortage.at)
    culprit = stack[0].function if stack else job.model
    facts = [*_breakdown(job, shortage, need), *_batch(job, shortage)]
    finding = Finding(
        "out_of_memory",
        culprit,
        _what_happened(job, shortage),
        "",
        None,
        job.rank,
        stack=stack,
        step=max(0, shortage.at.step),
    )
    leak = next(_leaks(job, shortage), None)
    much_bytes = _HOLDS_MUCH * (shortage.room.own_bytes or float("inf"))
    holder = holders.largest(job.part.state, much_bytes, on_device=shortage.room.limit == "device")
    if leak is not None:
        facts.append("Memory had been growing over the run, as the next finding shows.")
        finding = replace(finding, culprit=leak.culprit, advice=f"Mend the leak. {leak.advice}")
    elif holder is not None:
        facts.append(holder.evidence)
        finding = replace(finding, culprit=holder.culprit, advice=holder.advice, stack=holder.stack or stack)
    elif need is not None and _is_the_models(job, shortage, need):
        finding = _with_changes(finding, shortage, need, memory_advice.changes(job, shortage, need))
    else:
        finding = replace(finding, advice=_advice_beside_the_model(job, shortage))
    return replace(finding, evidence_points=tuple(facts))


def _leaks(job: Job, shortage: Shortage) -> Iterator[Finding]:
    if shortage.room.limit == "device":
        yield from leaks.device_memory_leak(job)
    else:
        yield from leaks.memory_leak(job)
        yield from leaks.copy_on_write(job)


def _what_happened(job: Job, shortage: Shortage) -> str:
    room = shortage.room
    phase = f", in {shortage.phase}" if shortage.phase else ""
    where = f"{whereabouts.position(shortage.at)}{phase}{whereabouts.at_line(shortage.at)}"
    if not shortage.has_failed:
        who = "The job" if job.part.status == "died" else "A DataLoader worker"
        # That limit kills nobody, but code in C often crashes when an allocation fails.
        why = "was killed or crashed, perhaps" if room.limit == "address space" else "was killed, most likely"
        return f"{who} {why} for want of memory: {memory.use_text(room)} were in use {where}."
    what = "An allocation" if shortage.requested_bytes is None else f"An allocation of {size(shortage.requested_bytes)}"
    if not room.limit_bytes:
        return f"{what} on the device failed {where}."
    return f"{what} failed {where}, with {memory.use_text(room)} in use."


def _is_on_this_side(job: Job, shortage: Shortage) -> bool:
    """Whether the memory that ran out is the one that holds the model."""
    return (shortage.room.limit == "device") == (job.settings.device not in ("cpu", None))


def _breakdown(job: Job, shortage: Shortage, need: Need | None) -> Iterator[str]:
    room = shortage.room
    if need is not None and _is_on_this_side(job, shortage):
        parts = [f"{name} {size(count)}" for name, count in need.held.items()]
        if room.limit_bytes:
            rest = "all else, used or only mapped," if room.limit == "address space" else "all else"
            parts.append(f"{rest} {size(max(0, room.used_bytes - sum(need.held.values())))}")
        yield f"In use: {', '.join(parts)}."
    workers = job.part.state.worker_memory
    if workers is not None and room.limit in ("cgroup", "machine"):
        yield f"This process had {size(room.own_bytes)}, and its workers up to {size(workers.private_bytes)} more."
    if room.limit == "device" and (others := room.used_bytes - room.own_bytes - shortage.unused_bytes) > 0:
        yield f"Outside this process's tensors: {size(others)}, for other processes and CUDA itself."
    if shortage.unused_bytes >= max(_FRAGMENTED * room.limit_bytes, shortage.requested_bytes or 1):
        yield (
            f"torch has reserved another {size(shortage.unused_bytes)} in pieces that are too small, which "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True avoids."
        )


def _batch(job: Job, shortage: Shortage) -> Iterator[str]:
    if not shortage.batch:
        return
    shapes = listed([f"{each.name} {each.shape}" for each in shortage.batch], 3)
    ratio = shortages.batch_ratio(job, shortage)
    if ratio is None:
        yield f"The batch was {shapes}."
    elif ratio >= _LARGE_BATCH:
        yield (
            f"This batch was unusually large, {ratio:.1f} times the usual one: {shapes}. A limit on the size of a "
            "sample, or on the total of a batch, may be all that is needed."
        )
    else:
        yield f"This batch was no larger than usual: {shapes}."


def _is_the_models(job: Job, shortage: Shortage, need: Need) -> bool:
    if not _is_on_this_side(job, shortage):
        return False
    if shortage.has_failed:
        is_in_step = shortage.phase in shortages.IN_THE_MODEL or (not shortage.phase and shortage.at.in_step)
        of_step_bytes = sum(memory.parts_of(need.whole).values()) + (shortage.requested_bytes or 0)
        return is_in_step and of_step_bytes >= _NEGLIGIBLE * shortage.room.own_bytes
    return sum(need.held.values()) >= _HOLDS_MUCH * shortage.room.own_bytes


def _with_changes(finding: Finding, shortage: Shortage, need: Need, changes: list[Change]) -> Finding:
    is_too_large = (shortage.requested_bytes or 0) > shortage.room.limit_bytes > 0
    has_enough = bool(changes) and changes[0].is_enough(need)
    if is_too_large and not has_enough:
        return replace(finding, advice=_TOO_LARGE)
    is_graph_unseen = shortage.held is None or shortage.held.activations is None
    if is_graph_unseen and shortage.phase in ("forward", "backward") and not has_enough:
        need = need._replace(missing_bytes=None)  # it also counts what the step already held, so it is too high
    if need.missing_bytes is None:
        advice = "Give the job more memory, or make a step need less:"
    elif has_enough:
        advice = f"A whole step needs about {size(need.missing_bytes)} more. Make one of these changes:"
    else:
        advice = (
            f"A whole step needs about {size(need.missing_bytes)} more, which no single change frees. Combine them, "
            "or use a smaller model or more memory:"
        )
    if is_too_large:
        advice = f"{_TOO_LARGE} {advice}"
    if not changes:
        return replace(finding, advice=f"{advice.removesuffix(':')}.")
    points = []
    for change in changes:
        verdict = (
            "" if need.missing_bytes is None else (", which fits" if change.is_enough(need) else ", too little alone")
        )
        points.append(f"{change.text}. It frees about {size(change.freed_bytes)}{verdict}.")
    return replace(finding, advice=advice, advice_points=tuple(points), effect=changes[0].effect)


def _advice_beside_the_model(job: Job, shortage: Shortage) -> str:
    loader = job.tree.loader(shortage.at.loop)
    workers = job.part.state.worker_memory
    if loader.num_workers and workers is not None and workers.private_bytes >= shortage.room.own_bytes:
        return (
            f"Most of it is the workers'. Lower num_workers (it is {loader.num_workers}) or prefetch_factor, or have "
            f"{loader.dataset} hold less."
        )
    if shortage.phase == "data":
        return f"It is loading that needs the memory. Have {loader.dataset} read less at once, or use a smaller batch."
    if shortage.has_failed:
        return "It is not the model's tensors that need it. Have that line work in smaller pieces, or add memory."
    return "Little of it is the model's. Look at what the job loads or keeps besides, or give it more memory."
