"""A module whose time is out of proportion to its arithmetic."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_prof.analysis import captures
from lightning_prof.analysis.job import Finding, Job
from lightning_prof.analysis.units import duration, number, plural


def hotspot(job: Job) -> Iterator[Finding]:
    limits, found = job.limits, {}
    for entry, result in captures.results(job.part, "torch"):
        steps = job.loops.get(entry["loop"])
        if steps is None or not result["step_s"] or entry["start"] + entry["steps"] <= steps.warm_up:
            continue
        for module in result["modules"]:
            excess_s, total_s = module["excess_s"], (module["forward_s"] + module["backward_s"]) / entry["steps"]
            if excess_s < max(limits.hotspot_s, limits.hotspot_share * result["step_s"], total_s / 2):
                continue
            # Tracing inflates a step, most of all one of many small operators.
            saving_s = excess_s * min(1, steps.mean(steps.wall_s) / result["step_s"]) * steps.count
            if not job.matters(saving_s) or module["name"] in found:
                continue
            side = "backward" if module["backward_s"] > module["forward_s"] else "forward"
            operators = module["operators"] // entry["steps"]
            flops = f" and {number(module['flops'] / entry['steps'])} FLOPs" if module["flops"] else ""
            evidence = (
                f"{module['name']} ({module['type']}) takes {duration(total_s)} of a {duration(result['step_s'])} "
                f"traced step, mostly in {side}. Its arithmetic ({plural(operators, 'operator')}{flops}) does not "
                "explain that."
            )
            advice = (
                "Replace its Python loop with operators on whole tensors, or torch.compile it."
                if operators > 300
                else f"Look in its {side} for Python work, I/O or a wait. "
                f"{job.python_capture(entry['loop'])} shows the line."
            )
            found[module["name"]] = Finding(
                "hotspot", module["name"], evidence, advice, saving_s, capture=entry["path"]
            )
    yield from found.values()
