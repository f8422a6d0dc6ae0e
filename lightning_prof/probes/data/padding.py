"""How much of a batch of sequences is real: from a mask, from pad ids, or from ignored labels."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Grid = NDArray[Any]  # two dimensions

_IGNORED_LABEL = -100
_NARROWEST = 4  # positions; fewer are columns of a table
_PAD_AMONG_REAL = 0.05  # a pad id may also be the id that ends a text, or an unknown word's
_NAMES_PADDING = re.compile(r"(att(entio)?n|pad(ding)?|input|src)_?masks?\W*$|(^|\W)masks?\W*$", re.IGNORECASE)


class Sequences(NamedTuple):
    lengths: Grid  # of each row, without its padding
    width: int
    source: str  # the tensor that shows the padding, or "" if none does
    has_mask: bool = False


def sequences(grids: Mapping[str, Grid], shapes: Mapping[str, tuple[int, ...]]) -> Sequences | None:
    """The batch's main sequences, or None if it has none. `shapes` are of all its tensors."""
    grids = {name: grid for name, grid in grids.items() if grid.size and max(grid.shape) >= _NARROWEST}
    ids = {name: grid for name, grid in grids.items() if grid.dtype.kind == "i" and not _is_binary(grid)}
    for found in (_from_masks(grids, ids, shapes), _from_pad_ids(ids), _from_labels(ids)):
        if padded := list(found):
            return max(padded, key=_slots)
    whole = [Sequences(np.full(len(grid), grid.shape[1]), grid.shape[1], "") for grid in ids.values()]
    return max((each for each in whole if each.width >= _NARROWEST), key=_slots, default=None)


def _slots(found: Sequences) -> int:
    return len(found.lengths) * found.width


def _is_binary(grid: Grid) -> bool:
    return bool(((grid == 0) | (grid == 1)).all())


def _from_masks(
    grids: Mapping[str, Grid], ids: Mapping[str, Grid], shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[Sequences]:
    for name, grid in grids.items():
        if not _is_binary(grid):
            continue
        is_named = bool(_NAMES_PADDING.search(name))
        has_partner = any(other != name and shape[:2] == shapes[name] for other, shape in shapes.items())
        if not is_named and not (has_partner and re.search(r"\[\d+\]$", name)):
            continue  # such as token_type_ids, or a mask that hides a prompt from the loss
        partners = [each for each in ids.values() if each.shape == grid.shape]
        real = _real_by_mask(grid != 0, name, partners, is_named)
        if real is None:
            continue
        for turned in (real, real.T):
            if _is_one_stretch(turned):
                yield Sequences(turned.sum(1), turned.shape[1], name, has_mask=True)
                break


def _real_by_mask(ones: Grid, name: str, partners: list[Grid], is_named: bool) -> Grid | None:
    """Transformers marks what is real, and torch marks the padding. Where there are ids, padding is all one id."""
    if ones.all() or not ones.any():
        return np.ones_like(ones) if is_named else None
    for real in (ones, ~ones):
        if any(np.ptp(each[~real]) == 0 and np.ptp(each[real]) > 0 for each in partners):
            return real
    if ones[:, 0].all():
        return ones
    if not is_named:
        return None
    return ~ones if "pad" in name.lower() else ones


def _is_one_stretch(real: Grid) -> bool:
    """Whether each row is real from its start, or each up to its end."""
    rises = np.diff(real.astype(np.int8), axis=1)
    return bool(real.any(1).all() and (not (rises > 0).any() or not (rises < 0).any()))


def _from_pad_ids(ids: Mapping[str, Grid]) -> Iterator[Sequences]:
    for name, grid in ids.items():
        if (grid == _IGNORED_LABEL).any():
            continue
        # Padded on the right, on the left, or with time as the first dimension.
        for turned in (grid, grid[:, ::-1], grid.T):
            if (lengths := _before_pad_ids(turned)) is not None:
                yield Sequences(lengths, turned.shape[1], name)
                break


def _before_pad_ids(grid: Grid) -> Grid | None:
    width = grid.shape[1]
    values, counts = np.unique(grid[:, -1], return_counts=True)
    for pad in values[np.argsort(-counts, kind="stable")[:2]]:
        is_pad = grid == pad
        lengths = _up_to_last(~is_pad)
        among_real = is_pad.sum() - (width - lengths).sum()
        is_a_run = 0 < lengths.min() <= width - 3 or (pad == 0 and 0 < lengths.min() < width)
        if width >= _NARROWEST and is_a_run and among_real <= _PAD_AMONG_REAL * lengths.sum():
            return lengths
    return None


def _from_labels(ids: Mapping[str, Grid]) -> Iterator[Sequences]:
    """A prompt's labels are ignored too, and come first. Scattered ones are a masked language model's."""
    for name, grid in ids.items():
        counted = grid != _IGNORED_LABEL
        lengths = _up_to_last(counted)
        is_scattered = (lengths - counted.argmax(1) != counted.sum(1)).any()
        if lengths.min() < grid.shape[1] and not is_scattered:
            yield Sequences(lengths, grid.shape[1], name)


def _up_to_last(real: Grid) -> Grid:
    lengths: Grid = (real.shape[1] - real[:, ::-1].argmax(1)) * real.any(1)
    return lengths
