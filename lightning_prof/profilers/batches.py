"""How many samples a batch holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_prof.store.format import UNMEASURED

_MAX_DEPTH, _MAX_ITEMS = 4, 8


def batch_size(batch: Any, nominal: int | None) -> int:
    """The first dimension of the first tensor. Where that is missing, or is time and not samples, the loader's."""
    try:
        found = batch.shape[0] if type(batch) is Tensor else _leading_size(batch, nominal, _MAX_DEPTH)
    except Exception:  # a batch can be any object of the user's
        found = None
    if found is None or (nominal and found > nominal):
        return nominal or UNMEASURED
    return found


def _leading_size(item: Any, nominal: int | None, depth: int) -> int | None:
    if type(item) is Tensor or not isinstance(item, (list, tuple, Mapping)):
        shape = getattr(item, "shape", None)
        return int(shape[0]) if shape else None
    if not isinstance(item, Mapping) and item and (isinstance(item[0], str) or len(item) == nominal > 2):  # type: ignore[operator]
        return len(item)  # one entry for each sample
    for _, inner in zip(
        range(_MAX_ITEMS if depth else 0), item.values() if isinstance(item, Mapping) else item, strict=False
    ):
        if (found := _leading_size(inner, nominal, depth - 1)) is not None:
            return found
    return None
