"""How a trial ends, whatever runs its fit: it answers, and waits to be killed, so that no more of the script runs."""

from __future__ import annotations

import sys
import threading
import time
from typing import NoReturn

import torch

from lightning_prof import faults
from lightning_prof.tuning.records import Failure, Order, Outcome

COMPARED_LOSSES = 32
_LONGEST_REASON = 300
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")


def end_trial(order: Order, outcome: Outcome | None) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    if outcome is not None:
        order.answer(outcome)
    while True:
        threading.Event().wait()


def failure_of(error: BaseException) -> Failure:
    text = " ".join(faults.describe(error).split())
    is_memory = isinstance(error, MemoryError) or any(words in text for words in _OUT_OF_MEMORY)
    return Failure(f"{'out of memory' if is_memory else 'crashed'}: {text[:_LONGEST_REASON]}")


def when_done(device: torch.device) -> float:
    """The time, once the device has finished what it was given."""
    if device.type in ("cuda", "mps"):
        torch.accelerator.synchronize(device)
    return time.perf_counter()
