"""What the direct measurements of the machine say about two sides of a comparison. It never decides anything."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

from lightning_prof.store.run_data import RunData
from lightning_prof.store.state import Machine

_UNEQUAL_SPEED = 1.15  # the reference loop varies by less than this on a quiet machine
_UNEQUAL_SHARE = 0.05  # of the time
_CURE = "Compare several runs a side, taken in turns."


def slowness(a: Sequence[RunData], b: Sequence[RunData]) -> float | None:
    """How many times as long the reference loop took in B."""
    a_ns, b_ns = ([each.reference_loop_ns for each in _records(side) if each.reference_loop_ns] for side in (a, b))
    if not a_ns or not b_ns:
        return None
    return statistics.fmean(b_ns) / statistics.fmean(a_ns)


def warnings(a: Sequence[RunData], b: Sequence[RunData]) -> Iterator[str]:
    factor = slowness(a, b)
    if factor is not None and not 1 / _UNEQUAL_SPEED < factor < _UNEQUAL_SPEED:
        yield (
            f"A fixed reference loop took {abs(factor - 1):.0%} {'longer' if factor > 1 else 'less time'} in B, "
            f"so the machine may account for some of the change. {_CURE}"
        )
    waits = [_share(_records(side), "run_queue_wait_ns") for side in (a, b)]
    if text := _if_unequal(*waits):
        yield f"The training thread waited for a core {text}: other processes, or the job's own, took it. {_CURE}"
    stolen = [_share(_records(side), "stolen_ns") for side in (a, b)]
    if text := _if_unequal(*stolen):
        yield f"The hypervisor took the cores away {text}. {_CURE}"


def _records(runs: Sequence[RunData]) -> list[Machine]:
    return [run.lead.state.machine for run in runs if run.lead.state.machine is not None]


def _share(records: list[Machine], field: str) -> float | None:
    shares = [getattr(each, field) / max(each.observed_ns, 1) for each in records if getattr(each, field) is not None]
    return statistics.fmean(shares) if shares else None


def _if_unequal(a: float | None, b: float | None) -> str | None:
    if a is None or b is None or abs(a - b) < _UNEQUAL_SHARE:
        return None
    return f"for {a:.0%} of the time in A and {b:.0%} in B"
