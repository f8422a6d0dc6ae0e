"""How the processes of one job find the same run folder."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import time
import uuid
import weakref
from pathlib import Path

import torch.distributed

from lightning_prof.store.folder import Folder
from lightning_prof.store.format import RUNS, part_name, timestamp

WAIT_FOR_RANK_ZERO_S = 5.0


def has_store() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def agree(rank: int, root: str, name: str) -> tuple[str, str]:
    """Rank 0's root and name for the run, through the key-value store. If rank 0 offers none in time, the first's."""
    store = torch.distributed.distributed_c10d._get_default_store()
    # The store outlives a stage, and under torchrun a restart, so each needs a key of its own.
    prefix = f"lightning_prof/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    key = f"{prefix}/run-{store.add(f'{prefix}/stages-of-{rank}', 1)}"
    deadline = time.monotonic() + WAIT_FOR_RANK_ZERO_S
    while rank and not store.check([key]) and time.monotonic() < deadline:
        time.sleep(0.01)
    root, name = json.loads(store.compare_set(key, "", json.dumps([root, name])))
    return root, name


def agree_through_folder(rank: int, root: str, name: str) -> str:
    """Without torch.distributed, as on TPUs: the name of the run of this stage that rank 0 has just begun."""
    stage, deadline = name.partition("-")[0], time.monotonic() + WAIT_FOR_RANK_ZERO_S
    earliest = f"{stage}-{timestamp(time.time_ns() - int(WAIT_FOR_RANK_ZERO_S * 1e9))}"
    runs = Folder.at(root) / RUNS
    while rank and time.monotonic() < deadline:
        for found in sorted(
            (each for each in runs.entries() if each.startswith(stage) and each >= earliest), reverse=True
        ):
            if part_name(rank) not in (runs / found).entries():
                return found
        time.sleep(0.1)
    return name


class Trail:
    """Tells a parent where the processes that it spawned or forked put their run.

    The parent never runs `setup` and hears nothing from a child that raised, so this goes through a temporary file.
    """

    def __init__(self) -> None:
        self._home_pid = os.getpid()
        self._file = Path(tempfile.gettempdir()) / f"lightning-prof-{uuid.uuid4().hex}"
        weakref.finalize(self, _forget, self._file, self._home_pid)

    @property
    def in_child(self) -> bool:
        return os.getpid() != self._home_pid

    def leave(self, folder: str) -> None:
        draft = self._file.with_suffix(f".{os.getpid()}")
        draft.write_text(folder, encoding="utf-8")
        draft.replace(self._file)

    def follow(self) -> str | None:
        try:
            return None if self.in_child else self._file.read_text(encoding="utf-8")
        except OSError:
            return None

    def clear(self) -> None:
        _forget(self._file, self._home_pid)


def _forget(file: Path, home_pid: int) -> None:
    if os.getpid() == home_pid:
        with contextlib.suppress(OSError):
            file.unlink()
