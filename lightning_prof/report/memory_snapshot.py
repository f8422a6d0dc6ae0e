"""A memory capture's CUDA snapshot as torch's viewer takes it: a pickle, which a run folder never holds."""

from __future__ import annotations

import json
import pickle

from lightning_prof.store.format import MEMORY_SNAPSHOT, RunError
from lightning_prof.store.run_data import RunData

_PROTOCOL = 4  # the viewer reads it in JavaScript, and knows no later one


def pickle_for_viewer(run: RunData) -> bytes:
    """The latest memory snapshot of the lowest rank that has one, as a pickle."""
    for rank_data in run.ranks:
        paths = [entry.path for entry in rank_data.captures if entry.path and entry.path.endswith(MEMORY_SNAPSHOT)]
        if paths and run.folder is not None:
            return pickle.dumps(json.loads(run.folder.read(paths[-1])), _PROTOCOL)
    raise RunError('This run has no memory snapshot. Capture("memory") takes one, on CUDA.')
