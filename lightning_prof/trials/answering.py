"""How a trial ends: it reports its outcome and waits to be killed, so that no more of the script runs."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch

from lightning_prof import faults
from lightning_prof.trials.records import Failure, Outcome, TrialSpec

COMPARED_LOSSES = 32
_MAX_REASON_CHARS = 300
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")


def end_trial(spec: TrialSpec, outcome: Outcome | None) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    if outcome is not None:
        spec.write_outcome(outcome)
    while True:
        threading.Event().wait()


def at_the_next_line(call: Callable[[BaseException | None], object]) -> None:
    """Call `call` before the script runs another line, with the exception that it is then handling, if any.

    A released iterator cannot tell `break` from an exception. After an unhandled one, no further line runs.
    """

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        error = sys.exc_info()[1]
        if event == "line" and not isinstance(error, GeneratorExit):  # a wrapper of the loader, such as tqdm, closes
            call(error if isinstance(error, Exception) else None)
        return trace

    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not frame.f_globals.get("__name__", "").startswith(("lightning_prof.", "contextlib")):
            frame.f_trace = trace
    sys.settrace(lambda *_: None)  # without it, no frame is traced


def failure_of(error: BaseException) -> Failure:
    text = " ".join(faults.describe(error).split())
    is_oom = isinstance(error, MemoryError) or any(words in text for words in _OUT_OF_MEMORY)
    return Failure(f"{'out of memory' if is_oom else 'crashed'}: {text[:_MAX_REASON_CHARS]}")


def synchronized_time(device: torch.device) -> float:
    """Synchronize the device, and return `time.perf_counter()`."""
    if device.type in ("cuda", "mps"):
        torch.accelerator.synchronize(device)
    return time.perf_counter()
