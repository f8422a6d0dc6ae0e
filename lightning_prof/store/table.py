"""Rows as numpy columns, and the bounded sample of them that reports are computed from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_prof.store.format import TABLES

Array = NDArray[Any]

SAMPLE_ROWS = 16_384
_FIRST_ROWS = 64
_SLOWEST_ROWS = 128


@dataclass(frozen=True)
class Table:
    """One of `format.TABLES`. List columns lie flat, and the column "sizes" gives each row's share of them."""

    name: str
    columns: dict[str, Array]

    @classmethod
    def of(cls, name: str, **columns: Any) -> Table:
        types = {**TABLES[name], **({"sizes": "int32"} if list_columns(name) else {})}
        return cls(name, {key: np.asarray(columns.get(key, ()), kind.strip("[]")) for key, kind in types.items()})

    @classmethod
    def from_rows(cls, name: str, rows: Sequence[Sequence[int]]) -> Table:
        return cls.of(name, **dict(zip(TABLES[name], zip(*rows, strict=True), strict=False)))

    @classmethod
    def concat(cls, name: str, tables: Iterable[Table]) -> Table:
        parts = [cls.of(name), *tables]
        return cls(name, {key: np.concatenate([part[key] for part in parts]) for key in parts[0].columns})

    def __len__(self) -> int:
        return len(self.columns["step"])

    def __getitem__(self, column: str) -> Array:
        return self.columns[column]

    def where(self, mask: Array) -> Table:
        if mask.all():
            return self
        lists = list_columns(self.name)
        cells = np.repeat(mask, self["sizes"]) if lists else mask
        return Table(self.name, {key: data[cells if key in lists else mask] for key, data in self.columns.items()})

    def by_loop(self) -> Iterator[tuple[int, Array]]:
        """Each loop's index, with the positions of its rows. A table without loops counts as one."""
        loops = self.columns.get("loop", np.zeros(len(self), np.uint8))
        for loop in np.flatnonzero(np.bincount(loops)).tolist():
            yield loop, np.flatnonzero(loops == loop)

    def self_s(self, group_of_node: Array, groups: int) -> Array:
        """Self times in seconds, as a matrix with a row for each step and a column for each group of nodes."""
        cells = np.repeat(np.arange(len(self)) * groups, self["sizes"]) + group_of_node[self["nodes"]]
        return np.bincount(cells, self["self_us"], len(self) * groups).reshape(len(self), groups) / 1e6


def list_columns(name: str) -> list[str]:
    return [key for key, kind in TABLES[name].items() if kind.startswith("[")]


def sample(table: Table) -> tuple[Table, Array]:
    """Sample at most about SAMPLE_ROWS rows a loop. Also returns how many rows each sampled row stands for.

    The choice depends on the rows alone, so sampling as a run goes and sampling its stored table give the same
    result, and all ranks keep the same steps. The first, the last and the slowest rows are always kept.
    """
    weights = np.ones(len(table))
    for _, rows in table.by_loop():
        steps = table["step"][rows]
        bits = (int(steps[-1]) // SAMPLE_ROWS).bit_length()
        if not bits:
            continue
        weights[rows] = np.where(_hash_steps(steps) >> np.uint64(64 - bits) == 0, 2.0**bits, 0.0)
        weights[rows[steps < _FIRST_ROWS]] = weights[rows[-1]] = 1
        if "wall_ns" in table.columns:
            weights[rows[np.argsort(-table["wall_ns"][rows], kind="stable")[:_SLOWEST_ROWS]]] = 1
    return table.where(weights > 0), weights[weights > 0]


def _hash_steps(steps: Array) -> Array:
    # A fixed stride would see work that comes every 2nd or 64th step either always or never.
    mixed = steps.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    result: Array = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return result


def extend_sample(sampled: Table, more: Table) -> Table:
    return sample(Table.concat(sampled.name, [sampled, more]))[0]
