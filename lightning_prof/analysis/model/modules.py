"""A module whose time is out of proportion to its arithmetic."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_prof.actions import Role
from lightning_prof.analysis import captures
from lightning_prof.analysis.finding import Explained, Finding, Specificity
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.lines import hot_lines, sampled
from lightning_prof.analysis.units import duration, number, plural
from lightning_prof.remedies import effects
from lightning_prof.remedies.records import Edit, Remedy
from lightning_prof.store.results import Module
from lightning_prof.store.state import Call, CaptureEntry

# What an operator's arithmetic could explain, set low enough for the slowest CPU.
_SLOWEST_FLOPS_PER_S = 0.5e9
_MAX_S_PER_ELEMENT = 50e-9
# A Python loop of this many operators, each this quick, is all overhead.
_MANY_OPERATORS = 300
_TINY_OPERATOR_S = 50e-6


def can_tell(job: Job) -> bool:
    return any(result.step_s and _is_steady(job, entry) for entry, result in captures.traces(job.rank_data))


def hotspot(job: Job) -> Iterator[Finding]:
    thresholds = job.thresholds
    named = set()
    for entry, result in captures.traces(job.rank_data):
        if not result.step_s or not _is_steady(job, entry):
            continue
        steps = job.loops[entry.loop]
        for module in result.modules:
            total_s = (module.forward_s + module.backward_s) / entry.steps
            excess_s = _excess_s(module, total_s, entry.steps)
            if excess_s < max(thresholds.hotspot_s, thresholds.hotspot_share * result.step_s, total_s / 2):
                continue
            # Tracing inflates a step, most of all one of many small operators.
            saving_s = excess_s * min(1, steps.mean(steps.wall_s) / result.step_s) * steps.count
            if job.matters(saving_s) and module.name not in named:
                named.add(module.name)
                yield _finding(job, entry, module, result.step_s, saving_s)


def _is_steady(job: Job, entry: CaptureEntry) -> bool:
    steps = job.loops.get(entry.loop)
    return steps is not None and entry.steps > 0 and entry.start + entry.steps > steps.warm_up


def _excess_s(module: Module, total_s: float, steps: int) -> float:
    """Host time in a typical step that the module's arithmetic does not explain."""
    work = module.typical_step
    if work is None:
        return module.excess_s or 0.0
    if module.operators > _MANY_OPERATORS * module.calls and total_s * steps < _TINY_OPERATOR_S * module.operators:
        return total_s
    explained_s = work.countable_flops / _SLOWEST_FLOPS_PER_S + work.countable_elements * _MAX_S_PER_ELEMENT
    return work.outside_operators_s + max(0.0, work.countable_s - explained_s)


def _finding(job: Job, entry: CaptureEntry, module: Module, step_s: float, saving_s: float) -> Finding:
    total_s = (module.forward_s + module.backward_s) / entry.steps
    side = "backward" if module.backward_s > module.forward_s else "forward"
    operators = module.operators // entry.steps
    arithmetic = plural(operators, "operator")
    if module.flops:
        arithmetic += f" and {number(module.flops / entry.steps)} FLOPs"
    evidence = (
        f"{module.name} ({module.type}) takes {duration(total_s)} of a {duration(step_s)} traced step, "
        f"mostly in {side}. Its arithmetic ({arithmetic}) does not explain that."
    )
    nodes = job.tree.select(lambda node: node.phase == side, entry.loop)
    stack = job.blame_non_model_line(nodes, saving_s)
    remedy: Remedy = Edit(f"Look in its {side} for Python work, I/O or a wait.", stack)
    if operators > _MANY_OPERATORS:
        stack = _loop_in(job, entry.loop, module)
        text = "Replace its Python loop with operators on whole tensors, or torch.compile it."
        remedy = Edit(text, stack, effect=effects.of_reordering(job.state.dependence))
    elif not stack:
        remedy = remedy.with_remark(f"{job.python_capture(entry.loop)} shows the line.")
    explains = Explained(saving_s, Specificity.MECHANISM).within(job.actions_of(nodes), stack=stack)
    return Finding(
        "hotspot", module.name, evidence, [remedy.saving(saving_s)], explains, stack=stack, capture=entry.path
    )


def _loop_in(job: Job, loop: str, module: Module) -> tuple[Call, ...]:
    stacks = job.stacks_in(job.tree.select(lambda node: node.action.role is Role.FORWARD, loop))
    inside = [stack for stack in stacks if any(call.function.startswith(f"{module.type}.") for call in stack.own)]
    wastes = hot_lines.wastes(job, job.loops[loop], inside)
    return sampled.blame(wastes[0].stacks if wastes else inside)
