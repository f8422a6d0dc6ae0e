"""A run as plain data: the JSON report, which the other reports start from too."""

from __future__ import annotations

from lightning_prof.analysis import account, captures, steps
from lightning_prof.analysis.diagnosis import diagnose
from lightning_prof.analysis.thresholds import Thresholds
from lightning_prof.analysis.units import listed
from lightning_prof.store.run import Part, Record, RunData

_DEVICES_WE_TIME = ("cpu", "cuda", "xla", None)


def to_dict(run: RunData, limits: Thresholds) -> Record:
    lead = run.lead
    data = {
        "format": run.manifest["format"],
        "stage": run.stage,
        "complete": run.complete,
        "status": status(run),
        "error": next((part.state["error"] for part in run.parts if part.state["error"]), None),
        "world_size": run.world_size,
        "wall_s": lead.wall_s,
        "path": None if run.folder is None else str(run.folder),
        "steps": {loop: each.figures() for loop, each in steps.of_each_loop(lead).items()},
        "phases": account.phases(lead),
        "actions": account.actions(lead),
        "modules": captures.modules(run),
        "captures": [
            {key: entry[key] for key in ("tool", "rank", "loop", "start", "steps", "path", "when")}
            for part in run.parts
            for entry in part.state.get("captures", ())
        ],
        "ranks": [
            {
                "rank": part.rank,
                "host": part.state["host"],
                "wall_s": part.wall_s,
                "complete": part.complete,
                "status": part.status,
                "phases": account.phases(part),
            }
            for part in run.parts
        ],
        "missing_ranks": run.missing_ranks,
        "findings": [finding.to_dict() for finding in diagnose(run, limits)],
        "system": _system(lead),
        "cuda": _cuda(lead),
        "xla": _xla(lead),
        "settings": lead.settings,
        "versions": run.manifest["versions"],
    }
    data["steps"].setdefault(run.main_loop, {"count": 0, "median_s": None, "p99_s": None})
    return {**data, "notes": notes(run)}


def status(run: RunData) -> str:
    found = {part.status for part in run.parts}
    return next((each for each in ("failed", "interrupted", "running", "died") if each in found), "finished")


def notes(run: RunData) -> list[str]:
    """All that is disclosed. Damage shows only once the tables have been read."""
    found = list(run.notes)
    if run.missing_ranks:
        found.append(f"Missing: rank {listed(run.missing_ranks)} of {run.world_size} left no data that can be read.")
    for state in ("died", "running"):
        ranks = [part.rank for part in run.parts if part.status == state]
        if 0 < len(ranks) < len(run.parts):
            found.append(f"Incomplete: rank {listed(ranks)} {'died' if state == 'died' else 'had not finished'}.")
    for part in run.parts:
        own = [note for note in part.state["notes"] if part is run.lead or note not in run.lead.state["notes"]]
        found += [note if part is run.lead else f"Rank {part.rank}: {note}" for note in own] + sorted(part.damage)
    if (device := run.lead.settings.get("device")) not in _DEVICES_WE_TIME:
        found.append(f"On {device} these are host times: work that the device does later shows where the host waits.")
    return found


def _system(part: Part) -> Record | None:
    rows, _ = part.sample("system")
    if len(rows) < 2 or not (elapsed_ns := int(rows["time_ns"][-1] - rows["time_ns"][0])):
        return None
    on_gpu = rows["gpu_percent"] >= 0

    def gpu_mean(column: str, unit: float) -> float | None:
        known = on_gpu & (rows[column] >= 0)
        return float(rows[column][known].mean()) * unit if known.any() else None

    return {
        "cpu_cores": int(rows["cpu_ns"][-1] - rows["cpu_ns"][0]) / elapsed_ns,
        "peak_rss_bytes": int(rows["rss_bytes"].max()),
        "workers_cpu_cores": int(rows["workers_cpu_ns"][-1]) / elapsed_ns,
        "workers_peak_rss_bytes": int(rows["workers_rss_bytes"].max()),
        "gpu_utilisation": gpu_mean("gpu_percent", 0.01),
        "gpu_watts": gpu_mean("gpu_milliwatts", 0.001),
        "gpu_throttled_share": gpu_mean("gpu_throttled", 1),
    }


def _cuda(part: Part) -> Record | None:
    device, (rows, _) = part.state.get("cuda"), part.sample("cuda")
    if not device:
        return None
    phases: dict[str, Record] = {}
    for figures in device["actions"].values():
        totals = phases.setdefault(figures["phase"], {"host_s": 0.0, "device_s": 0.0, "idle_s": 0.0, "waited_s": 0.0})
        for key in totals:
            totals[key] += figures[key[:-1] + "ns"] / 1e9
    memory = {
        f"{key}_bytes": int(rows[f"{key}_bytes"].max()) if len(rows) else None
        for key in ("allocated", "reserved", "peak")
    }
    return {
        **{key: device[key] for key in ("name", "timed_steps", "skipped_steps", "total_bytes")},
        "phases": phases,
        **memory,
    }


def _xla(part: Part) -> Record | None:
    figures, (rows, weights) = part.state.get("xla"), part.sample("xla")
    if not figures:
        return None
    columns = ("compiles", "executions", "transfers", "fallbacks")
    events = part.state["compiles"]["events"]
    return {
        "per_step": {key: float(rows[key] @ weights / weights.sum()) if len(rows) else None for key in columns},
        "totals": figures["totals"],
        "compiled_at": [[event["loop"], event["step"]] for event in events],
        "fallback_operators": figures["fallbacks"],
        "host_waits_s": {name: ns / 1e9 for name, ns in figures["waits"].items()},
    }
