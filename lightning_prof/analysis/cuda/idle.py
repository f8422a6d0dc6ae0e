"""A GPU that waits for the host, and a host that waits for the GPU."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lightning_prof.analysis.finding import Explained, Finding, Specificity
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.model.model_time import is_launch_bound
from lightning_prof.analysis.units import duration
from lightning_prof.remedies import batch_size, kernels, slow_lines
from lightning_prof.remedies.records import Edit, Inspect


def can_tell(job: Job) -> bool:
    return bool(job.state.cuda and job.state.cuda.timed_steps)


def cuda(job: Job) -> Iterator[Finding]:
    device = job.state.cuda
    if not device or not device.wall_ns:
        return
    thresholds = job.thresholds
    by_action = device.actions
    steps_s = sum(totals.wall_ns for totals in job.state.loops.values()) / 1e9
    scale = steps_s / device.wall_ns  # converts ns in the timed steps to seconds in all steps
    idle_s = sum(each.idle_ns for each in by_action.values()) * scale
    name, worst = max(by_action.items(), key=lambda item: item[1].waited_ns)
    if worst.syncs >= device.timed_steps / 2 and not is_launch_bound(device):
        # The wait itself is the device's work. What it costs is the idle time that a full queue would have hidden.
        saving_s = idle_s * _hideable_idle_share(job, worst.waited_ns / device.timed_steps)
        if job.matters(saving_s, thresholds.host_sync_idle_share):
            culprit = job.tree.own_name_of(name)
            evidence = (
                f"{culprit} waits {duration(worst.waited_ns / worst.syncs / 1e9)} for the GPU in most steps. "
                f"The queue is then empty, and the GPU idles for {job.share(idle_s)}."
            )
            stack = job.waiting_line(name, worst.waited_ns * scale)
            remedy = Edit(slow_lines.NO_SYNC, stack, saving_s=saving_s)
            explains = Explained(saving_s, Specificity.CODE).within([name], "waiting for the device")
            yield Finding("host_sync", culprit, evidence, [remedy], explains, stack=stack)
            idle_s -= saving_s
    if job.matters(idle_s, thresholds.device_idle_share):
        name, worst = max(by_action.items(), key=lambda item: item[1].idle_ns)
        culprit = job.tree.own_name_of(name)
        evidence = f"The GPU has nothing to do for {job.share(idle_s)}, mostly during {worst.phase}: {culprit}."
        stack = job.blame_non_model_line(job.tree.select(lambda node: node.name == name), worst.idle_ns * scale)
        remedies = [
            Edit("Shorten that, or overlap it with the step.", stack, saving_s=idle_s),
            Inspect(f"{job.python_capture()} shows what the host does."),
        ]
        explains = Explained(worst.idle_ns * scale, Specificity.PHASE).within([name])
        yield Finding("device_idle", culprit, evidence, remedies, explains, stack=stack)
    elif is_launch_bound(device) and device.timed_steps >= thresholds.trend_steps and job.matters(steps_s):
        yield from _small_batches(job, steps_s)


def _hideable_idle_share(job: Job, queue_ns: float) -> float:
    """The share of idle time that a kernel queue of `queue_ns` would hide. Most of a long gap would remain."""
    rows, weights = job.rank_data.sample("cuda")
    return float(np.minimum(rows["idle_us"], queue_ns / 1000) @ weights / max(rows["idle_us"] @ weights, 1))


def _small_batches(job: Job, steps_s: float) -> Iterator[Finding]:
    system, _ = job.rank_data.sample("system")
    busy = system["gpu_percent"][(system["gpu_percent"] >= 0) & (system["batches"] > 0)]
    idle = 1 - float(np.median(busy)) / 100 if len(busy) else None
    if idle is not None and idle < 2 * job.thresholds.device_idle_share:
        return
    culprit = job.dialect.step_name(job.model)
    evidence = f"The GPU finishes the kernels of {culprit} and of backward as fast as the host launches them"
    evidence += "." if idle is None else f", and is busy only {1 - idle:.0%} of the time."
    idle_s = None if idle is None else idle * steps_s
    remedies = [
        batch_size.doubled(job.tree.loader("train").batch_size, idle_s),
        kernels.cuda_graphs(idle_s, job.state.dependence),
    ]
    yield Finding("device_idle", culprit, evidence, remedies)
