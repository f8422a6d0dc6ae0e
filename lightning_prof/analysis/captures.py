"""Captures' results, put together."""

from __future__ import annotations

from collections.abc import Iterable

from lightning_prof.store.run import Part, Record, RunData

_MOST_READ = 12
_SUMMED = ("calls", "forward_s", "backward_s", "forward_device_s", "backward_device_s", "flops", "bytes")


def results(part: Part, tool: str | None = None) -> list[tuple[Record, Record]]:
    """The first and the latest captures, each with its result."""
    listed = [entry for entry in part.state.get("captures", ()) if tool in (None, entry["tool"])]
    chosen = listed[:1] + listed[1:][1 - _MOST_READ :]
    return [(entry, result) for entry in chosen if (result := part.read_result(entry)) is not None]


def of_first_rank(run: RunData, tool: str | None = None) -> list[tuple[Record, Record]]:
    """The results of the lowest rank that has any."""
    return next(filter(None, (results(part, tool) for part in run.parts)), [])


def windows(parts: Iterable[Part], loop: str) -> list[tuple[int, int, str]]:
    """The first step, the length and the tool of each window that any of these ranks had."""
    listed = (entry for part in parts for entry in part.state.get("captures", ()) if entry["loop"] == loop)
    return sorted({(entry["start"], entry["steps"], entry["tool"]) for entry in listed})


def modules(run: RunData) -> list[Record]:
    """Self time by module, summed over the traced steps of the stage's own loop, or else of any."""
    traced = of_first_rank(run, "torch")
    rows: dict[str, Record] = {}
    for entry, result in [pair for pair in traced if pair[0]["loop"] == run.main_loop] or traced:
        unmeasured = ["forward_device_s", "backward_device_s"] * (not result["has_device"])
        unmeasured += ["flops"] * (not result["has_flops"]) + ["bytes"] * (not result["has_memory"])
        for module in result["modules"]:
            row = rows.setdefault(module["name"], {"name": module["name"], "type": module["type"], "steps": 0})
            row["steps"] += entry["steps"]
            for key in _SUMMED:
                row[key] = row.get(key) if key in unmeasured else (row.get(key) or 0) + module[key]
    return sorted(rows.values(), key=lambda row: -row["forward_s"] - row["backward_s"])
