"""The module that each operator belongs to. In backward that is the one whose forward made the node."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lightning_prof.store.table import Array
from lightning_prof.traces import names
from lightning_prof.traces.host import Host
from lightning_prof.traces.names import Kind


class ModuleName(NamedTuple):
    name: str  # with the blocks around it, between dots
    type: str


class Modules(NamedTuple):
    names: list[ModuleName]  # the first stands for none
    of_node: Array
    calls: Array


def modules_of(host: Host) -> Modules:
    """From our ranges or Lightning's. A trace without those has the modules' classes, if it has Python's stacks."""
    found = _from_ranges(host) or _from_frames(host)
    if found is None:
        return Modules([ModuleName("", "")], np.zeros(host.tree.none + 1, np.int32), np.zeros(1, np.int64))
    _add_backward(host, found.of_node)
    # DDP starts an all-reduce inside the node that happens to fill a bucket.
    found.of_node[host.tree.nearest(host.named(names.STARTS_A_COLLECTIVE.match)) != host.tree.none] = 0
    return found


def _from_ranges(host: Host) -> Modules | None:
    numbers = {ModuleName("", ""): 0}

    def number(name: str) -> int:
        if not name.startswith(names.MODULE):
            return 0
        kind, _, path = name.removeprefix(names.MODULE).partition(": ")
        return numbers.setdefault(ModuleName(path or kind, kind.rpartition(".")[2]), len(numbers))

    own = host.tree.marks(host.events.by_label(number, np.int32, (Kind.OPERATOR,)))
    if len(numbers) == 1:
        return None
    return Modules(list(numbers), own[host.tree.nearest(own > 0)], np.bincount(own, minlength=len(numbers)))


def _from_frames(host: Host) -> Modules | None:
    """torch numbers the modules of each class, so a frame's name stands for one module."""
    frames = host.frames
    is_module = frames.marks(
        host.events.by_label(lambda name: name.startswith(names.MODULE_FRAME), kinds=(Kind.FRAME,))
    )
    if not is_module.any():
        return None
    module_frame = frames.nearest(is_module)
    calls = np.flatnonzero(is_module)
    found = [ModuleName("", "")]
    number = np.zeros(len(host.events.labels), np.int32)
    # A checkpointed block runs again in backward, without the modules around it. So each is named by its deepest call.
    depths = np.zeros(len(calls), np.int64)
    outer_frames = calls
    while (is_inside := (outer_frames := module_frame[frames.parent[outer_frames]]) != frames.none).any():
        depths += is_inside
    order = np.argsort(-depths, kind="stable")
    chosen = order[np.unique(frames.label[calls[order]], return_index=True)[1]]
    for frame in calls[chosen[np.lexsort((calls[chosen], depths[chosen]))]].tolist():
        name = frames.name(frame).removeprefix(names.MODULE_FRAME)
        outer = found[number[frames.label[module_frame[frames.parent[frame]]]]].name
        number[frames.label[frame]] = len(found)
        found.append(ModuleName(f"{outer}.{name}".lstrip("."), name.rpartition("_")[0] or name))
    of_frame = frames.marks(number)
    tree = host.tree
    of_node = np.append(of_frame[module_frame[frames.at(tree.thread[:-1], tree.start_ns[:-1])]], np.int32(0))
    return Modules(found, of_node, np.bincount(of_frame[calls], minlength=len(found)))


def _add_backward(host: Host, of_node: Array) -> None:
    """A checkpointed block runs again inside backward, where a thread may number its nodes anew: outer nodes first."""
    tree = host.tree
    link = tree.column(host.events.link)
    is_in_backward = host.backward_node != tree.none
    is_forward = (host.kind == Kind.OPERATOR) & (link >= 0) & (link % 2 == 0)
    nodes = np.flatnonzero(host.is_backward_node)
    is_nested = is_in_backward[tree.parent[nodes]]
    for its_nodes, is_its_forward in ((nodes[~is_nested], ~is_in_backward), (nodes[is_nested], is_in_backward)):
        makers = np.flatnonzero(is_forward & is_its_forward)
        _assign(host, of_node, its_nodes, _makers_of(link[its_nodes] // 2, link[makers] // 2, makers, tree.none))
    # With create_graph, what runs in one backward pass makes the nodes of the next.
    orphans = nodes[(of_node[nodes] == 0) & (link[nodes] >= 0)]
    makers = np.flatnonzero(is_forward & is_in_backward)
    if len(orphans) and len(makers):
        _assign(host, of_node, orphans, _makers_of(link[orphans] // 2, link[makers] // 2, makers, tree.none))
    # Accumulating a gradient has no number. The engine runs it straight after the node that made it.
    is_numbered = link[nodes] >= 0
    last_numbered = np.maximum.accumulate(np.where(is_numbered, np.arange(len(nodes)), 0))
    _assign(host, of_node, nodes[~is_numbered], nodes[last_numbered][~is_numbered])


def _makers_of(wanted: Array, numbers: Array, makers: Array, none: int) -> Array:
    """Operators that make no node carry the next node's number too, so the last one to show it is the maker."""
    if not len(makers):
        return np.full(len(wanted), none)
    order = np.argsort(numbers, kind="stable")
    last = order[np.searchsorted(numbers[order], wanted, "right") - 1]
    return np.where(numbers[last] == wanted, makers[last], none)


def _assign(host: Host, of_node: Array, nodes: Array, sources: Array) -> None:
    """Give these backward nodes, and all in them that has no module of its own, the modules of their sources."""
    if not len(nodes):
        return
    given = np.zeros(len(of_node), np.int32)
    given[nodes] = of_node[sources]
    around = host.backward_node
    is_inherited = (of_node == 0) | (of_node == of_node[around])
    np.copyto(of_node, given[around], where=is_inherited & (given[around] > 0))
