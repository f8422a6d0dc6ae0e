"""Did a change help? Two runs' steady steps, with an interval for the difference."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator

import numpy as np

from lightning_prof.actions import PHASES, parse
from lightning_prof.analysis import captures
from lightning_prof.analysis.account import Tree, phase_of_node
from lightning_prof.analysis.diagnosis import diagnose
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.steps import Steps, quantile
from lightning_prof.analysis.thresholds import Thresholds
from lightning_prof.analysis.units import duration
from lightning_prof.store.format import RunError
from lightning_prof.store.run import Record, RunData
from lightning_prof.store.table import Array

LEAST_STEPS = 10
_BLOCKS = 10
_T_95 = {5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31, 10: 2.26}  # Student's t for the mean of this many blocks
_CAPPED_STEPS = 2
_SMALL = 0.05  # of a step
_ALIKE = 0.15  # changes, as logarithms, that differ by less than this are the same change
_STEADY = 0.05  # on a machine whose speed varies less, the plain times decide
_CPU_BOUND = 0.7  # cores; a job that mostly waits does not follow the speed of its CPU
_LEAST_CHANGE = 0.02  # two runs of one job differ by this much, in ways that neither run can show
_NOT_COMPARABLE = ("model", "device", "strategy")


class _Side:
    """One run's steady steps. Each figure is a mean with the half-width of its 95% interval."""

    def __init__(self, run: RunData, label: str) -> None:
        self.steps = steps = Steps(run.lead, run.main_loop)
        rows = steps.steady & (steps.weights == steps.weights.max(initial=1))
        for start, length, _ in captures.windows(run.parts[1:], steps.loop):
            rows &= (steps.index < start) | (steps.index > start + length)  # it waits for that rank, and its writing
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
        self.wall_s = wall_s * scale[:, 0]
        self.action_s = {name: np.sum([each[0] for each in found], axis=0) for name, found in columns.items()}
        self.actions = {name: _mean(seconds) for name, seconds in self.action_s.items()}
        # Small actions of each step are Lightning's own code, or empty hooks.
        self.small_ns = {
            node.action.short: node.self_ns / node.calls
            for index, node in enumerate(run.lead.nodes)
            if tree.loop[index] == steps.loop and node.calls >= steps.count
            if 0 < node.self_ns / node.calls < _SMALL * self.step[0] * 1e9
        }
        system, _ = run.lead.sample("system")
        self.cpu_bound = len(system) < 2 or np.ptp(system["cpu_ns"]) > _CPU_BOUND * np.ptp(system["time_ns"])
        self.names = {name: found[0][1:] for name, found in columns.items()}
        self.loop_s = Job(run, run.lead, Thresholds()).working_s / steps.count


def _mean(values: Array) -> tuple[float, float]:
    """Neighbouring steps are alike, so the spread is taken between long blocks, and widened if those are alike too."""
    blocks = np.array([block.mean() for block in np.array_split(values, min(_BLOCKS, len(values) // 2))])
    off = blocks - blocks.mean()
    alike = float(np.clip(off[1:] @ off[:-1] / (off @ off), 0, 0.6)) if off @ off > 0 else 0.0
    error = blocks.std(ddof=1) / math.sqrt(len(blocks)) * math.sqrt((1 + alike) / (1 - alike))
    return float(values.mean()), float(_T_95[len(blocks)] * error)


def _machine(a: _Side, b: _Side) -> tuple[float, list[str]]:
    """How much slower the machine was in B, and the actions that changed by just that much.

    Most of a step's time has to have changed alike, and Lightning's own loop with it, whose code is the same in both.
    """
    shared = [name for name in a.actions if name in b.actions and min(a.actions[name][0], b.actions[name][0]) > 0]
    small = a.small_ns.keys() & b.small_ns.keys()
    if not (shared and a.cpu_bound and b.cpu_bound and small):
        return 1.0, []
    changes = np.log([b.actions[name][0] / a.actions[name][0] for name in shared])
    common = quantile(changes, np.sqrt([a.actions[name][0] * b.actions[name][0] for name in shared]), 0.5)
    loop = float(np.median([math.log(b.small_ns[name] / a.small_ns[name]) for name in small]))
    followed = common * loop > 0 and abs(loop) >= abs(common) / 2
    if not followed and abs(common - loop) > _ALIKE:
        return 1.0, []
    alike = [name for name, change in zip(shared, changes, strict=True) if abs(change - common) <= _ALIKE]
    return math.exp(common) if followed else 1.0, alike


def _change(a: tuple[float, float], b: tuple[float, float], divisors: tuple[float, float] = (1, 1)) -> Record:
    a_s, b_s = a[0] / divisors[0], b[0] / divisors[1]
    ratio, spread = b_s / a_s, math.exp(math.hypot(a[1] / a[0], b[1] / b[0]))
    low, high = ratio / spread - 1, ratio * spread - 1
    verdict = "slower" if low > _LEAST_CHANGE else "faster" if high < -_LEAST_CHANGE else "no clear difference"
    return {"a_s": a_s, "b_s": b_s, "change": ratio - 1, "low": low, "high": high, "verdict": verdict}


def _at_equal_speed(a: _Side, b: _Side, witnesses: list[str]) -> Record:
    """Each step measured in units of its own unchanged actions, so that the machine's speed cancels out."""
    witness_s = [np.sum([side.action_s[name] for name in witnesses], axis=0) for side in (a, b)]
    sides = []
    for side, seconds in zip((a, b), witness_s, strict=True):
        units = side.wall_s.sum() / seconds.sum()
        error = _mean(side.wall_s - units * seconds)[1] / seconds.mean()
        sides.append((float(units * witness_s[0].mean()), float(error * witness_s[0].mean())))
    return _change(sides[0], sides[1])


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
    samples = (a.samples, b.samples) if a.samples and b.samples else None
    per_step, per_sample = _change(a.step, b.step), samples and _change(a.step, b.step, samples)
    by_sample = samples is not None and abs(samples[1] / samples[0] - 1) > _LEAST_CHANGE
    results = {"per_step": per_step, "per_sample": per_sample, "at_equal_speed": None}
    decided_by = "per_sample" if by_sample else "per_step"
    machine, witnesses = (1.0, []) if by_sample else _machine(a, b)
    wanders = (1 + per_step["high"]) / (1 + per_step["change"]) - 1 > _STEADY
    if witnesses and (wanders or abs(math.log(machine)) > _STEADY):
        decided_by = "at_equal_speed"
        results[decided_by] = _at_equal_speed(a, b, witnesses)
    deciding = results[decided_by] or per_step
    actions = _rows(a.actions, b.actions)
    for row in actions:
        row["name"], row["label"] = (b.names | a.names)[row["name"]]
    direction = 1 if (per_step if by_sample else deciding)["change"] >= 0 else -1
    before, after = ({(each.kind, each.culprit) for each in diagnose(run, limits)} for run in (first, second))
    differences = _differences(first, second)
    return {
        "a": None if first.folder is None else str(first.folder),
        "b": None if second.folder is None else str(second.folder),
        "verdict": deciding["verdict"],
        "decided_by": decided_by,
        "regression": fail_above is not None and deciding["low"] > fail_above,
        "fail_above": fail_above,
        "culprit": None
        if deciding["verdict"] == "no clear difference"
        else max(actions, key=lambda row: direction * (row["b_s"] / machine - row["a_s"]))["label"],
        **results,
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
    if abs(math.log(machine)) > _STEADY:
        yield (
            f"Most of a step, Lightning's own loop included, is {abs(machine - 1):.0%} "
            f"{'slower' if machine > 1 else 'faster'} in B. That points to the machine, so the verdict leaves it out."
        )
    between_s = (b.loop_s - b.step[0]) - (a.loop_s - a.step[0])
    if abs(between_s) > 0.2 * a.loop_s and abs(between_s) * b.steps.count > 1:
        yield (
            f"B spends {duration(abs(between_s) * b.steps.count)} {'more' if between_s > 0 else 'less'} outside the "
            "steady steps (warm-up, validation, epoch ends, stalls). The verdict leaves that out; the reports show it."
        )
    for label, run in (("A", first), ("B", second)):
        if not run.complete:
            yield f"Run {label} is not complete."
        yield from (f"Run {label}: {note}" for note in sorted(run.lead.damage))
