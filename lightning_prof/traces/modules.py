"""The module that each operator belongs to. In backward it is the module whose forward created the autograd node."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lightning_prof.store.table import Array
from lightning_prof.traces import names
from lightning_prof.traces.host import Host
from lightning_prof.traces.names import Kind


class ModuleName(NamedTuple):
    name: str  # the dotted path, with its parent modules
    type: str


class Modules(NamedTuple):
    names: list[ModuleName]  # entry 0 stands for "no module"
    module_by_node: Array
    calls: Array


def modules_of(host: Host) -> Modules:
    """Assign a module to each node, from our module ranges or Lightning's.

    A trace without such ranges gives the modules' classes, if it has Python stacks.
    """
    modules = _from_ranges(host) or _from_frames(host)
    if modules is None:
        return Modules([ModuleName("", "")], np.zeros(host.tree.none + 1, np.int32), np.zeros(1, np.int64))
    _add_backward(host, modules.module_by_node)
    # DDP starts an all-reduce inside the node that happens to fill a bucket.
    modules.module_by_node[host.tree.nearest(host.named(names.STARTS_A_COLLECTIVE.match)) != host.tree.none] = 0
    return modules


def _from_ranges(host: Host) -> Modules | None:
    numbers = {ModuleName("", ""): 0}

    def number(name: str) -> int:
        if not name.startswith(names.MODULE):
            return 0
        kind, _, path = name.removeprefix(names.MODULE).partition(": ")
        return numbers.setdefault(ModuleName(path or kind, kind.rpartition(".")[2]), len(numbers))

    own = host.tree.per_node(host.events.by_label(number, np.int32, (Kind.OPERATOR,)))
    if len(numbers) == 1:
        return None
    return Modules(list(numbers), own[host.tree.nearest(own > 0)], np.bincount(own, minlength=len(numbers)))


def _from_frames(host: Host) -> Modules | None:
    """Modules from Python frames. torch numbers the instances of each class, so a frame's name identifies one."""
    frames = host.frames
    is_module = frames.per_node(
        host.events.by_label(lambda name: name.startswith(names.MODULE_FRAME), kinds=(Kind.FRAME,))
    )
    if not is_module.any():
        return None
    module_frame = frames.nearest(is_module)
    calls = np.flatnonzero(is_module)
    module_names = [ModuleName("", "")]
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
        outer = module_names[number[frames.label[module_frame[frames.parent[frame]]]]].name
        number[frames.label[frame]] = len(module_names)
        module_names.append(ModuleName(f"{outer}.{name}".lstrip("."), name.rpartition("_")[0] or name))
    module_by_frame = frames.per_node(number)
    tree = host.tree
    module_by_node = np.append(
        module_by_frame[module_frame[frames.at(tree.thread[:-1], tree.start_ns[:-1])]], np.int32(0)
    )
    return Modules(module_names, module_by_node, np.bincount(module_by_frame[calls], minlength=len(module_names)))


def _add_backward(host: Host, module_by_node: Array) -> None:
    """Give each autograd node the module of the forward operator that created it.

    A checkpointed block runs again inside backward, where a thread may restart its sequence numbers, so outer nodes are
    matched first.
    """
    tree = host.tree
    link = tree.column(host.events.link)
    is_in_backward = host.backward_node != tree.none
    is_forward = (host.kind == Kind.OPERATOR) & (link >= 0) & (link % 2 == 0)
    nodes = np.flatnonzero(host.is_backward_node)
    is_nested = is_in_backward[tree.parent[nodes]]
    for backward_nodes, is_candidate in ((nodes[~is_nested], ~is_in_backward), (nodes[is_nested], is_in_backward)):
        creators = np.flatnonzero(is_forward & is_candidate)
        _assign(
            host,
            module_by_node,
            backward_nodes,
            _creators_of(link[backward_nodes] // 2, link[creators] // 2, creators, tree.none),
        )
    # With create_graph, what runs in one backward pass makes the nodes of the next.
    orphans = nodes[(module_by_node[nodes] == 0) & (link[nodes] >= 0)]
    creators = np.flatnonzero(is_forward & is_in_backward)
    if len(orphans) and len(creators):
        _assign(
            host, module_by_node, orphans, _creators_of(link[orphans] // 2, link[creators] // 2, creators, tree.none)
        )
    # Gradient accumulation has no sequence number. The engine runs it right after the node that made the gradient.
    is_numbered = link[nodes] >= 0
    last_numbered = np.maximum.accumulate(np.where(is_numbered, np.arange(len(nodes)), 0))
    _assign(host, module_by_node, nodes[~is_numbered], nodes[last_numbered][~is_numbered])


def _creators_of(wanted: Array, numbers: Array, creators: Array, none: int) -> Array:
    """The forward operator that created each autograd node, matched by sequence number.

    Operators that create no node carry the next node's number too, so the last one with that number is the creator.
    """
    if not len(creators):
        return np.full(len(wanted), none)
    order = np.argsort(numbers, kind="stable")
    last = order[np.searchsorted(numbers[order], wanted, "right") - 1]
    return np.where(numbers[last] == wanted, creators[last], none)


def _assign(host: Host, module_by_node: Array, nodes: Array, sources: Array) -> None:
    """Give these backward nodes, and all in them that has no module of its own, the modules of their sources."""
    if not len(nodes):
        return
    given = np.zeros(len(module_by_node), np.int32)
    given[nodes] = module_by_node[sources]
    around = host.backward_node
    is_inherited = (module_by_node == 0) | (module_by_node == module_by_node[around])
    np.copyto(module_by_node, given[around], where=is_inherited & (given[around] > 0))
