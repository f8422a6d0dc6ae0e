"""Did a change help? Two runs' steady steps, with an interval for the difference."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator

import numpy as np

from lightning_prof.actions import PHASES, parse
from lightning_prof.analysis.account import Tree, phase_of_node
from lightning_prof.analysis.diagnosis import diagnose
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.steps import Steps
from lightning_prof.analysis.thresholds import Thresholds
from lightning_prof.store.format import RunError
from lightning_prof.store.run import Record, RunData
from lightning_prof.store.table import Array

LEAST_STEPS = 10
_BLOCKS = 10
_T_95 = {5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31, 10: 2.26}  # Student's t for the mean of this many blocks
_CAPPED_STEPS = 2
_WITNESS_SHARE = 0.05
_LEAST_CHANGE = 0.02  # two runs of one job differ by this much, in ways that neither run can show
_NOT_COMPARABLE = ("model", "device", "strategy")


class _Side:
    """One run's steady steps. Each figure is a mean with the half-width of its 95% interval."""

    def __init__(self, run: RunData, label: str) -> None:
        self.steps = steps = Steps(run.lead, run.main_loop)
        rows = steps.steady & (steps.weights == steps.weights.max(initial=1))
        if rows.sum() < LEAST_STEPS:
            raise RunError(f"Run {label} has {rows.sum()} steady {steps.loop} steps; a comparison needs {LEAST_STEPS}.")
        wall_s = steps.wall_s[rows]
        # One pause of the machine must not decide: the two slowest steps count as the third slowest.
        scale = np.minimum(1, np.sort(wall_s)[-1 - _CAPPED_STEPS] / np.maximum(wall_s, 1e-12))[:, None]
        self.step = _mean(wall_s * scale[:, 0])
        samples = steps.rows["samples"][rows]
        self.samples = float(samples.mean()) * run.world_size if samples.min() > 0 else None
        by_phase = steps.rows.self_s(phase_of_node(run.lead), len(PHASES))[rows] * scale
        self.phases = {phase: _mean(column) for phase, column in zip(PHASES, by_phase.T, strict=True) if column.any()}
        tree, columns = Tree(run.lead), collections.defaultdict(list)
        for node, column in zip(steps.by_node[0], (steps.by_node[1][rows] * scale).T, strict=True):
            action = run.lead.nodes[node].action  # by its short name: a callback's state or a strategy may differ
            columns[action.short].append((column, action.name, tree.own_name(node)))
        self.actions = {name: _mean(np.sum([each[0] for each in found], axis=0)) for name, found in columns.items()}
        self.names = {name: found[0][1:] for name, found in columns.items()}
        self.loop_s = Job(run, run.lead, Thresholds()).working_s / steps.count


def _mean(values: Array) -> tuple[float, float]:
    """Neighbouring steps are alike, so the spread is taken between long blocks, and widened if those are alike too."""
    blocks = np.array([block.mean() for block in np.array_split(values, min(_BLOCKS, len(values) // 2))])
    off = blocks - blocks.mean()
    alike = float(np.clip(off[1:] @ off[:-1] / (off @ off), 0, 0.6)) if off @ off > 0 else 0.0
    error = blocks.std(ddof=1) / math.sqrt(len(blocks)) * math.sqrt((1 + alike) / (1 - alike))
    return float(values.mean()), float(_T_95[len(blocks)] * error)


def _machine_factor(a: _Side, b: _Side) -> float:
    """The change that every large action shares with Lightning's own loop, whose code is the same in both runs."""
    witnesses = [(a.phases.get("other", (0, 0))[0], b.phases.get("other", (0, 0))[0])]
    witnesses += [
        (mean_s, b.actions[name][0])
        for name, (mean_s, _) in a.actions.items()
        if name in b.actions and mean_s >= _WITNESS_SHARE * a.step[0]
    ]
    ratios = [after / before if before else 1.0 for before, after in witnesses]
    return min(ratios) if min(ratios) > 1 else max(ratios) if 0 < max(ratios) < 1 else 1.0


def _change(a: tuple[float, float], b: tuple[float, float], machine: float) -> Record:
    ratio, spread = b[0] / a[0], math.exp(math.hypot(a[1] / a[0], b[1] / b[0]))
    low, high = min(ratio, ratio / machine) / spread - 1, max(ratio, ratio / machine) * spread - 1
    verdict = "slower" if low > _LEAST_CHANGE else "faster" if high < -_LEAST_CHANGE else "no clear difference"
    return {"a_s": a[0], "b_s": b[0], "change": ratio - 1, "low": low, "high": high, "verdict": verdict}


def _rows(a: dict[str, tuple[float, float]], b: dict[str, tuple[float, float]]) -> list[Record]:
    rows = []
    for name in a.keys() | b.keys():
        (a_s, a_error), (b_s, b_error) = a.get(name, (0, 0)), b.get(name, (0, 0))
        rows.append(
            {"name": name, "a_s": a_s, "b_s": b_s, "change_s": b_s - a_s, "error_s": math.hypot(a_error, b_error)}
        )
    return sorted(rows, key=lambda row: (-abs(row["change_s"]), row["name"]))


def compare(first: RunData, second: RunData, limits: Thresholds, fail_above: float | None = None) -> Record:
    a, b = _Side(first, "A"), _Side(second, "B")
    machine = _machine_factor(a, b)
    per_step, per_sample = _change(a.step, b.step, machine), None
    if a.samples and b.samples:
        per_sample = _change(
            (a.step[0] / a.samples, a.step[1] / a.samples), (b.step[0] / b.samples, b.step[1] / b.samples), machine
        )
    by_sample = bool(a.samples and b.samples and abs(b.samples / a.samples - 1) > _LEAST_CHANGE)
    deciding = per_sample if per_sample and by_sample else per_step
    actions = _rows(a.actions, b.actions)
    for row in actions:
        row["name"], row["label"] = (b.names | a.names)[row["name"]]
    direction = 1 if per_step["change"] >= 0 else -1
    before, after = ({(each.kind, each.culprit) for each in diagnose(run, limits)} for run in (first, second))
    differences = _differences(first, second)
    return {
        "a": None if first.folder is None else str(first.folder),
        "b": None if second.folder is None else str(second.folder),
        "verdict": deciding["verdict"],
        "decided_by": "per_sample" if by_sample else "per_step",
        "regression": fail_above is not None and deciding["low"] > fail_above,
        "fail_above": fail_above,
        "culprit": None
        if deciding["verdict"] == "no clear difference"
        else max(actions, key=lambda row: direction * row["change_s"])["label"],
        "per_step": per_step,
        "per_sample": per_sample,
        "machine_factor": machine,
        "phases": _rows(a.phases, b.phases),
        "actions": [row for row in actions if parse(row["name"]).kind != "Profiler"],
        "differences": differences,
        "findings_gone": [{"kind": kind, "culprit": culprit} for kind, culprit in sorted(before - after)],
        "findings_new": [{"kind": kind, "culprit": culprit} for kind, culprit in sorted(after - before)],
        "warnings": list(_warnings(first, second, a, b, machine, differences)),
    }


def flat(value: object, prefix: str = "") -> Record:
    """Nested settings as `a.b.c: value`."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = value[0] if len(value) == 1 else dict(enumerate(value))
    if not isinstance(value, dict):
        return {prefix[:-1]: value}
    return {name: leaf for key, inner in value.items() for name, leaf in flat(inner, f"{prefix}{key}.").items()}


def _differences(first: RunData, second: RunData) -> list[Record]:
    a, b = (
        flat(
            {
                **run.lead.settings,
                "stage": run.stage,
                "world_size": run.world_size,
                "versions": run.manifest["versions"],
            }
        )
        for run in (first, second)
    )
    return [{"name": name, "a": a.get(name), "b": b.get(name)} for name in sorted(a | b) if a.get(name) != b.get(name)]


def _warnings(
    first: RunData, second: RunData, a: _Side, b: _Side, machine: float, differences: list[Record]
) -> Iterator[str]:
    for row in differences:
        if row["name"] in (*_NOT_COMPARABLE, "stage", "world_size", "cores"):
            yield f"The runs may not be comparable: {row['name']} is {row['a']} in A and {row['b']} in B."
    if a.samples and b.samples and abs(b.samples / a.samples - 1) > _LEAST_CHANGE:
        yield f"Steps are not comparable ({a.samples:.0f} samples in A, {b.samples:.0f} in B): time per sample decides."
    if first.lead.state["host"] != second.lead.state["host"]:
        yield f"The runs are from different hosts: {first.lead.state['host']} and {second.lead.state['host']}."
    if abs(machine - 1) > 0.05:
        yield (
            f"Everything, Lightning's own loop included, is {abs(machine - 1):.0%} "
            f"{'slower' if machine > 1 else 'faster'} in B. That points to the machine, so the interval allows for it."
        )
    between_s = (b.loop_s - b.step[0]) - (a.loop_s - a.step[0])
    if abs(between_s) > 0.2 * a.loop_s and abs(between_s) * b.steps.count > 1:
        yield (
            f"Outside the steady steps (validation, epoch ends, stalls) B takes {abs(between_s) / a.loop_s:.0%} of A's "
            f"time {'more' if between_s > 0 else 'less'}. The verdict leaves that out; each run's report shows it."
        )
    for label, run in (("A", first), ("B", second)):
        if not run.complete:
            yield f"Run {label} is not complete."
        yield from (f"Run {label}: {note}" for note in sorted(run.lead.damage))
