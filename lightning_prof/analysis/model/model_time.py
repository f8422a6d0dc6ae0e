"""The time that the model and its optimiser hold a job up, and how much of it is arithmetic."""

from __future__ import annotations

from lightning_prof.actions import Role
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.lines import sampled, work
from lightning_prof.store.state import Cuda, ModelFacts

MODEL = ("forward", "backward")
# Starting a layer's operators, forward and backward, costs about this much whatever their size.
_LAYER_S = 60e-6
_MOST_STEPS = 0.8
# On a CPU, for each batch: writing a parameter's gradient and adding it up, and all that a layer costs beside its size.
GRADIENT_S = 1.5e-9
_BATCH_LAYER_S = 100e-6
AT_MOST = 0.8  # of a phase can go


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


def update_nodes(job: Job) -> list[int]:
    return job.tree.select(lambda node: node.action.role is Role.UPDATE, "train")


def updating_s(job: Job) -> float:
    """In the optimiser's own step."""
    steps = job.loops.get("train")
    if steps is None:
        return 0.0
    if job.settings.device in ("cpu", None):
        return steps.mean(steps.time_in(update_nodes(job))) * steps.count
    return steady_s(job, "optimizer")


def cost_of_a_batch_s(job: Job) -> float:
    """What all steps together would take with the smallest of batches."""
    model = job.state.model
    steps = job.loops.get("train")
    if model is None or steps is None:
        return 0.0
    if (device := job.state.cuda) is not None:
        is_waiting = is_launch_bound(device)
        return steps.mean(steps.time_in(nodes_of(job, *MODEL))) * steps.count * AT_MOST * is_waiting
    fixed_s = (model.trained * GRADIENT_S + model.layers * _BATCH_LAYER_S) * steps.count
    return min(fixed_s, AT_MOST * own_s(job)) + steady_s(job, "other")


def is_convolutional(model: ModelFacts) -> bool:
    return model.convolution_parameters > sum(model.parameters.values()) / 2


def model_actions(job: Job) -> frozenset[str]:
    return job.actions_of(nodes_of(job, *MODEL))
