"""How many cores a rank has that nothing uses, and whether loading needs one."""

from __future__ import annotations

import math

import numpy as np

from lightning_prof.analysis.job import Job

_NEARLY_WHOLE = 0.35  # of a core may be missing
_OF_THE_PROFILER = 0.1  # of a core, at most, goes to its own threads
_MOSTLY_RUNNING = 0.4  # of the time in which batches are made


def of_rank(job: Job) -> int:
    return max(1, (job.settings.cores or 1) // (job.settings.processes_per_node or 1))


def taken_by_others(job: Job) -> float:
    """The cores that other programs keep from this rank. Those beyond its quota are not missed."""
    machine = job.state.machine
    system, _ = job.rank_data.sample("system")
    if machine is None or machine.busy_ns is None or machine.allowed_cores is None or len(system) < 2:
        return 0.0
    ranks = job.settings.processes_per_node or 1
    own = (np.ptp(system["cpu_ns"]) + system["workers_cpu_ns"][-1]) / max(np.ptp(system["time_ns"]), 1)
    left = machine.allowed_cores - (machine.busy_ns / max(machine.observed_ns, 1) - ranks * own)
    return float(max(0.0, of_rank(job) - left / ranks))


def used_by_step(job: Job, loading_s: float) -> float:
    """While the training thread does anything but load. On a CPU the model's threads take as many as they are."""
    system, _ = job.rank_data.sample("system")
    if job.settings.device != "cpu" or len(system) < 2:
        return 1.0
    beside_s = (np.ptp(system["cpu_ns"]) - np.ptp(system["thread_cpu_ns"])) / 1e9
    helpers = beside_s / max(job.working_s - loading_s, 1e-9)
    return float(min(1 + helpers, job.settings.torch_threads or 1))


def leaves_threads_idle(job: Job) -> bool:
    """Operators below some size run on the calling thread alone, so the number of threads makes no difference."""
    return len(job.rank_data.sample("system")[0]) > 1 and used_by_step(job, 0) < 1 + _OF_THE_PROFILER


def spare(job: Job, loading_s: float) -> int:
    """For workers, those that there are included."""
    return max(0, math.floor(of_rank(job) - taken_by_others(job) - used_by_step(job, loading_s) + _NEARLY_WHOLE))


def loading_needs_a_core(job: Job, loop: str, workers: int, waited_s: float) -> bool:
    """Or else it mostly waits, for a disk or a network. Waiting for a core counts as needing one."""
    state = job.state
    if workers and state.workers is not None and (spent := state.workers.time.get(loop)):
        busy_s = sum(stack.seconds for stack in job.worker_stacks if stack.loop == loop)
        return spent.runnable_ns / 1e9 > _MOSTLY_RUNNING * busy_s
    system, _ = job.rank_data.sample("system")
    if len(system) < 2 or system["thread_cpu_ns"][0] < 0:
        return True
    if workers:
        return bool(system["workers_cpu_ns"][-1] / 1e9 > _MOSTLY_RUNNING * min(workers, of_rank(job)) * job.working_s)
    queued_ns = 0 if state.machine is None else (state.machine.run_queue_wait_ns or 0) + (state.machine.stolen_ns or 0)
    asleep_s = (np.ptp(system["time_ns"]) - np.ptp(system["thread_cpu_ns"]) - queued_ns) / 1e9
    return bool(asleep_s < (1 - _MOSTLY_RUNNING) * waited_s)
