"""Join the many short stages of a script into one run, so that each costs little and there is one report.

A short stage is paused and not finished. The next stage of the same kind with a similar model resumes it.
"""

from __future__ import annotations

import os
import threading
from typing import NamedTuple

import torch

from lightning_prof import logs
from lightning_prof.stage import agreement
from lightning_prof.stage.deadline import shared_deadline
from lightning_prof.stage.stage import Stage
from lightning_prof.weak import WeakObjects

_SHORT_NS = 2_000_000_000  # starting, saving and reporting a stage take some 60 ms
_MAX_PAUSED = 4


class _Paused(NamedTuple):
    stage: Stage
    logger: str
    pid: int


_paused: dict[object, _Paused] = {}
_fitted: WeakObjects[torch.nn.Module] = WeakObjects()
_reporting_at_exit: set[int] = set()  # pids


def take_paused(kind: str, model: torch.nn.Module | None) -> Stage | None:
    found = _paused.pop(_key(kind, model), None)
    return found.stage if found is not None and found.pid == os.getpid() and not found.stage.finished else None


def pause_if_short(stage: Stage, logger: str) -> bool:
    """At a stage's normal end, pause it if it was short. Returns whether it was paused.

    A model's first fit is never joined, so each model of a sweep has its own run.
    """
    model = stage.training.model()
    if model is None or stage.settings.device == "xla" or (stage.world_size > 1 and not agreement.has_store()):
        return False
    is_short = stage.since_resuming_ns < _SHORT_NS and (stage.kind != "fit" or model in _fitted)
    if stage.kind == "fit":
        _fitted.add(model)
    if stage.world_size > 1:
        is_short = agreement.agree(stage.session.rank, "joining", b"%d" % is_short) == b"1"
    if not is_short:
        return False
    key = _key(stage.kind, model)
    if os.getpid() not in _reporting_at_exit:
        threading._register_atexit(_report_all)  # type: ignore[attr-defined]  # it also runs in a spawned process
        _reporting_at_exit.add(os.getpid())
    stage.pause()
    for other in [key] if key in _paused else list(_paused)[: 1 - _MAX_PAUSED]:
        _report(_paused.pop(other))
    _paused[key] = _Paused(stage, logger, os.getpid())
    return True


def _key(kind: str, model: torch.nn.Module | None) -> object:
    if kind == "fit" or model is None:
        return kind, type(model), id(model)
    parameters = (each for each in torch.nn.Module.parameters(model) if not torch.nn.parameter.is_lazy(each))
    return kind, type(model), sum(each.numel() for each in parameters)


def _report_all() -> None:
    while _paused:
        _report(_paused.pop(next(iter(_paused))))


def _report(paused: _Paused) -> None:
    stage = paused.stage
    if paused.pid == os.getpid() and not stage.finished:
        with shared_deadline(), stage.faults.guard("Writing the report"):
            stage.finish()
            if stage.session.rank == 0:
                logs.report(paused.logger, stage.run().summary())
