"""Where one rank's memory goes, and which blocks of the model keep it for backward."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from lightning_prof.analysis.units import size
from lightning_prof.store.parts import Part
from lightning_prof.store.state import Footprint, Kept, Limit, Room

_NAMES_OF_LIMITS: dict[Limit, str] = {
    "device": "of the device",
    "cgroup": "that the job's cgroup allows",
    "machine": "of the machine",
    "address space": "of address space that ulimit allows",
}


class MemoryFigures(Struct, frozen=True):
    """Of the GPU if the job trains on one, and else of the host."""

    peak_bytes: int | None = None
    parameters_bytes: int | None = None
    gradients_bytes: int | None = None
    optimizer_bytes: int | None = None
    activations_bytes: int | None = None
    other_bytes: int | None = None  # the rest of the peak
    limit_bytes: int | None = None
    limit: Limit | None = None
    used_bytes: int | None = None  # at the end, by the limit's own count


def figures(part: Part) -> MemoryFigures:
    state = part.state
    room = state.device_room or state.room
    if room is None:  # a run of 0.1.0
        system, _ = part.sample("system")
        return MemoryFigures(peak_bytes=int(system["rss_bytes"].max(initial=0)) or None)
    footprint = state.footprint
    if footprint is None or not footprint.parameters_bytes:
        return MemoryFigures(
            room.peak_bytes, limit_bytes=room.limit_bytes, limit=room.limit, used_bytes=room.used_bytes
        )
    is_in_the_peak = state.device_room is not None or part.settings.device == "cpu"
    return MemoryFigures(
        peak_bytes=room.peak_bytes,
        parameters_bytes=footprint.parameters_bytes,
        gradients_bytes=footprint.gradients_bytes,
        optimizer_bytes=footprint.optimizer_bytes,
        activations_bytes=None if footprint.activations is None else footprint.activations.saved_bytes,
        other_bytes=max(0, room.peak_bytes - sum(parts_of(footprint).values())) if is_in_the_peak else None,
        limit_bytes=room.limit_bytes,
        limit=room.limit,
        used_bytes=room.used_bytes,
    )


def parts_of(footprint: Footprint) -> dict[str, int]:
    """Those that were measured."""
    parts = {
        "parameters": footprint.parameters_bytes,
        "gradients": footprint.gradients_bytes,
        "optimiser state": footprint.optimizer_bytes,
        "activations": None if footprint.activations is None else footprint.activations.saved_bytes,
    }
    return {name: count for name, count in parts.items() if count is not None}


def limit_text(limit: Limit, limit_bytes: int) -> str:
    return f"the {size(limit_bytes)} {_NAMES_OF_LIMITS[limit]}"


def use_text(room: Room) -> str:
    return f"{size(room.used_bytes)} of {limit_text(room.limit, room.limit_bytes)}"


def rolled_up(modules: Sequence[Kept]) -> dict[str, Kept]:
    """Each module and each block around one, with all that is inside it. Its input is that of its first part."""
    blocks: dict[str, Kept] = {}
    for each in modules:
        path = each.module.split(".")
        for depth in range(1, len(path) + 1):
            name = ".".join(path[:depth])
            before = blocks.get(name) or Kept(name, 0, each.input_bytes)
            blocks[name] = before._replace(saved_bytes=before.saved_bytes + each.saved_bytes)
    return blocks


class Checkpointing(NamedTuple):
    blocks: list[str]
    freed_bytes: int


def best_checkpointing(modules: Sequence[Kept]) -> Checkpointing | None:
    """The siblings that free most. Each still keeps its input, and backward holds one of them whole at a time."""
    siblings = collections.defaultdict(list)
    for name, block in rolled_up(modules).items():
        if name and block.saved_bytes > block.input_bytes:
            siblings[name.rpartition(".")[0]].append(block)
    choices = []
    for blocks in siblings.values():
        inner_bytes = [block.saved_bytes - block.input_bytes for block in blocks]
        choices.append(Checkpointing([block.module for block in blocks], sum(inner_bytes) - max(inner_bytes)))
    return max((each for each in choices if each.freed_bytes > 0), key=lambda each: each.freed_bytes, default=None)
