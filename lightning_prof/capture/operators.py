"""Sum a torch trace by operator, module and collective, in one pass over its raw events.

torch's own `events()` builds a Python object and a tree for each event, which takes several times as long.
"""

from __future__ import annotations

import collections
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lightning_prof.store.run import Record

ACTION, MODULE, STEP = "[pl][profile]", "[pl][module]", "ProfilerStep#"
_BACKWARD = "autograd::engine::evaluate_function: "
_MAX_OPERATORS = 2000
_COLLECTIVE = re.compile(r"(gloo|nccl|mpi|ucc|xccl):\w")
_ITEM_BYTES = {"double": 8, "long int": 8, "long": 8, "float": 4, "int": 4, "c10::Half": 2, "c10::BFloat16": 2}

# What an operator's arithmetic could explain, set low enough for the slowest CPU. torch counts no FLOPs for the
# operators in _UNKNOWN, though their work outgrows their inputs, and waits for a device are not the module's.
_SLOWEST_FLOPS_PER_NS, _MOST_NS_PER_ELEMENT, _SWARM_OPS_PER_CALL, _SWARM_OP_NS = 0.5, 50, 300, 50_000
_UNKNOWN = re.compile(
    r"attention|conv|rnn|lstm|gru|linalg|fft|ctc|cdist|embedding|upsample|grid_sampler|einsum|bilinear|"
    r"rand|zeros|ones|full|Compiled|_local_scalar|item"
)


@dataclass(slots=True)
class _Operator:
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


@dataclass(slots=True)
class _Module:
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


class _Call:
    __slots__ = (
        "backward",
        "device_ns",
        "end",
        "event",
        "flops",
        "in_op",
        "inner_ns",
        "module",
        "name",
        "row",
        "start",
    )

    def __init__(self, event: Any) -> None:
        self.event, self.name, self.start = event, event.name(), event.start_ns()
        self.end = self.start + event.duration_ns()
        self.inner_ns = self.device_ns = self.flops = 0
        self.module: _Module | None = None
        self.backward = self.in_op = False
        self.row: _Operator


class Digest:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._by_shape = options.get("group_by_input_shapes", False)
        self._operators: dict[tuple[str, str], _Operator] = {}
        self._modules: dict[str, _Module] = {}
        self._collectives: dict[str, Record] = {}
        self._unexplained_ns: list[dict[str, float]] = []  # for each step, by module
        self._step_ns: list[int] = []
        self._backward_ns = self._named_backward_ns = 0
        self._has_device = False
        self._kernel_ns: dict[int, int] = {}
        self._makers: dict[tuple[int, int], _Module | None] = {}
        self._last_backward: _Module | None = None

    def add(self, events: Sequence[Any]) -> None:
        calls = self._host_calls(events)
        calls.sort(key=lambda call: (call.start, -call.end))
        stacks: dict[int, list[_Call]] = collections.defaultdict(list)
        for call in calls:
            if call.name.startswith(STEP):  # close what the last step left, so that it counts for that step
                for stack in stacks.values():
                    self._close_until(stack, call.start)
            thread = call.event.start_thread_id()
            stack = stacks[thread]
            self._close_until(stack, call.start)
            if call.name == "[memory]":
                self._add_memory(call.event, stack)
            else:
                self._open(call, stack, thread)
        for stack in stacks.values():
            self._close_until(stack, math.inf)
        self._kernel_ns, self._makers = {}, {}

    def _host_calls(self, events: Sequence[Any]) -> list[_Call]:
        calls, with_stack = [], self._options.get("with_stack") or self._options.get("export_to_flame_graph")
        for event in events:
            if with_stack and is_python_frame(event):  # frames do not nest with the ranges that they open
                continue
            call = _Call(event)
            if _COLLECTIVE.match(call.name) and event.device_type().name == "CPU":
                self._add_collective(call)
            if call.name == "[memory]" or event.device_type().name == "CPU":
                if call.name == "[memory]" or not event.is_async():
                    calls.append(call)
            elif not is_range(event):
                self._has_device = True
                launcher, row = event.linked_correlation_id(), self._row(call.name, "")
                self._kernel_ns[launcher] = self._kernel_ns.get(launcher, 0) + call.end - call.start
                row.count += 1
                row.device_s = row.self_device_s = row.device_s + (call.end - call.start) / 1e9
        return calls

    def _add_collective(self, call: _Call) -> None:
        row = self._collectives.setdefault(call.name, {"name": call.name, "count": 0, "bytes": None, "total_s": 0.0})
        row["count"] += 1
        row["total_s"] += (call.end - call.start) / 1e9
        for shape, dtype in zip(call.event.shapes(), call.event.dtypes(), strict=False):
            row["bytes"] = (row["bytes"] or 0) + math.prod(shape) * _ITEM_BYTES.get(dtype, 1)

    def _row(self, name: str, shapes: str) -> _Operator:
        return self._operators.get((name, shapes)) or self._operators.setdefault(
            (name, shapes), _Operator(name, shapes)
        )

    def _open(self, call: _Call, stack: list[_Call], thread: int) -> None:
        event, name = call.event, call.name
        if stack:
            parent = stack[-1]
            call.end = min(call.end, parent.end)
            call.module, call.backward, call.in_op = parent.module, parent.backward, parent.in_op or _is_op(parent.name)
        sequence = event.sequence_nr()
        if name.startswith(_BACKWARD):
            # Accumulating a gradient has no number. The engine runs it straight after the node that made it.
            maker = self._makers.get((event.fwd_thread_id(), sequence)) if sequence >= 0 else self._last_backward
            call.module = self._last_backward = maker or call.module
            call.backward, call.in_op = True, False
        elif name.startswith(MODULE):
            kind, _, path = name[len(MODULE) :].partition(": ")
            call.module = self._modules.get(path) or self._modules.setdefault(path, _Module(path, kind.split(".")[-1]))
            call.module.calls += 1
        elif name.startswith(STEP):
            self._unexplained_ns.append(collections.defaultdict(float))
            self._step_ns.append(call.end - call.start)
            name = STEP[:-1] + "*"
        elif sequence >= 0 and not event.fwd_thread_id():
            # Operators that make no node carry the next node's number too, so the last one to show it is the maker.
            self._makers[thread, sequence] = call.module
        call.row = self._row(name, str(event.shapes()) if self._by_shape else "")
        stack.append(call)

    def _close_until(self, stack: list[_Call], time_ns: float) -> None:
        while stack and stack[-1].end <= time_ns:
            call = stack.pop()
            event, row, total_ns = call.event, call.row, call.end - call.start
            self_ns, flops = total_ns - call.inner_ns, event.flops()
            # A call into the CUDA runtime has a number from another series, and links to its operator.
            launches = self._kernel_ns and not event.linked_correlation_id()
            kernel_ns = self._kernel_ns.pop(event.correlation_id(), 0) if launches else 0
            call.device_ns += kernel_ns
            call.flops += flops
            row.count += 1
            row.self_cpu_s += self_ns / 1e9
            row.cpu_s += total_ns / 1e9
            row.self_device_s += kernel_ns / 1e9
            row.device_s += call.device_ns / 1e9
            row.flops += flops
            if stack:
                stack[-1].inner_ns += total_ns
                stack[-1].device_ns += call.device_ns
                stack[-1].flops += call.flops
            if call.backward:
                self._backward_ns += self_ns
                self._named_backward_ns += self_ns if call.module else 0
            if call.module is not None:
                self._charge(call, call.module, self_ns, kernel_ns, flops)

    def _charge(self, call: _Call, module: _Module, self_ns: int, kernel_ns: int, flops: int) -> None:
        module.flops += flops
        if call.backward:
            module.backward_s += self_ns / 1e9
            module.backward_device_s += kernel_ns / 1e9
        else:
            module.forward_s += self_ns / 1e9
            module.forward_device_s += kernel_ns / 1e9
        if call.in_op or not self._unexplained_ns:
            return
        unexplained_ns: float = self_ns
        if _is_op(call.name):
            module.operators += not call.backward  # one call of a recurrent layer has thousands in backward
            elements = sum(math.prod(shape) for shape in call.event.shapes() if shape and isinstance(shape[0], int))
            explained_ns = call.flops / _SLOWEST_FLOPS_PER_NS + elements * _MOST_NS_PER_ELEMENT
            known = elements and not _UNKNOWN.search(call.name)
            unexplained_ns = max(0, call.end - call.start - explained_ns) if known else 0
        self._unexplained_ns[-1][module.name] += unexplained_ns

    def _add_memory(self, event: Any, stack: list[_Call]) -> None:
        size, side = event.nbytes(), "cpu_bytes" if event.device_type().name == "CPU" else "device_bytes"
        for call in stack:
            setattr(call.row, side, getattr(call.row, side) + size)
        if stack:
            setattr(stack[-1].row, f"self_{side}", getattr(stack[-1].row, f"self_{side}") + size)
            if stack[-1].module is not None and size > 0:
                stack[-1].module.bytes += size

    def result(self) -> Record:
        options = self._options
        sort_by = options.get("sort_by_key") or ("cuda_time_total" if self._has_device else "cpu_time_total")
        column = ("self_" if "self" in sort_by else "") + ("cpu" if "cpu" in sort_by else "device")
        column = "count" if sort_by == "count" else column + ("_bytes" if "memory" in sort_by else "_s")
        ranked = sorted(
            self._operators.values(),
            key=lambda row: -getattr(row, column) / (max(row.count, 1) if sort_by.endswith("time") else 1),
        )
        row_limit = options.get("row_limit", 20)
        return {
            "operators": [asdict(row) for row in ranked[: None if row_limit < 0 else max(row_limit, _MAX_OPERATORS)]],
            "modules": [{**asdict(module), "excess_s": self._excess_s(module)} for module in self._modules.values()],
            "collectives": list(self._collectives.values()),
            "step_s": statistics.median(self._step_ns) / 1e9 if self._step_ns else None,
            "backward_s": self._backward_ns / 1e9,
            "named_backward_s": self._named_backward_ns / 1e9,
            "row_limit": row_limit,
            "sort_by": sort_by,
            "has_device": self._has_device,
            "has_memory": bool(options.get("profile_memory")),
            "has_flops": bool(options.get("with_flops")),
        }

    def _excess_s(self, module: _Module) -> float:
        """Host time in a typical step that the module's arithmetic does not explain."""
        if not self._unexplained_ns:
            return 0.0
        total_s = module.forward_s + module.backward_s
        if module.operators > _SWARM_OPS_PER_CALL * module.calls and total_s * 1e9 < _SWARM_OP_NS * module.operators:
            return total_s / len(self._unexplained_ns)  # a Python loop of tiny operators is all overhead
        return statistics.median_low(step.get(module.name, 0.0) for step in self._unexplained_ns) / 1e9


def is_python_frame(event: Any) -> bool:
    return hasattr(event, "is_python_function") and bool(event.is_python_function())


def is_range(event: Any) -> bool:
    if hasattr(event, "is_user_annotation"):
        return bool(event.is_user_annotation())
    return bool(event.name().startswith((ACTION, MODULE, STEP, "Optimizer.", "nccl:")))


def _is_op(name: str) -> bool:
    return ("::" in name and not name.startswith((_BACKWARD, "torch::autograd"))) or "Compiled" in name
