"""Captures' results as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

from lightning_prof.analysis import captures
from lightning_prof.analysis.losses.tensors import TensorWindow
from lightning_prof.analysis.thresholds import Thresholds
from lightning_prof.analysis.units import brief_duration, duration, number, plural, size
from lightning_prof.report import tensor_text, trace_text
from lightning_prof.report.call_tree import CallNode, call_tree
from lightning_prof.report.layout import clean, paragraph, table
from lightning_prof.store.results import (
    Function,
    MemoryResult,
    Module,
    Result,
    StacksResult,
    StepPart,
    TensorsResult,
    TextResult,
    TraceResult,
)
from lightning_prof.store.run_data import RunData
from lightning_prof.store.state import CaptureEntry

T = TypeVar("T")
_LATEST_SHOWN = 3
_MIN_BRANCH_SHARE = 0.02
_MAX_INDENT = 30


def render(run: RunData, thresholds: Thresholds) -> list[str]:
    """The lead rank's first and latest captures, or another rank's if only that one has any."""
    rank_data = captures.first_with_captures(run)
    shown = list(captures.with_results(rank_data, rank_data.captures[:1] + rank_data.captures[1:][-_LATEST_SHOWN:]))
    lines = [line for entry, result in shown for line in ("", *render_one(entry, result, run, thresholds))][1:]
    if more := sum(len(each.captures) for each in run.ranks) - len(shown):
        lines.append(f"{plural(more, 'more capture')}: report --json lists all.")
    return lines


def heading(entry: CaptureEntry, world_size: int) -> str:
    facts = [entry.tool]
    if entry.steps:
        facts.append(f"{entry.loop} steps {entry.start}-{entry.start + entry.steps - 1}")
    if world_size > 1:
        facts.append(f"rank {entry.rank}")
    if entry.when == "slow":
        facts.append("when steps turned slow")
    return f"Capture: {', '.join(facts)}"


def render_one(entry: CaptureEntry, result: Result, run: RunData, thresholds: Thresholds) -> Iterator[str]:
    """The lines for a single capture."""
    yield heading(entry, run.world_size)
    if isinstance(result, TraceResult):
        if result.figures is not None:
            yield from trace_text.render_in_capture(result.figures, run, thresholds)
        yield from _operators(result)
        yield from _modules(result)
        yield from _collectives(result)
    elif isinstance(result, MemoryResult):
        yield from tensor_text.saved(result)
    elif isinstance(result, TensorsResult):
        yield from tensor_text.statistics(TensorWindow(entry, result))
    elif isinstance(result, TextResult):
        yield from paragraph(result.text)
    elif result.by_action is not None:
        for action, text in result.by_action.items():
            yield f"Profile stats for: {clean(action)}" + (f" rank: {entry.rank}" if run.world_size > 1 else "")
            yield from map(clean, text.split("\n"))
            yield ""
    elif entry.tool == "python":
        yield from _functions(result)
    else:
        yield from _call_tree(result)
    if entry.path:
        yield from paragraph(entry.path, "  File: ")


def _limited(rows: Sequence[T], result: TraceResult) -> Sequence[T]:
    return rows if result.row_limit < 0 else rows[: result.row_limit]


def _measured_cells(result: TraceResult, always: list[str], device: list[str], memory: str, flops: str) -> list[str]:
    """The cells of a row, without the columns that this capture did not measure."""
    cells = list(always)
    if result.has_device:
        cells += device
    if result.has_memory:
        cells.append(memory)
    if result.has_flops:
        cells.append(flops)
    return cells


def _operators(result: TraceResult) -> list[str]:
    if result.table is not None:
        return [clean(line) for line in result.table.split("\n")]
    rows = []
    for each in _limited(result.operators, result):
        always = [f"    {each.name}", number(each.count), brief_duration(each.self_cpu_s), brief_duration(each.cpu_s)]
        device = [brief_duration(each.self_device_s), brief_duration(each.device_s)]
        memory = size(each.self_device_bytes if result.has_device else each.self_cpu_bytes)
        rows.append(_measured_cells(result, always, device, memory, number(each.flops or None)))
        if each.shapes not in ("", "[]"):
            rows.append([f"      {each.shapes}"])
    always = ["  Operators", "Calls", "Self CPU", "CPU total"]
    return table(_measured_cells(result, always, ["Self GPU", "GPU total"], "Self Mem", "FLOPs"), rows)


def _modules(result: TraceResult) -> Iterator[str]:
    def weight_s(module: Module) -> float:
        if result.has_device:
            return module.forward_device_s + module.backward_device_s
        return module.forward_s + module.backward_s

    rows = []
    for each in _limited(sorted(result.modules, key=weight_s, reverse=True), result):
        name = f"    {each.name} ({each.type})"
        always = [name, number(each.calls), brief_duration(each.forward_s), brief_duration(each.backward_s)]
        device = [brief_duration(each.forward_device_s), brief_duration(each.backward_device_s)]
        rows.append(_measured_cells(result, always, device, size(each.bytes), number(each.flops or None)))
    if not rows:
        return
    always = ["  Modules (self time)", "Calls", "Forward", "Backward"]
    yield from table(_measured_cells(result, always, ["GPU forward", "GPU backward"], "Allocated", "FLOPs"), rows)
    if result.backward_s:
        yield f"    {result.named_backward_s / result.backward_s:.0%} of backward time is in a named module."


def _collectives(result: TraceResult) -> list[str]:
    rows = [
        [
            f"    {each.name}",
            number(each.count),
            "-" if each.bytes is None else size(each.bytes),
            duration(each.total_s),
        ]
        for each in result.collectives
    ]
    return table(["  Collectives", "Calls", "Bytes", "Time"], rows) if rows else []


def _part_heading(part: StepPart) -> str:
    first, last = part.steps
    steps = f"step {first}" if first == last else f"steps {first}-{last}"
    return f"  {part.label} ({steps}): {duration(part.total_s)}"


def _function_cells(row: Function) -> list[str]:
    return [f"    {row.name}", number(row.calls), brief_duration(row.self_s), brief_duration(row.total_s)]


def _functions(result: StacksResult) -> list[str]:
    rows = []
    for part in result.parts:
        rows += [[_part_heading(part)], *map(_function_cells, part.functions)]
    if result.ranges:
        rows += [["  ranges"], *map(_function_cells, result.ranges)]
    return table([f"  Functions by {result.clock.replace('_', '-')} time", "calls", "self", "total"], rows)


def _call_tree(result: StacksResult) -> list[str]:
    root = call_tree(result)
    rows = []

    def descend(node: CallNode, depth: int) -> None:
        for child in sorted(node.children.values(), key=lambda child: -child.total_s):
            share = child.total_s / root.total_s
            if share >= _MIN_BRANCH_SHARE or child.name.startswith("<record "):
                label = " " * min(depth, _MAX_INDENT) + child.name
                rows.append([label, brief_duration(child.total_s), f"{share:.0%}"])
                descend(child, depth + 1)

    for part in result.parts:
        rows.append([_part_heading(part)])
        if part.label in root.children:
            descend(root.children[part.label], 4)
    return table(["  Call tree", "time", "share"], rows)
