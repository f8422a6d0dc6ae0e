"""A device that waits for the host, and a host that waits for the device."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np

from lightning_prof.actions import LOOPS
from lightning_prof.analysis.job import Finding, Job
from lightning_prof.analysis.lines import sampled
from lightning_prof.analysis.model.model_time import is_launch_bound
from lightning_prof.analysis.units import duration, listed, plural
from lightning_prof.store.state import Call

_MOST_STEPS = 0.8
_LEAST_XLA_STEPS = 5


def can_tell(job: Job) -> bool:
    state = job.state
    return bool(state.cuda and state.cuda.timed_steps) or state.rows.get("xla", 0) > _LEAST_XLA_STEPS


def cuda(job: Job) -> Iterator[Finding]:
    device = job.state.cuda
    if not device or not device.wall_ns:
        return
    limits = job.limits
    by_action = device.actions
    steps_s = sum(totals.wall_ns for totals in job.state.loops.values()) / 1e9
    scale = steps_s / device.wall_ns  # from the nanoseconds of the timed steps to the seconds of all
    idle_s = sum(each.idle_ns for each in by_action.values()) * scale
    name, worst = max(by_action.items(), key=lambda item: item[1].waited_ns)
    if worst.syncs >= device.timed_steps / 2 and not is_launch_bound(device):
        # The wait itself is the device's work. What it costs is the idle time that a full queue would have hidden.
        saving_s = idle_s * _share_within(job, worst.waited_ns / device.timed_steps)
        if job.matters(saving_s, limits.host_sync_idle_share):
            culprit = job.tree.own_name_of(name)
            evidence = (
                f"{culprit} waits {duration(worst.waited_ns / worst.syncs / 1e9)} for the GPU in most steps. "
                f"The queue is then empty, and the GPU idles for {job.share(idle_s)}."
            )
            advice = "Remove .item(), .cpu(), print and `if tensor:` there, or do them only every so many steps."
            stack = _waiting_line(job, name, worst.waited_ns * scale)
            yield Finding("host_sync", culprit, evidence, advice, saving_s, causes=frozenset([name]), stack=stack)
            idle_s -= saving_s
    if job.matters(idle_s, limits.device_idle_share):
        name, worst = max(by_action.items(), key=lambda item: item[1].idle_ns)
        culprit = job.tree.own_name_of(name)
        evidence = f"The GPU has nothing to do for {job.share(idle_s)}, mostly during {worst.phase}: {culprit}."
        advice = f"Shorten that, or overlap it with the step. {job.python_capture()} shows what the host does."
        stack = job.blame_beside_model(job.tree.select(lambda node: node.name == name), worst.idle_ns * scale)
        yield Finding("device_idle", culprit, evidence, advice, idle_s, causes=frozenset([name]), stack=stack)
    elif is_launch_bound(device) and device.timed_steps >= limits.trend_steps and job.matters(steps_s):
        yield from _small_batches(job, steps_s)


def _share_within(job: Job, queue_ns: float) -> float:
    """Of the idle time, what a queue of that length covers. A long gap in one step is mostly beyond it."""
    rows, weights = job.rank_data.sample("cuda")
    return float(np.minimum(rows["idle_us"], queue_ns / 1000) @ weights / max(rows["idle_us"] @ weights, 1))


def _waiting_line(job: Job, action: str, waited_s: float) -> tuple[Call, ...]:
    """Launching takes next to no time, so the line that holds the wait's seconds is the one that waits."""
    return sampled.blame(job.stacks_in(job.tree.select(lambda node: node.name == action)), 2 * waited_s)


def _small_batches(job: Job, steps_s: float) -> Iterator[Finding]:
    system, _ = job.rank_data.sample("system")
    busy = system["gpu_percent"][(system["gpu_percent"] >= 0) & (system["batches"] > 0)]
    idle = 1 - float(np.median(busy)) / 100 if len(busy) else None
    if idle is not None and idle < 2 * job.limits.device_idle_share:
        return
    culprit = f"{job.model}.training_step"
    batch = job.tree.loader("train").batch_size
    evidence = f"The GPU finishes the kernels of {culprit} and of backward as fast as the host launches them"
    evidence += "." if idle is None else f", and is busy only {1 - idle:.0%} of the time."
    advice = (
        f"Raise the batch size{f' (it is {batch})' if batch else ''}, or use torch.compile to launch fewer kernels. "
        "A larger batch makes fewer updates, so the learning rate and its schedule must follow."
    )
    yield Finding("device_idle", culprit, evidence, advice, None if idle is None else idle * steps_s, effect="changed")


def xla(job: Job) -> Iterator[Finding]:
    steps = job.main_steps
    figures = job.state.xla
    rows, weights = job.rank_data.sample("xla")
    if steps is None or figures is None or job.run.main_loop == "predict":  # predictions are meant to come to the host
        return
    steady = (rows["loop"] == LOOPS.index(steps.loop)) & (rows["step"] >= max(2, steps.warm_up))
    rows = rows.where(steady)
    weights = weights[steady]
    if len(rows) < _LEAST_XLA_STEPS or ((rows["transfers"] > 0) | (rows["fallbacks"] > 0)).mean() < _MOST_STEPS:
        return
    fallbacks = [name for name, _ in collections.Counter(figures.fallbacks).most_common()]
    transfers = figures.transfers
    place = job.tree.own_name_of(max(transfers, key=transfers.__getitem__)) if transfers else "The step"
    counts = " and ".join(plural(round(rows[f"{what}s"].mean()), what) for what in ("transfer", "execution"))
    evidence = f"{place} makes the host wait for the device in each step: {counts} a step"
    evidence += f", and {listed(fallbacks, 4)} ran on the host." if fallbacks else "."
    advice = "Remove .item(), print and `if tensor:` from the step, or defer them with xm.add_step_closure."
    if others := [name for name in fallbacks if name != "aten::_local_scalar_dense"]:
        advice = f"Replace {listed(others, 4)} with operators that XLA can lower, with fixed shapes. {advice}"
    saving_s = float(rows["transfer_us"] @ weights) / 1e6
    stack = _waiting_line(job, max(transfers, key=transfers.__getitem__), saving_s) if transfers else ()
    yield Finding("host_sync", place, evidence, advice, saving_s, stack=stack)
