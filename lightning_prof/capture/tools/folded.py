"""A torch trace as folded stacks of Python frames and operators, for flamegraph.pl or speedscope.

torch's own `export_stacks` writes an empty file unless an experimental option is set. Where torch keeps
Python frames out of its events, as 2.9 does, the ranges of actions and modules stand in for them.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any

from lightning_prof.traces.names import ACTION, MODULE, STEP


def folded_stacks(traces: Iterable[Sequence[Any]], on_device: bool) -> str:
    """One line for each stack, with its self time in microseconds."""
    weights_ns: collections.Counter[str] = collections.Counter()
    for events in traces:
        # Ranges open in one Python frame and close in another, so they do not nest with the frames.
        framed = any(map(_is_python_frame, events))
        events = [event for event in events if not (framed and _is_range(event)) and event.name() != "[memory]"]
        kernels_ns: collections.Counter[int] = collections.Counter()
        threads = collections.defaultdict(list)
        for event in events:
            if event.device_type().name != "CPU":
                kernels_ns[event.linked_correlation_id()] += event.duration_ns()
            elif not event.is_async():
                threads[event.start_thread_id()].append(event)
        for calls in threads.values():
            _add_thread(calls, weights_ns, kernels_ns if on_device else None)
    return "".join(f"{path} {ns // 1000}\n" for path, ns in weights_ns.items() if ns >= 1000)


def _add_thread(calls: list[Any], weights_ns: collections.Counter[str], kernels_ns: dict[int, int] | None) -> None:
    stack: list[tuple[str, int]] = []
    for call in sorted(calls, key=lambda call: (call.start_ns(), -call.duration_ns())):
        while stack and stack[-1][1] <= call.start_ns():
            stack.pop()
        name = " ".join(call.name().replace(";", ",").split())
        path = f"{stack[-1][0]};{name}" if stack else name
        if kernels_ns is None:
            weights_ns[path] += call.duration_ns()
            if stack:
                weights_ns[stack[-1][0]] -= call.duration_ns()
        elif not call.linked_correlation_id() and not _is_python_frame(call):
            weights_ns[path] += kernels_ns.pop(call.correlation_id(), 0)
        stack.append((path, call.start_ns() + call.duration_ns()))


def _is_python_frame(event: Any) -> bool:
    return hasattr(event, "is_python_function") and bool(event.is_python_function())


def _is_range(event: Any) -> bool:
    if hasattr(event, "is_user_annotation"):
        return bool(event.is_user_annotation())
    return bool(event.name().startswith((ACTION, MODULE, STEP, "Optimizer.", "nccl:")))
