"""The records in a capture's result.json. The compatibility rules of `state.py` apply here too."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeVar

from msgspec import Struct, field

from lightning_prof.store.format import FORMAT
from lightning_prof.store.state import Activations, CaptureEntry
from lightning_prof.store.trace_figures import TraceFigures

Amount = TypeVar("Amount", int, float)
_MAX_LATEST_CAPTURES = 11


class Operator(Struct):
    name: str
    shapes: str
    count: int = 0
    self_cpu_s: float = 0
    cpu_s: float = 0
    self_device_s: float = 0
    device_s: float = 0
    flops: int = 0
    self_cpu_bytes: int = 0
    cpu_bytes: int = 0
    self_device_bytes: int = 0
    device_bytes: int = 0


class HostWork(Struct):
    """A module's host (CPU) time in one step, with the amount of arithmetic that might explain it."""

    outside_operators_s: float = 0
    # Sums over the operators whose work follows from their FLOPs and the size of their inputs:
    countable_s: float = 0
    countable_flops: int = 0
    countable_elements: int = 0


class Module(Struct):
    name: str
    type: str
    calls: int = 0
    operators: int = 0
    forward_s: float = 0
    backward_s: float = 0
    forward_device_s: float = 0
    backward_device_s: float = 0
    flops: int = 0
    bytes: int = 0
    typical_step: HostWork | None = None
    excess_s: float | None = None  # 0.1.0 stored this conclusion in place of `typical_step`


class ModuleTotals(Struct, frozen=True):
    """A module's self time, summed over traced steps. None is for what no window measured."""

    name: str
    type: str
    steps: int = 0
    calls: int = 0
    forward_s: float = 0
    backward_s: float = 0
    forward_device_s: float | None = None
    backward_device_s: float | None = None
    flops: int | None = None
    bytes: int | None = None
    saved_bytes: int | None = None  # what its own operators keep for backward, in one step
    saved_total_bytes: int | None = None  # with all modules inside it


class Collective(Struct):
    name: str
    count: int = 0
    bytes: int | None = None
    total_s: float = 0


class TraceResult(Struct, kw_only=True):
    """The result of the torch tool."""

    format: int = FORMAT
    operators: list[Operator]
    modules: list[Module]
    collectives: list[Collective]
    step_s: float | None
    backward_s: float
    named_backward_s: float
    row_limit: int
    sort_by: str
    has_device: bool
    has_memory: bool
    has_flops: bool
    figures: TraceFigures | None = None  # only for a trace with a device
    table: str | None = None  # torch's own table, if it was asked for
    # Over this window and all before it in its loop, so that a report on a thousand windows reads one file.
    modules_so_far: list[ModuleTotals] | None = None


class Function(Struct, frozen=True):
    name: str
    calls: int
    self_s: float
    total_s: float


class StepPart(Struct, frozen=True):
    label: str
    steps: tuple[int, int]  # the first and the last
    total_s: float
    functions: list[Function] = field(default_factory=list)


class Stack(NamedTuple):
    frames: list[int]  # indices into the result's frames, outermost first
    self_s: float


class StacksResult(Struct, kw_only=True):
    """The result of the python and sample tools."""

    format: int = FORMAT
    frames: list[str]
    stacks: list[Stack]
    parts: list[StepPart] = field(default_factory=list)
    clock: str = "wall"
    ranges: list[Function] = field(default_factory=list)
    by_action: dict[str, str] | None = None  # AdvancedProfiler's text for each action


class TextResult(Struct, kw_only=True):
    """The result of a tool whose real output is a file for another program."""

    format: int = FORMAT
    text: str


class MemoryResult(Struct, kw_only=True):
    """The result of the memory tool: the backward pass in its window with the most saved activations."""

    format: int = FORMAT
    step: int | None  # None if the window had no backward pass
    activations: Activations
    types: dict[str, str]  # of each module, and of the blocks around them


TensorKind = Literal["parameter", "gradient", "update", "output"]
# The columns of `TensorsResult.rows`. `tensor` is an index into `tensors`, and `not_finite` a count.
TENSOR_COLUMNS = ("step", "tensor", "norm", "mean", "std", "min", "max", "zero_share", "not_finite")


class TensorFacts(NamedTuple):
    name: str
    kind: TensorKind
    elements: int  # when it was first seen
    dimensions: int
    is_shard: bool
    may_die: bool = False  # the output of a module that can clamp all its values to zero


class TensorsResult(Struct, kw_only=True):
    """The result of the tensors tool."""

    format: int = FORMAT
    tensors: list[TensorFacts]
    rows: bytes  # a matrix of little-endian doubles, since JSON has no NaN. Outputs are in the order of their calls
    begins_at_zero: bool = False  # some weight started at zero, as in a fresh adapter, which passes nothing for a while
    has_scaler: bool = False
    first_not_finite: dict[str, list[str]] = field(default_factory=dict)  # by step: outputs, in the order of the calls
    notes: list[str] = field(default_factory=list)


Result = TraceResult | StacksResult | TextResult | MemoryResult | TensorsResult
_TYPE_OF_TOOL: dict[str, type[Result]] = {
    "torch": TraceResult,
    "python": StacksResult,
    "sample": StacksResult,
    "memory": MemoryResult,
    "tensors": TensorsResult,
}


def result_type(tool: str) -> type[Result]:
    return _TYPE_OF_TOOL.get(tool, TextResult)


def first_and_latest(entries: Sequence[CaptureEntry]) -> list[CaptureEntry]:
    """The first and the latest captures of each tool in each loop. Reports read these, and a job caches them."""
    groups = collections.defaultdict(list)
    for index, entry in enumerate(entries):
        groups[entry.tool, entry.loop].append(index)
    chosen = {index for group in groups.values() for index in (group[0], *group[-_MAX_LATEST_CAPTURES:])}
    return [entries[index] for index in sorted(chosen)]


def add_modules(earlier: Sequence[ModuleTotals], window: TraceResult, steps: int) -> list[ModuleTotals]:
    totals = {module.name: module for module in earlier}
    for module in window.modules:
        before = totals.get(module.name) or ModuleTotals(module.name, module.type)
        after = ModuleTotals(
            module.name,
            before.type,
            before.steps + steps,
            before.calls + module.calls,
            before.forward_s + module.forward_s,
            before.backward_s + module.backward_s,
            _add_if(window.has_device, before.forward_device_s, module.forward_device_s),
            _add_if(window.has_device, before.backward_device_s, module.backward_device_s),
            _add_if(window.has_flops, before.flops, module.flops),
            _add_if(window.has_memory, before.bytes, module.bytes),
        )
        totals[module.name] = after
    return list(totals.values())


def _add_if(measured: bool, total: Amount | None, more: Amount) -> Amount | None:
    if not measured:
        return total
    return more if total is None else total + more
