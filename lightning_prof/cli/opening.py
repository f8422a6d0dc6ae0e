"""What the reading commands share: choosing a run, and writing a file."""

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
from lightning_prof.traces import finding
from lightning_prof.traces.decoding import NoTrace

_MOST_LISTED = 10
_MUCH_BYTES = 30e6  # which can be a gigabyte unpacked


def choose(path: str, settings: Sequence[tuple[str, str]] = ()) -> Run:
    chosen, *others = find_runs(path)
    if others:
        lines = [f"Using {chosen}", "Other runs there:", *(f"  {run}" for run in others[:_MOST_LISTED])]
        if len(others) > _MOST_LISTED:
            lines.append(f"  and {len(others) - _MOST_LISTED} more")
        terminal.say("\n".join(lines))
    return open_run(chosen, _thresholds(settings))


def choose_run_or_trace(path: str, settings: Sequence[tuple[str, str]], tell: Callable[[str], object]) -> Run | Trace:
    """A folder that has runs means those, since a profiler copies its traces beside them."""
    try:
        return choose(path, settings)
    except NoRun as no_run:
        try:
            return open_trace(path, _thresholds(settings), _Progress(tell).show)
        except NoTrace:
            if finding.is_file(path):
                raise
            raise RunError(f"{no_run} Nor does it have a trace of torch.profiler.") from None


class _Progress:
    """On a terminal each percent. A log gets each tenth, and only for much data."""

    def __init__(self, tell: Callable[[str], object]) -> None:
        self._tell = tell
        self._shown = 0

    def show(self, read_bytes: int, all_bytes: int) -> None:
        percent = 100 * read_bytes // max(all_bytes, 1)
        is_live = terminal.shows_motion()
        if percent >= self._shown + (1 if is_live else 10) and (is_live or all_bytes >= _MUCH_BYTES):
            self._shown = percent
            (self._tell if is_live else terminal.say)(f"Read {percent}% of {size(all_bytes)}")


def newest(path: str, count: int, settings: Sequence[tuple[str, str]] = ()) -> list[Run]:
    """That many runs of the stage that `choose` would open."""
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
    """A file, gzipped by its suffix. If writing fails, what was there before stays."""
    in_place = os.path.exists(path) and not os.path.isfile(path)  # /dev/stdout, or a folder to be refused
    draft = path if in_place else f"{path}.{os.getpid()}.tmp"
    try:
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        open_file: Any = functools.partial(gzip.open, compresslevel=4) if path.endswith(".gz") else open
        with open_file(draft, "wb") if binary else open_file(draft, "wt", encoding="utf-8") as file:
            yield file
        if not in_place:
            os.replace(draft, path)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}") from None
    finally:
        if not in_place and os.path.exists(draft):
            os.remove(draft)
    terminal.say(f"Wrote {path}")
