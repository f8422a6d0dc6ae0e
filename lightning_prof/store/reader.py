"""Find run folders and open them."""

from __future__ import annotations

import os
import re
import socket
import time
from collections.abc import Iterator
from functools import partial

from lightning_prof.store.folder import Folder
from lightning_prof.store.format import MANIFEST, RESULT, RUNS, STATE, RunError, parse_json, part_name, timestamp
from lightning_prof.store.run import Part, Record, RunData
from lightning_prof.store.segments import read_table
from lightning_prof.store.table import Table

# A job writes every 3.5 s. The margin covers a slow file system and clocks that differ between machines.
SILENT_AFTER_S = 60
_SEARCH_DEPTH = 6
_RUN_NAME = re.compile(r"([a-z]+)-(\d{8}-\d{6}-\d{6})")
_PART_NAME = re.compile(r"rank-(\d+)")


def find_runs(path: str | os.PathLike[str]) -> list[Folder]:
    """The runs at or below a path. The one to open is first: the newest fit, else the newest run."""
    try:
        top = Folder.at(path)
        if not top.fs.exists(top.path):
            raise RunError(f"{top} does not exist.")
        runs = list(_runs_below(top, _SEARCH_DEPTH))
    except RunError:
        raise
    except (OSError, ImportError, ValueError) as error:
        raise RunError(f"Cannot read {os.fspath(path)}: {error}") from error
    if not runs:
        raise RunError(f"{top} is no run and has none below it. Runs are folders named {RUNS}/<stage>-<time>.")
    return sorted(runs, key=_recency, reverse=True)


def _runs_below(folder: Folder, depth: int) -> Iterator[Folder]:
    entries = folder.entries()
    if any(_PART_NAME.fullmatch(name) for name in entries) and (MANIFEST in entries or _RUN_NAME.match(folder.name)):
        yield folder
    elif depth:
        for name, is_dir in entries.items():
            if is_dir and not name.startswith("."):
                try:
                    yield from _runs_below(folder / name, depth - 1)
                except PermissionError:
                    continue


def _recency(folder: Folder) -> tuple[bool, str]:
    try:
        manifest = parse_json(folder.read(MANIFEST), MANIFEST)
        return manifest["stage"] == "fit", timestamp(manifest["started_unix_ns"])
    except (RunError, OSError, KeyError):
        # A damaged run keeps its place by its name: opening an older one in silence would mislead.
        match = _RUN_NAME.match(folder.name)
        return (match[1] == "fit", match[2]) if match else (False, "")


def read_run(folder: Folder) -> RunData:
    manifest = _read_json(folder, MANIFEST)
    ranks = sorted(int(match[1]) for match in map(_PART_NAME.fullmatch, folder.entries()) if match)
    parts, problems = [], []
    for rank in ranks:
        try:
            parts.append(read_part(folder, rank))
        except RunError as error:
            problems.append(str(error))
    if not parts:
        raise RunError(problems[0] if problems else f"{folder} is damaged: it has no rank's data.")
    return RunData(manifest, parts, folder, problems)


def read_part(run: Folder, rank: int) -> Part:
    folder = run / part_name(rank)
    state = _read_json(folder, STATE)
    damage: set[str] = set()
    try:
        if state["status"] == "running" and not _is_alive(state):
            state["status"] = "died"
        return Part(state, partial(_rows, folder, state, damage), partial(_read_result, run, damage), damage)
    except (KeyError, IndexError, TypeError) as error:
        raise RunError(f"{folder / STATE} is damaged: {error!r}.") from None


def _read_json(folder: Folder, name: str) -> Record:
    try:
        return parse_json(folder.read(name), str(folder / name))
    except FileNotFoundError:
        raise RunError(f"{folder} is damaged or incomplete: {name} is missing.") from None
    except OSError as error:
        raise RunError(f"Cannot read {folder / name}: {error}") from error


def _rows(folder: Folder, state: Record, damage: set[str], name: str) -> Iterator[Table]:
    found = 0
    try:
        for chunk in read_table(folder, name, damage):
            found += len(chunk)
            yield chunk
    except OSError as error:
        damage.add(f"Cannot read the {name} table of {folder.name}: {error}")
    if found < (expected := state["rows"].get(name, 0)):
        damage.add(
            f"{expected - found:,} of {expected:,} rows of the {name} table of {folder.name} are lost. "
            "Totals are whole; figures per step rest on the rows that are left."
        )


def _read_result(run: Folder, damage: set[str], capture: Record) -> Record | None:
    try:
        return _read_json(run / capture["folder"], RESULT)
    except RunError as error:
        damage.add(f"A capture's result is left out. {error}")
        return None


def _is_alive(state: Record) -> bool:
    if state["host"] == socket.gethostname() and state["pid_space"] == pid_space():
        import psutil

        try:
            process = psutil.Process(state["pid"])
            return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - state["pid_started"]) < 60
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            pass
    return bool(time.time_ns() - state["updated_unix_ns"] < SILENT_AFTER_S * 1e9)


def pid_space() -> str:
    """Containers can share a host name and still number their processes apart."""
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""
