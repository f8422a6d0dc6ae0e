"""Agree on a value across ranks without a collective, which would hang if only one rank entered it."""

from __future__ import annotations

import os
import socket
import time
from typing import Any

import psutil
import torch.distributed

from lightning_prof import native, torch_private
from lightning_prof.stage.deadline import run_within
from lightning_prof.store.folder import Folder
from lightning_prof.store.format import RUNS, rank_folder_name, timestamp

WAIT_FOR_RANK_ZERO_S = 5.0
_ATTEMPT_KEY = "lightning_prof/attempt"
_MAX_CLOCK_SKEW_S = 10


def has_store() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def agree(rank: int, topic: str, offer: bytes) -> bytes:
    """Return rank 0's offer, through torch.distributed's store. If it makes none in time, the first offer wins."""
    store = torch_private.DEFAULT_STORE()
    prefix = f"lightning_prof/{_attempt(store, rank)}/{topic}"
    turn = store.add(f"{prefix}/turns-of-{rank}", 1)
    key = f"{prefix}/{turn}"
    end_s = time.monotonic() + WAIT_FOR_RANK_ZERO_S
    while rank and not store.check([key]) and time.monotonic() < end_s:
        native.sleep(0.01)
    return bytes(store.compare_set(key, "", offer))  # type: ignore[arg-type]


def _attempt(store: Any, rank: int) -> str:
    """A name that all processes of this start of the job share. Under torchrun the store outlives a restart.

    TORCHELASTIC_RESTART_COUNT will not do: each node counts only the failures of its own workers. So the first process
    to find that the stored name is of an earlier start replaces it.
    """
    started_s = psutil.Process().create_time()
    me = f"{socket.gethostname()}-{os.getpid()}"
    new = f"{time.time():.3f}-{me}"
    name: str = store.compare_set(_ATTEMPT_KEY, "", new).decode()
    member = store.compare_set(f"lightning_prof/{name}/rank-{rank}", "", me).decode()
    if member != me or float(name.partition("-")[0]) < started_s - _MAX_CLOCK_SKEW_S:
        name = store.compare_set(_ATTEMPT_KEY, name, new).decode()
        store.set(f"lightning_prof/{name}/rank-{rank}", me)
    return name


def agree_through_folder(rank: int, root: str, name: str) -> str:
    """The name of the run that rank 0 has just begun for this stage, found by listing the folder of runs.

    This is for jobs without torch.distributed, as on TPUs. It falls back to `name`.
    """
    stage = name.partition("-")[0]
    earliest = f"{stage}-{timestamp(time.time_ns() - int(WAIT_FOR_RANK_ZERO_S * 1e9))}"
    end_s = time.monotonic() + WAIT_FOR_RANK_ZERO_S
    runs = Folder.at(root) / RUNS
    found: list[str] = []

    def search() -> None:
        pause_s = 0.1
        while time.monotonic() < end_s:
            recent = [each for each in runs.entries() if each.startswith(stage) and each >= earliest]
            for candidate in sorted(recent, reverse=True):
                if not (runs / candidate / rank_folder_name(rank)).entries():
                    found.append(candidate)
                    return
            native.sleep(pause_s)
            pause_s = min(2 * pause_s, 1.0)  # each poll lists a folder, on every rank

    if rank:
        run_within(WAIT_FOR_RANK_ZERO_S, [search])
    return found[0] if found else name
