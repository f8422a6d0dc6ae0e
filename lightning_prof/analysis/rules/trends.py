"""What changes over the run: steps that grow slower, and memory that grows."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np

from lightning_prof.actions import LOOPS, parse
from lightning_prof.analysis.job import Finding, Job
from lightning_prof.analysis.units import duration, size
from lightning_prof.store.table import Array

_BLOCKS = 8
_LEAST_SAMPLES = 8
# Backward frees what forward took, and the loop frees the batch.
_GIVES_BACK_FOR = dict.fromkeys(("forward", "backward", "optimizer"), "step")
_GIVES_BACK_FOR |= dict.fromkeys(("data", "transfer", "other"), "batch")


def _middle(rows: Array) -> Array:
    """The mean without the outer fifths. A median would jump between the two kinds of steps that alternate."""
    cut = len(rows) // 5
    mean: Array = np.sort(rows, axis=0)[cut : len(rows) - cut].mean(axis=0)
    return mean


def _batches_grew(job: Job) -> bool:
    """As when they are sorted by size. Time and memory then grow with them, and that is no fault."""
    steps = job.loops.get(job.run.main_loop)
    if steps is None or len(steps.rows) < _BLOCKS:
        return False
    sizes = np.array([block.mean() for block in np.array_split(steps.rows["samples"], _BLOCKS)])
    return bool(sizes[-1] >= job.limits.slowdown_factor * sizes[0] > 0 and (np.diff(sizes) >= 0).all())


def slowdown(job: Job) -> Iterator[Finding]:
    steps, limits = job.loops.get(job.run.main_loop), job.limits
    if steps is None or steps.steady.sum() < limits.trend_steps or _batches_grew(job):
        return
    nodes, matrix = steps.by_node
    own = np.array([job.tree.nodes[node].phase not in ("communication", "compile") for node in nodes])
    # Rows that are in the sample only because they are the first or the slowest would bend the trend.
    rows = steps.steady & (steps.weights == steps.weights.max())
    nodes, matrix = nodes[own], matrix[rows][:, own]
    blocks = np.array([_middle(block) for block in np.array_split(matrix, _BLOCKS)])
    totals = blocks.sum(axis=1)
    # A machine that gets busy slows all actions alike, and at once. A real cause is in one action, or is gradual.
    rests = totals[:, None] - blocks
    busier = np.maximum(1, rests[-2:].mean(axis=0) / np.maximum(rests[0], 1e-9))
    beyond_rest_s = blocks[-2:].min(axis=0) - blocks[0] * busier
    column = int(beyond_rest_s.argmax())
    if totals[-1] >= 2 * totals[0] and (np.diff(totals) > 0.04 * totals[1:]).sum() >= _BLOCKS - 2:
        column, grown = int((blocks[-1] - blocks[0]).argmax()), matrix.sum(axis=1)
    elif beyond_rest_s[column] >= max((limits.slowdown_factor - 1) * totals[0], blocks[0, column] / 2):
        grown = matrix[:, column]
    else:
        return
    usual_s = [_middle(block) for block in np.array_split(grown, _BLOCKS)]
    start_s = min(float(_middle(grown[: max(5, len(grown) // 20)])), float(usual_s[0]))
    saving_s = float((np.mean(usual_s) - start_s) * steps.count)
    if not job.matters(saving_s):
        return
    culprit = job.tree.own_name(nodes[column])
    evidence = (
        f"Steps grow slower: {culprit} goes from {duration(blocks[0, column])} to {duration(blocks[-1, column])}, "
        f"and a whole step from {duration(totals[0])} to {duration(totals[-1])}."
    )
    advice = (
        "Look for something that grows there, such as a list, a cache or a graph that is kept. Compare "
        f'Capture("sample", start=10, steps=10, every={max(10, steps.count - 20)}) early and late.'
    )
    yield Finding("slowdown", culprit, evidence, advice, saving_s, job.rank, causes=job.causes([nodes[column]]))


def slow_spell(job: Job) -> Iterator[Finding]:
    """Slow steps that came and went. Without a capture that they set off, this is too like a busy machine to report."""
    for capture in job.part.state.get("captures", ()):
        steps = job.loops.get(capture["loop"])
        if capture["when"] != "slow" or steps is None:
            continue
        nodes, matrix = steps.by_node
        before = steps.steady & (steps.index < capture["start"])
        if before.sum() < 8:
            continue
        usual, spell = np.median(matrix[before][:-4], axis=0), np.median(matrix[before][-4:], axis=0)
        column = int((spell - usual).argmax())
        slow = (steps.index >= steps.warm_up) & (matrix[:, column] > (usual[column] + spell[column]) / 2)
        saving_s = float((matrix[slow, column] - usual[column]) @ steps.weights[slow])
        if job.tree.nodes[nodes[column]].phase != "communication" and job.matters(saving_s, job.limits.stalls_share):
            culprit = job.tree.own_name(nodes[column])
            evidence = (
                f"Steps turned slow before step {capture['start']}, from {duration(usual.sum())} to "
                f"{duration(spell.sum())}, in {culprit}."
            )
            advice = "The capture that they set off shows where the time went."
            yield Finding("slowdown", culprit, evidence, advice, saving_s, job.rank, causes=job.causes([nodes[column]]))
            return


def _steady_growth(progress: Array, used_bytes: Array, floor_bytes: float) -> float | None:
    """Bytes for each unit of progress, if memory grows all the way after warm-up and has not levelled off."""
    after = (progress >= max(5, progress.max(initial=0) / 10)) & (np.diff(progress, prepend=-1) > 0)
    progress, used_bytes = progress[after], used_bytes[after]
    if len(progress) < _LEAST_SAMPLES or np.ptp(progress) < 20:
        return None
    # What is never given back: the least that is in use from each moment on. Peaks within a step drop out.
    floor = np.minimum.accumulate(used_bytes[::-1])[::-1].astype(float)
    progress, floor = progress[:-1], floor[:-1]
    growth = np.diff(np.interp(np.linspace(progress[0], progress[-1], 6), progress, floor))
    if growth.sum() < floor_bytes or growth.min() < 0.25 * growth.mean() or growth[-1] < 0.5 * np.median(growth):
        return None
    return float(growth.sum() / np.ptp(progress))


def memory_leak(job: Job) -> Iterator[Finding]:
    system, _ = job.part.sample("system")
    batches = system["batches"]
    for column, whose in (("rss_bytes", "Host memory"), ("workers_rss_bytes", "The DataLoader workers' memory")):
        alive = system[column] > 0
        rate = _steady_growth(batches[alive], system[column][alive], job.limits.leak_bytes)
        if rate is None or _batches_grew(job):
            continue
        if column == "rss_bytes":
            culprit, advice = _who_keeps(job, rate)
        else:
            culprit = job.tree.loader(job.run.main_loop).get("dataset", "the dataset")
            advice = f"Look for a cache or a list in {culprit} that grows with each sample."
        yield _leak(job, whose, culprit, advice, rate, system[column][alive].max(), system["available_bytes"][-1])
        return


def device_memory_leak(job: Job) -> Iterator[Finding]:
    device, (rows, _) = job.part.state.get("cuda"), job.part.sample("cuda")
    rows = rows.where(rows["loop"] == LOOPS.index(job.run.main_loop))
    rate = _steady_growth(rows["step"], rows["allocated_bytes"], job.limits.leak_bytes)
    if device and rate and not _batches_grew(job):
        culprit = f"{job.model} or a callback"
        advice = "Look for tensors that are kept across steps: detach() them, or move them to the CPU."
        used_bytes = rows["allocated_bytes"][-1]
        yield _leak(
            job, "GPU memory", culprit, advice, rate, used_bytes, device["total_bytes"] - rows["peak_bytes"][-1]
        )


def _who_keeps(job: Job, rate_bytes: float) -> tuple[str, str]:
    advice = "Look for tensors or outputs that are appended and never dropped. If it is a cache, give it a limit."
    if job.run.stage == "predict":
        advice = "Lightning keeps all predictions unless return_predictions is false; write them as you go."
    for gauge in ("heap_gains", "memory_gains"):
        if name := _who_takes(job.part.state.get(gauge) or {}, rate_bytes):
            return job.tree.own_name_of(name), advice
    return f"{job.model} or a callback", advice


def _who_takes(changes_bytes: dict[str, float], rate_bytes: float) -> str | None:
    """The action that takes as much as leaks, once that is netted with what others give back for it."""
    partners = collections.defaultdict(list)
    for name in changes_bytes:
        partners[_GIVES_BACK_FOR.get(parse(name).phase or "forward", name)].append(name)
    misfit, names = min(
        ((abs(sum(map(changes_bytes.__getitem__, names)) / rate_bytes - 1), names) for names in partners.values()),
        default=(1, []),
    )
    return max(names, key=changes_bytes.__getitem__) if misfit < 0.6 else None


def _leak(job: Job, whose: str, culprit: str, advice: str, rate: float, used_bytes: int, free_bytes: int) -> Finding:
    batches = sum(totals["count"] for totals in job.part.state["loops"].values())
    per_s = rate * batches / job.working_s
    evidence = (
        f"{whose} grows by {size(rate)} a batch ({size(per_s * 60)} a minute), taken in {culprit}, and has reached "
        f"{size(used_bytes)}. At this rate it runs out in {duration(max(free_bytes, 0) / per_s)}."
    )
    return Finding("memory_leak", culprit, evidence, advice, None, job.rank)
