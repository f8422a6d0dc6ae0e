"""A job that ended for want of memory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from lightning_prof.analysis.hangs import location
from lightning_prof.analysis.job import Finding, Job
from lightning_prof.analysis.memory import leaks, memory_use, oom_events, retainers
from lightning_prof.analysis.memory.oom_events import MemoryNeed
from lightning_prof.analysis.units import listed, size
from lightning_prof.remedies import memory_savers
from lightning_prof.remedies.memory_savers import Change
from lightning_prof.store.state import OutOfMemoryEvent

_NO_SHARED_MEMORY = re.compile(r"Bus error|insufficient shared memory|allocate shared memory|file </torch_")
_TOO_LARGE = "That one tensor is larger than the limit, so check its shape, and any broadcasting."
_LARGE_BATCH = 1.25  # times the usual one
_HOLDS_MUCH = 0.25  # of the process's memory
_NEGLIGIBLE = 0.02
_FRAGMENTED = 0.1  # of the device


def out_of_memory(job: Job) -> Iterator[Finding]:
    """A kill of one rank takes the others along, and those that share its limit were as near to it."""
    ranks = [Job(job.run, part, job.limits) for part in job.run.ranks]
    if without := [each for each in ranks if _NO_SHARED_MEMORY.search(each.rank_data.state.error)]:
        yield _shared_memory(without[0])
        return
    short = [(each, oom_event) for each in ranks if (oom_event := oom_events.of_rank(each)) is not None]
    if short:
        yield _finding(*max(short, key=lambda pair: (pair[1].has_failed, pair[1].memory_limit.own_bytes)))


def _shared_memory(job: Job) -> Finding:
    loader = job.tree.loader(job.run.main_loop)
    failure = job.state.failure
    when = "" if failure is None else f" {location.position(failure)}"
    evidence = f"A DataLoader worker ran out of shared memory{when}. Workers hand their batches over in /dev/shm."
    advice = (
        "Make /dev/shm larger (docker run --shm-size=8g; in Kubernetes an emptyDir with the medium Memory), or lower "
        f"num_workers (it is {loader.num_workers}) or prefetch_factor."
    )
    return Finding("out_of_memory", loader.dataset, evidence, advice, None, job.rank)


def _finding(job: Job, oom_event: OutOfMemoryEvent) -> Finding:
    need = oom_events.need_of(job, oom_event)
    stack = location.own_stack(job, oom_event.at)
    culprit = stack[0].function if stack else job.model
    facts = [*_breakdown(job, oom_event, need), *_batch(job, oom_event)]
    finding = Finding(
        "out_of_memory",
        culprit,
        _what_happened(job, oom_event),
        "",
        None,
        job.rank,
        stack=stack,
        step=max(0, oom_event.at.step),
    )
    leak = next(_leaks(job, oom_event), None)
    much_bytes = _HOLDS_MUCH * (oom_event.memory_limit.own_bytes or float("inf"))
    retainer = retainers.largest(job.state, much_bytes, on_device=oom_event.memory_limit.kind == "device")
    if leak is not None:
        facts.append("Memory had been growing over the run, as the next finding shows.")
        finding = replace(finding, culprit=leak.culprit, advice=f"Mend the leak. {leak.advice}")
    elif retainer is not None:
        facts.append(retainer.evidence)
        finding = replace(finding, culprit=retainer.culprit, advice=retainer.advice, stack=retainer.stack or stack)
    elif need is not None and _is_the_models(job, oom_event, need):
        finding = _with_changes(finding, oom_event, need, memory_savers.changes(job, oom_event, need))
    else:
        finding = replace(finding, advice=_advice_beside_the_model(job, oom_event))
    return replace(finding, evidence_points=tuple(facts))


def _leaks(job: Job, oom_event: OutOfMemoryEvent) -> Iterator[Finding]:
    if oom_event.memory_limit.kind == "device":
        yield from leaks.device_memory_leak(job)
    else:
        yield from leaks.memory_leak(job)
        yield from leaks.copy_on_write(job)


def _what_happened(job: Job, oom_event: OutOfMemoryEvent) -> str:
    memory_limit = oom_event.memory_limit
    phase = f", in {oom_event.phase}" if oom_event.phase else ""
    where = f"{location.position(oom_event.at)}{phase}{location.at_line(oom_event.at)}"
    if not oom_event.has_failed:
        who = "The job" if job.rank_data.status == "died" else "A DataLoader worker"
        # That limit kills nobody, but code in C often crashes when an allocation fails.
        why = "was killed or crashed, perhaps" if memory_limit.kind == "address space" else "was killed, most likely"
        return f"{who} {why} for want of memory: {memory_use.use_text(memory_limit)} were in use {where}."
    what = (
        "An allocation" if oom_event.requested_bytes is None else f"An allocation of {size(oom_event.requested_bytes)}"
    )
    if not memory_limit.limit_bytes:
        return f"{what} on the device failed {where}."
    return f"{what} failed {where}, with {memory_use.use_text(memory_limit)} in use."


def _is_on_this_side(job: Job, oom_event: OutOfMemoryEvent) -> bool:
    """Whether the memory that ran out is the one that holds the model."""
    return (oom_event.memory_limit.kind == "device") == (job.settings.device not in ("cpu", None))


def _breakdown(job: Job, oom_event: OutOfMemoryEvent, need: MemoryNeed | None) -> Iterator[str]:
    memory_limit = oom_event.memory_limit
    if need is not None and _is_on_this_side(job, oom_event):
        parts = [f"{name} {size(count)}" for name, count in need.held.items()]
        if memory_limit.limit_bytes:
            rest = "all else, used or only mapped," if memory_limit.kind == "address space" else "all else"
            parts.append(f"{rest} {size(max(0, memory_limit.used_bytes - sum(need.held.values())))}")
        yield f"In use: {', '.join(parts)}."
    workers = job.state.worker_memory
    if workers is not None and memory_limit.kind in ("cgroup", "machine"):
        own = size(memory_limit.own_bytes)
        yield f"This process had {own}, and its workers up to {size(workers.private_bytes)} more."
    if (
        memory_limit.kind == "device"
        and (others := memory_limit.used_bytes - memory_limit.own_bytes - oom_event.unused_bytes) > 0
    ):
        yield f"Outside this process's tensors: {size(others)}, for other processes and CUDA itself."
    if oom_event.unused_bytes >= max(_FRAGMENTED * memory_limit.limit_bytes, oom_event.requested_bytes or 1):
        yield (
            f"torch has reserved another {size(oom_event.unused_bytes)} in pieces that are too small, which "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True avoids."
        )


def _batch(job: Job, oom_event: OutOfMemoryEvent) -> Iterator[str]:
    if not oom_event.batch:
        return
    shapes = listed([f"{each.name} {each.shape}" for each in oom_event.batch], 3)
    ratio = oom_events.batch_ratio(job, oom_event)
    if ratio is None:
        yield f"The batch was {shapes}."
    elif ratio >= _LARGE_BATCH:
        yield (
            f"This batch was unusually large, {ratio:.1f} times the usual one: {shapes}. A limit on the size of a "
            "sample, or on the total of a batch, may be all that is needed."
        )
    else:
        yield f"This batch was no larger than usual: {shapes}."


def _is_the_models(job: Job, oom_event: OutOfMemoryEvent, need: MemoryNeed) -> bool:
    if not _is_on_this_side(job, oom_event):
        return False
    if oom_event.has_failed:
        is_in_step = oom_event.phase in oom_events.IN_THE_MODEL or (not oom_event.phase and oom_event.at.in_step)
        of_step_bytes = sum(memory_use.parts_of(need.whole).values()) + (oom_event.requested_bytes or 0)
        return is_in_step and of_step_bytes >= _NEGLIGIBLE * oom_event.memory_limit.own_bytes
    return sum(need.held.values()) >= _HOLDS_MUCH * oom_event.memory_limit.own_bytes


def _with_changes(finding: Finding, oom_event: OutOfMemoryEvent, need: MemoryNeed, changes: list[Change]) -> Finding:
    is_too_large = (oom_event.requested_bytes or 0) > oom_event.memory_limit.limit_bytes > 0
    has_enough = bool(changes) and changes[0].is_enough(need)
    if is_too_large and not has_enough:
        return replace(finding, advice=_TOO_LARGE)
    is_graph_unseen = oom_event.held is None or oom_event.held.activations is None
    if is_graph_unseen and oom_event.phase in ("forward", "backward") and not has_enough:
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


def _advice_beside_the_model(job: Job, oom_event: OutOfMemoryEvent) -> str:
    loader = job.tree.loader(oom_event.at.loop)
    workers = job.state.worker_memory
    if loader.num_workers and workers is not None and workers.private_bytes >= oom_event.memory_limit.own_bytes:
        return (
            f"Most of it is the workers'. Lower num_workers (it is {loader.num_workers}) or prefetch_factor, or have "
            f"{loader.dataset} hold less."
        )
    if oom_event.phase == "data":
        return f"It is loading that needs the memory. Have {loader.dataset} read less at once, or use a smaller batch."
    if oom_event.has_failed:
        return "It is not the model's tensors that need it. Have that line work in smaller pieces, or add memory."
    return "Little of it is the model's. Look at what the job loads or keeps besides, or give it more memory."
