"""Stacks as a tree, for the text and for the flame graph."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from lightning_prof.analysis.lines.sampled import Stack, callee_name, short_place
from lightning_prof.store.results import StacksResult
from lightning_prof.store.state import Call


@dataclass
class CallNode:
    name: str
    total_s: float = 0.0
    children: dict[str, CallNode] = field(default_factory=dict)


def call_tree(result: StacksResult) -> CallNode:
    root = CallNode("all")
    for stack in result.stacks:
        _add(root, [result.frames[frame] for frame in stack.frames], stack.self_s)
    return root


def from_samples(stacks: Iterable[Stack]) -> CallNode:
    """A call tree of the line sampler's stacks, grouped by phase or, for workers, by loop."""
    root = CallNode("all")
    for stack in stacks:
        _add(root, [stack.loop or stack.phase, *map(_name, stack.calls)], stack.seconds)
    return root


def _name(call: Call) -> str:
    if call.is_own:
        return f"{call.function} {short_place(call.file, call.line)}  {call.source}"
    return callee_name(call)


def _add(root: CallNode, names: list[str], seconds: float) -> None:
    node = root
    node.total_s += seconds
    for name in names:
        node = node.children.setdefault(name, CallNode(name))
        node.total_s += seconds
