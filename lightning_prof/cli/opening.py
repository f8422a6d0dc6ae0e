"""Helpers of the commands that read runs: choosing a run or trace, and writing an output file."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gzip
import os
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from lightning_prof.analysis.thresholds import Thresholds
from lightning_prof.analysis.units import plural, size
from lightning_prof.capture.spec import unknown
from lightning_prof.cli import terminal
from lightning_prof.run import Run, open_run
from lightning_prof.store.format import NoRun, RunError
from lightning_prof.store.reader import find_runs
from lightning_prof.trace import Trace, open_trace
from lightning_prof.traces import discovery
from lightning_prof.traces.decoding import NoTrace

_MAX_LISTED = 10
_LARGE_INPUT_BYTES = 30e6  # can be a gigabyte after decompression


def choose_run(path: str, settings: Sequence[tuple[str, str]] = ()) -> Run:
    """Open the preferred run below `path`, and list the others on standard error."""
    chosen, *others = find_runs(path)
    if others:
        lines = [f"Using {chosen}", "Other runs there:", *(f"  {run}" for run in others[:_MAX_LISTED])]
        if len(others) > _MAX_LISTED:
            lines.append(f"  and {len(others) - _MAX_LISTED} more")
        terminal.say("\n".join(lines))
    return open_run(chosen, _thresholds(settings))


def choose_run_or_trace(
    path: str, settings: Sequence[tuple[str, str]], set_status: Callable[[str], object]
) -> Run | Trace:
    """Open the run at `path`, or else its traces. Runs come first, since a profiler copies its traces beside them."""
    try:
        return choose_run(path, settings)
    except NoRun as no_run:
        try:
            return open_trace(path, _thresholds(settings), _Progress(set_status).show)
        except NoTrace:
            if discovery.is_file(path):
                raise
            raise RunError(f"{no_run} Nor does it have a trace of torch.profiler.") from None


class _Progress:
    """Reports reading progress: every percent on a terminal; in a log every 10%, and only for large inputs."""

    def __init__(self, set_status: Callable[[str], object]) -> None:
        self._set_status = set_status
        self._shown = 0

    def show(self, read_bytes: int, all_bytes: int) -> None:
        percent = 100 * read_bytes // max(all_bytes, 1)
        is_live = terminal.is_interactive()
        if percent >= self._shown + (1 if is_live else 10) and (is_live or all_bytes >= _LARGE_INPUT_BYTES):
            self._shown = percent
            (self._set_status if is_live else terminal.say)(f"Read {percent}% of {size(all_bytes)}")


def newest_runs(path: str, count: int, settings: Sequence[tuple[str, str]] = ()) -> list[Run]:
    """The newest `count` runs of the stage that `choose_run` would open."""
    runs = [open_run(folder, _thresholds(settings)) for folder in find_runs(path)[:count]]
    runs = [run for run in runs if run.stage == runs[0].stage]
    if len(runs) < count:
        raise ValueError(f"{path} has {plural(len(runs), f'{runs[0].stage} run')}, and --last asks for {count}.")
    return runs


def _thresholds(settings: Sequence[tuple[str, str]]) -> Thresholds:
    values = dataclasses.asdict(Thresholds())
    for name, text in settings:
        if name not in values:
            raise unknown("threshold", name, values)
        try:
            values[name] = type(values[name])(text)
        except ValueError:
            raise ValueError(f"The threshold {name} must be a number like {values[name]}; it is {text!r}.") from None
    return Thresholds(**values)


@contextlib.contextmanager
def writing(path: str, binary: bool = False) -> Iterator[IO[Any]]:
    """Open `path` for writing, gzipped if it ends in `.gz`. If writing fails, the previous file is kept."""
    in_place = os.path.exists(path) and not os.path.isfile(path)  # /dev/stdout, or a folder to be refused
    temporary = path if in_place else f"{path}.{os.getpid()}.tmp"
    try:
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        open_file: Any = functools.partial(gzip.open, compresslevel=4) if path.endswith(".gz") else open
        with open_file(temporary, "wb") if binary else open_file(temporary, "wt", encoding="utf-8") as file:
            yield file
        if not in_place:
            os.replace(temporary, path)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}") from None
    finally:
        if not in_place and os.path.exists(temporary):
            os.remove(temporary)
    terminal.say(f"Wrote {path}")
