"""What only the variables of Lightning's own frames and its store of metrics can tell."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from types import FrameType

from lightning_prof.hosts.lightning import private_names as names
from lightning_prof.probes.lines.frames import LIGHTNING

_name_of = attrgetter(names.NAME_OF_METRIC)
_is_synced = attrgetter(names.IS_METRIC_SYNCED)
_is_of_rank_zero = attrgetter(names.IS_METRIC_OF_RANK_ZERO)


def batch_in(frames: Sequence[FrameType]) -> object:
    of_loops = [frame for frame in _lightnings(frames) if frame.f_code.co_name in names.HAVE_THE_BATCH]
    return of_loops[0].f_locals.get("batch") if of_loops else None


def metric_in(frames: Sequence[FrameType]) -> str:
    for frame in _lightnings(frames):
        if frame.f_code.co_name in ("update", "compute"):
            owner = frame.f_locals.get("self")
            if type(owner).__name__ == names.METRIC_CLASS:
                return str(_name_of(owner))
    return ""


def synced_metrics(internals: names.Internals) -> list[str]:
    metrics = [metric for store in names.METRICS for metric in list((internals.read(store) or {}).values())]
    return sorted({str(_name_of(metric)) for metric in metrics if _is_synced(metric) and not _is_of_rank_zero(metric)})


def _lightnings(frames: Sequence[FrameType]) -> list[FrameType]:
    """The user's own are left alone: reading a frame's variables changes what `locals()` has returned there."""
    return [frame for frame in frames if str(frame.f_globals.get("__name__")).partition(".")[0] in LIGHTNING]
