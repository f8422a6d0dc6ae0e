"""Read the current batch and metrics from Lightning's stack frames and its result collections."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from types import FrameType

from lightning_prof.hosts.lightning import private_names as names
from lightning_prof.probes.lines.frames import LIGHTNING

_name_of = attrgetter(names.NAME_OF_METRIC)
_is_synced = attrgetter(names.IS_METRIC_SYNCED)
_is_rank_zero_only = attrgetter(names.IS_METRIC_RANK_ZERO_ONLY)


def batch_in(frames: Sequence[FrameType]) -> object:
    loop_frames = [frame for frame in _lightning_frames(frames) if frame.f_code.co_name in names.FUNCTIONS_WITH_BATCH]
    return loop_frames[0].f_locals.get("batch") if loop_frames else None


def metric_in(frames: Sequence[FrameType]) -> str:
    for frame in _lightning_frames(frames):
        if frame.f_code.co_name in ("update", "compute"):
            owner = frame.f_locals.get("self")
            if type(owner).__name__ == names.METRIC_CLASS:
                return str(_name_of(owner))
    return ""


def synced_metrics(internals: names.Internals) -> list[str]:
    metrics = [metric for store in names.METRICS for metric in list((internals.read(store) or {}).values())]
    return sorted(
        {str(_name_of(metric)) for metric in metrics if _is_synced(metric) and not _is_rank_zero_only(metric)}
    )


def _lightning_frames(frames: Sequence[FrameType]) -> list[FrameType]:
    """Only Lightning's frames. Reading a user frame's variables would change what `locals()` has returned there."""
    return [frame for frame in frames if str(frame.f_globals.get("__name__")).partition(".")[0] in LIGHTNING]
