"""Work out a stage's folder, the same on all ranks."""

from __future__ import annotations

import json
import os
import time
from typing import NamedTuple

from lightning_prof import imports
from lightning_prof.faults import Faults
from lightning_prof.stage import agreement
from lightning_prof.stage.deadline import run_within
from lightning_prof.store.folder import Folder
from lightning_prof.store.format import RUNS, timestamp

_CONNECT_S = 30.0  # generous, since the stage's run is not saved otherwise


class Ranks(NamedTuple):
    rank: int
    world_size: int


def run_folder(
    stage: str, ranks: Ranks, root: str | os.PathLike[str], root_is_default: bool, faults: Faults
) -> Folder | None:
    """The stage's run folder, or None if it cannot be opened.

    Each rank keeps a root that the user chose. A default root, such as a logger's, is replaced by rank 0's.
    """
    own_root = agreed_root = os.fspath(root)
    name = f"{stage}-{timestamp(time.time_ns())}"
    with faults.guard("Agreeing on the run folder"):
        if ranks.world_size > 1 and agreement.has_store():
            agreed_root, name = json.loads(agreement.agree(ranks.rank, "run", json.dumps([own_root, name]).encode()))
        elif ranks.world_size > 1:
            name = agreement.agree_through_folder(ranks.rank, own_root, name)
    with faults.guard("Opening the run folder"):
        return _open(agreed_root if root_is_default else own_root) / RUNS / name
    return None


def _open(url: str) -> Folder:
    """Open a folder with a timeout, since some file systems, such as sftp, connect when they are opened."""
    if "://" not in url:
        return Folder.at(url)
    opened: list[Folder] = []

    def connect() -> None:
        with imports.isolated():  # fsspec imports the store's package now
            opened.append(Folder.at(url))

    if not run_within(_CONNECT_S, [connect]):
        raise TimeoutError(f"its store has not answered in {_CONNECT_S:g} s")
    return opened[0]
