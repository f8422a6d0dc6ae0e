"""Means with their 95% intervals."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_prof.store.table import Array

_BLOCKS = 10
_MAX_AUTOCORRELATION = 0.6  # ten blocks cannot show a higher correlation reliably
_T_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)  # by degrees of freedom, from 1


def t_95(freedom: int) -> float:
    """Student's t for an interval that holds 95%."""
    if freedom <= len(_T_95):
        return _T_95[freedom - 1]
    return 1.96 + 2.6 / freedom


class Estimate(NamedTuple):
    value: float = 0.0
    error: float = 0.0  # half of the interval's width

    @classmethod
    def of_series(cls, values: Array, weights: Array) -> Estimate:
        """The weighted mean. Steps are autocorrelated, so its error comes from the means of long blocks of them."""
        count = min(_BLOCKS, len(values) // 2)
        blocks = np.array_split(np.arange(len(values)), count)
        means = np.array([np.average(values[rows], weights=weights[rows]) for rows in blocks])
        off = means - means.mean()
        autocorrelation = (
            float(np.clip(off[1:] @ off[:-1] / (off @ off), 0, _MAX_AUTOCORRELATION)) if off @ off > 0 else 0.0
        )
        error = means.std(ddof=1) / math.sqrt(count) * math.sqrt((1 + autocorrelation) / (1 - autocorrelation))
        return cls(float(np.average(values, weights=weights)), float(t_95(count - 1) * error))

    @classmethod
    def mean_of(cls, estimates: Sequence[Estimate]) -> Estimate:
        errors = (each.error for each in estimates)
        return cls(statistics.fmean(each.value for each in estimates), math.hypot(*errors) / len(estimates))
