"""Ask torch's flight recorder which collective a rank is at."""

from __future__ import annotations

import json
import math
from typing import Any

import torch

from lightning_prof import torch_private
from lightning_prof.store.state import Collective


def latest_collective(with_entries: bool) -> Collective | None:
    """The collective that this rank is waiting in, or else the last one that it ran.

    Without entries only its sequence number is known, and no device is touched. With them it takes some 50 ms.
    """
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return None
    dumps = [torch_private.DUMP_NCCL_FLIGHT_RECORDER.find(), torch_private.DUMP_FLIGHT_RECORDER.find()]
    found = [from_dump(json.loads(dump(with_entries, False))) for dump in dumps if dump is not None]
    return max(filter(None, found), key=lambda each: each.is_pending, default=None) or _from_sequence()


def from_dump(dump: dict[str, Any]) -> Collective | None:
    if entries := dump.get("entries"):
        return _from_entry(next((each for each in entries if not each["retired"]), entries[-1]))
    groups = [_from_status(status) for status in dump.get("pg_status", {}).values()]
    return max(groups, key=lambda each: each.is_pending, default=None)


def _from_entry(entry: dict[str, Any]) -> Collective:
    group, description = entry["process_group"]
    return Collective(
        number=entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"],
        is_pending=not entry["retired"],
        name=entry["profiling_name"].rpartition(":")[2],
        group="" if description == "default_pg" else group,
        elements=sum(math.prod(shape) for shape in entry["input_sizes"]),
        timeout_s=entry["timeout_ms"] / 1000 or None,
    )


def _from_status(status: dict[str, str]) -> Collective:
    enqueued = int(status["last_enqueued_collective"])
    first_open = max(int(status["last_completed_collective"]), 0) + 1
    return Collective(min(enqueued, first_open), is_pending=enqueued >= first_open)


def _from_sequence() -> Collective | None:
    """The default process group's count of collectives, which is available when the flight recorder is off."""
    if torch.distributed.get_backend() not in ("gloo", "nccl"):
        return None
    return Collective(torch_private.COLLECTIVE_COUNT.of(torch.distributed.group.WORLD)(), is_pending=False)
