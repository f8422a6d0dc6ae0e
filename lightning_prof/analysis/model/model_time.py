"""The time that the model and its optimiser hold a job up, and how much of it is arithmetic."""

from __future__ import annotations

from lightning_prof.analysis.job import Job
from lightning_prof.analysis.lines import sampled, work
from lightning_prof.store.state import Cuda

MODEL = ("forward", "backward")
# Starting a layer's operators, forward and backward, costs about this much whatever their size.
_LAYER_S = 60e-6
_MOST_STEPS = 0.8


def is_launch_bound(device: Cuda) -> bool:
    """The device has caught up at the end of nearly every forward and backward, so it is faster than the launches."""
    compute = [each for each in device.actions.values() if each.phase in MODEL]
    return bool(compute) and all(each.drained >= _MOST_STEPS * each.stretches for each in compute)


def nodes_of(job: Job, *phases: str) -> list[int]:
    return job.tree.select(lambda node: node.phase in phases, job.run.main_loop)


def steady_s(job: Job, *phases: str) -> float:
    """In all steps of the main loop, at their steady pace. On a GPU it is the device's time."""
    steps = job.main_steps
    device = job.state.cuda
    if steps is None:
        return 0.0
    if job.settings.device in ("cpu", None):
        return steps.mean(steps.time_in(nodes_of(job, *phases))) * steps.count
    if device is None or not device.wall_ns:
        return 0.0
    share = sum(each.device_ns for each in device.actions.values() if each.phase in phases) / device.wall_ns
    return min(1, share) * steps.mean(steps.wall_s) * steps.count


def own_s(job: Job) -> float:
    """Forward and backward, without what the lines show to be something else."""
    if job.state.cuda is not None:
        return steady_s(job, *MODEL)
    beside_s = sampled.total_s(work.besides_the_model(job.stacks_in(nodes_of(job, *MODEL))))
    return max(0.0, steady_s(job, *MODEL) - beside_s)


def arithmetic_s(job: Job) -> float:
    """The part of the model's time that smaller tensors or cheaper numbers would shorten."""
    state = job.state
    if state.cuda is not None:
        return 0.0 if is_launch_bound(state.cuda) else own_s(job)
    layers = 0 if state.model is None else state.model.layers or state.model.trained_tensors
    return max(0.0, own_s(job) - layers * _LAYER_S * job.rank_data.count(job.run.main_loop))
