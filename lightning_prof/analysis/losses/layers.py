"""Layers that do not learn, from a `tensors` capture: their gradients vanish or explode, or they are dead."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lightning_prof.analysis import captures
from lightning_prof.analysis.finding import Finding
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.losses import tensors
from lightning_prof.analysis.losses.tensors import Grid, TensorWindow
from lightning_prof.analysis.units import listed
from lightning_prof.remedies.records import Edit
from lightning_prof.store.table import Array

# The norms of a healthy model's gradients lie within two or three powers of ten of each other.
_VANISHING_RATIO = 1e-4
_EXPLODING_RMS = 1e3  # the root mean square of one weight's gradient
_EXPLODING_GROWTH = 100  # the factor by which the gradient norm grows over the window
_DEAD_SHARE = 0.99  # the share of zeros in an output; a ReLU usually has half, and up to 0.95 in a trained model
_MIN_LAYERS = 3


class _Fault(NamedTuple):
    name: str
    evidence: str
    advice: str


def applies(job: Job) -> bool:
    return any(tensors.capture_entries(rank_data) for rank_data in job.run.ranks)


def layers(job: Job) -> Iterator[Finding]:
    """Checks the latest training window whose values are still finite. After that, `not_finite` says more."""
    rank_data = captures.first_with_captures(job.run, "tensors")
    trained = [each for each in tensors.windows(rank_data) if each.entry.loop == "train"]
    window = next((each for each in reversed(trained) if _steps(each)), None)
    if window is None:
        return
    first, *later = _steps(window)
    steps = f"In train steps {first} to {later[-1]}" if later else f"In train step {first}"
    fault = _dead(window)
    if fault is None and (norms := _norms(window)) is not None:
        fault = _exploding(norms) or (None if window.result.begins_at_zero else _vanishing(norms))
    if fault is not None:
        rank = rank_data.rank if job.run.world_size > 1 else None
        evidence = f"{steps}, {fault.evidence}"
        remedy = Edit(fault.advice, effect="numerics")
        yield Finding("layers", fault.name, evidence, [remedy], rank=rank, capture=window.entry.path)


def _steps(window: TensorWindow) -> list[int]:
    if not any(facts.kind == "gradient" for facts in window.result.tensors):
        return [] if window.result.first_not_finite else window.grid("output", "zero_share").steps
    norms = _norms(window)
    return [] if norms is None else norms.steps


def _norms(window: TensorWindow) -> Grid | None:
    """The gradient norms of the weights, in the steps in which all are finite.

    Biases are left out, since a bias may rightly get no gradient.
    """
    grid = window.grid("gradient", "norm")
    rows = [row for row, facts in enumerate(grid.tensors) if facts.dimensions >= 2 or facts.is_shard]
    values = grid.values[rows]
    is_measured = grid.is_measured[rows]
    columns = np.flatnonzero((np.isfinite(values) == is_measured).all(axis=0) & is_measured.any(axis=0))
    measured_rows = np.flatnonzero(is_measured[:, columns].any(axis=1))
    if not len(measured_rows):
        return None
    chosen = np.ix_(measured_rows, columns)
    return Grid(
        [grid.tensors[rows[row]] for row in measured_rows],
        [grid.steps[each] for each in columns],
        values[chosen],
        is_measured[chosen],
    )


def _modules(norms: Grid, rows: Array) -> list[str]:
    return list(dict.fromkeys(norms.tensors[row].name.removesuffix(".weight") for row in rows))


def _dead(window: TensorWindow) -> _Fault | None:
    """Finds a layer that turns a dense input into zeros. The previous output in call order stands for its input."""
    grid = window.grid("output", "zero_share")
    lowest = np.where(grid.is_measured, grid.values, np.inf).min(axis=1, initial=np.inf)
    is_zero = (lowest >= _DEAD_SHARE) & (lowest <= 1)
    rows = [
        row
        for row, facts in enumerate(grid.tensors)
        if is_zero[row] and facts.may_die and facts.dimensions >= 2 and not (row and is_zero[row - 1])
    ]
    if window.result.begins_at_zero:  # a block with weights may be zero-initialised on purpose
        names = [facts.name for facts in window.result.tensors]
        rows = [row for row in rows if not any(name.startswith(f"{grid.tensors[row].name}.") for name in names)]
    if not rows:
        return None
    dead = [grid.tensors[row].name for row in rows]
    share = lowest[rows[0]]
    evidence = f"the layer {dead[0]} is dead: {share:.1%} of its output is zero, so next to no gradient gets through."
    if others := [name for name in dead[1:] if not dead[0].startswith(f"{name}.")]:
        evidence += f" Also dead: {listed(others)}."
    advice = (
        "Look at the bias and the initialisation of the layer before it. A ReLU also dies of a learning rate that is "
        "too high; GELU and LeakyReLU do not."
    )
    return _Fault(dead[0], evidence, advice)


def _exploding(norms: Grid) -> _Fault | None:
    elements = np.array([facts.elements for facts in norms.tensors])
    values = np.nanmedian(norms.values, axis=1) / np.sqrt(elements)
    totals = np.sqrt(np.nansum(norms.values**2, axis=0))
    early, late = (np.median(third) for third in (totals[: len(totals) // 3 or 1], totals[-(len(totals) // 3 or 1) :]))
    if late >= _EXPLODING_GROWTH * max(early, 1):
        worst = int(np.nanargmax(norms.values[:, -1]))
        name = norms.tensors[worst].name
        evidence = f"gradients are exploding: their norm grows from {early:.3g} to {late:.3g}, most of it in {name}."
        return _Fault(name, evidence, "Lower the learning rate or warm it up, and clip the gradients.")
    if values.max() >= _EXPLODING_RMS:
        rows = np.argsort(-values)[: (values >= _EXPLODING_RMS).sum()]
        names = _modules(norms, rows)
        evidence = f"gradients are exploding in {listed(names)}: a typical value is up to {values.max():.3g}."
        advice = "Check the scale of the initialisation, of the inputs and of the targets. Add normalisation layers."
        return _Fault(names[0], evidence, advice)
    return None


def _vanishing(norms: Grid) -> _Fault | None:
    """Finds vanishing gradients that reach the first layer. A residual branch with a small gradient is no fault."""
    largest = np.nanmax(norms.values, axis=1)
    is_small = largest < _VANISHING_RATIO * largest.max()
    first_third = is_small[: max(1, len(is_small) // 3)]
    if len(largest) < _MIN_LAYERS or not is_small[0] or (first_third.mean() < 0.5 and not is_small[1]):
        return None
    names = _modules(norms, np.flatnonzero(is_small))
    strongest = norms.tensors[int(largest.argmax())].name
    evidence = (
        f"gradients are vanishing in {listed(names)}: their norm is {largest[0]:.2g} in the first layer, against "
        f"{largest.max():.2g} in {strongest}."
    )
    advice = (
        "Add residual connections or normalisation layers, replace sigmoid and tanh with ReLU or GELU, and match the "
        "initialisation to the activation (kaiming_normal_)."
    )
    return _Fault(names[0], evidence, advice)
