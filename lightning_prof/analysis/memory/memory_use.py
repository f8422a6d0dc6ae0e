"""Where one rank's memory goes, and which blocks of the model save activations for backward."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from lightning_prof.analysis.units import size
from lightning_prof.store.run_data import RankData
from lightning_prof.store.state import Footprint, LimitKind, MemoryLimit, SavedActivations

_LIMIT_DESCRIPTIONS: dict[LimitKind, str] = {
    "device": "of the device",
    "cgroup": "that the job's cgroup allows",
    "machine": "of the machine",
    "address space": "of address space that ulimit allows",
}


class MemoryFigures(Struct, frozen=True):
    """A breakdown of GPU memory if the job trains on a GPU, and otherwise of host memory."""

    peak_bytes: int | None = None
    parameters_bytes: int | None = None
    gradients_bytes: int | None = None
    optimizer_bytes: int | None = None
    activations_bytes: int | None = None
    other_bytes: int | None = None  # the rest of the peak
    limit_bytes: int | None = None
    limit: LimitKind | None = None
    used_bytes: int | None = None  # at the end of the run, as the limit counts it


def figures(rank_data: RankData) -> MemoryFigures:
    state = rank_data.state
    memory_limit = state.device_memory_limit or state.memory_limit
    if memory_limit is None:  # version 0.1.0 did not store it
        system, _ = rank_data.sample("system")
        return MemoryFigures(peak_bytes=int(system["rss_bytes"].max(initial=0)) or None)
    footprint = state.footprint
    if footprint is None or not footprint.parameters_bytes:
        return MemoryFigures(
            memory_limit.peak_bytes,
            limit_bytes=memory_limit.limit_bytes,
            limit=memory_limit.kind,
            used_bytes=memory_limit.used_bytes,
        )
    is_in_the_peak = state.device_memory_limit is not None or rank_data.settings.device == "cpu"
    return MemoryFigures(
        peak_bytes=memory_limit.peak_bytes,
        parameters_bytes=footprint.parameters_bytes,
        gradients_bytes=footprint.gradients_bytes,
        optimizer_bytes=footprint.optimizer_bytes,
        activations_bytes=None if footprint.activations is None else footprint.activations.saved_bytes,
        other_bytes=max(0, memory_limit.peak_bytes - sum(parts_of(footprint).values())) if is_in_the_peak else None,
        limit_bytes=memory_limit.limit_bytes,
        limit=memory_limit.kind,
        used_bytes=memory_limit.used_bytes,
    )


def parts_of(footprint: Footprint) -> dict[str, int]:
    """The bytes of parameters, gradients, optimiser state and activations, omitting any that were not measured."""
    parts = {
        "parameters": footprint.parameters_bytes,
        "gradients": footprint.gradients_bytes,
        "optimiser state": footprint.optimizer_bytes,
        "activations": None if footprint.activations is None else footprint.activations.saved_bytes,
    }
    return {name: count for name, count in parts.items() if count is not None}


def limit_text(limit: LimitKind, limit_bytes: int) -> str:
    return f"the {size(limit_bytes)} {_LIMIT_DESCRIPTIONS[limit]}"


def usage_text(memory_limit: MemoryLimit) -> str:
    return f"{size(memory_limit.used_bytes)} of {limit_text(memory_limit.kind, memory_limit.limit_bytes)}"


def rolled_up(modules: Sequence[SavedActivations]) -> dict[str, SavedActivations]:
    """The saved activations of each module and each enclosing block, including its submodules.

    A block's input is that of its first submodule.
    """
    blocks: dict[str, SavedActivations] = {}
    for each in modules:
        path = each.module.split(".")
        for depth in range(1, len(path) + 1):
            name = ".".join(path[:depth])
            before = blocks.get(name) or SavedActivations(name, 0, each.input_bytes)
            blocks[name] = before._replace(saved_bytes=before.saved_bytes + each.saved_bytes)
    return blocks


class Checkpointing(NamedTuple):
    blocks: list[str]
    freed_bytes: int


def best_checkpointing(modules: Sequence[SavedActivations]) -> Checkpointing | None:
    """The sibling blocks for which activation checkpointing frees the most memory.

    Each block still saves its input, and backward holds all activations of one block at a time.
    """
    siblings = collections.defaultdict(list)
    for name, block in rolled_up(modules).items():
        if name and block.saved_bytes > block.input_bytes:
            siblings[name.rpartition(".")[0]].append(block)
    choices = []
    for blocks in siblings.values():
        inner_bytes = [block.saved_bytes - block.input_bytes for block in blocks]
        choices.append(Checkpointing([block.module for block in blocks], sum(inner_bytes) - max(inner_bytes)))
    return max((each for each in choices if each.freed_bytes > 0), key=lambda each: each.freed_bytes, default=None)
