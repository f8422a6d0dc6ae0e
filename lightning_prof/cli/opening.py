"""What the reading commands share: choosing a run, and writing a file."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gzip
import os
from collections.abc import Iterator, Sequence
from typing import IO, Any

from lightning_prof.analysis.thresholds import Thresholds
from lightning_prof.analysis.units import plural
from lightning_prof.capture.spec import unknown
from lightning_prof.cli import terminal
from lightning_prof.run import Run, open_run
from lightning_prof.store.reader import find_runs

_MOST_LISTED = 10


def choose(path: str, settings: Sequence[tuple[str, str]] = ()) -> Run:
    chosen, *others = find_runs(path)
    if others:
        lines = [f"Using {chosen}", "Other runs there:", *(f"  {run}" for run in others[:_MOST_LISTED])]
        if len(others) > _MOST_LISTED:
            lines.append(f"  and {len(others) - _MOST_LISTED} more")
        terminal.say("\n".join(lines))
    return open_run(chosen, _thresholds(settings))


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
