"""Terminal output.

Results go to standard output, all else to standard error. Only a terminal gets colour and spinners.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from lightning_prof import logs, masking
from lightning_prof.report.layout import clean

_HEADINGS = ".*Profiler Report|Where the|Steady|Actions|Phases|Ranks|XLA|A step on|Capture:|Beside|What diff|Findings"
_HEADINGS += "|Trace report|Traces|Why it was idle|Steps|Kernels|Arithmetic|Operators|Host time|Collectives|Parts"
_HEADINGS += "|Time  |Trials|Lines to paste|Or leave|Effect on training"
_STYLES = {
    rf"(?m)^(?:{_HEADINGS}).*$": "bold",
    r"(?m)^\d+\. .*$|^B is slower|THIS CHANGES THE NUMERICS|THIS MAY CHANGE WHAT IS TRAINED": "yellow",
    r"Saves\s+about[\s\w.]+?of[\s\w.]+?(?:s|min)\.|Nothing stands out\.|^B is faster|^Tuned: \S+": "green",
    r"[█▏▎▍▌▋▊▉]+": "blue",
    r"(?m)^(?:Note|Run|Warning): ": "dim",
}


def say(message: str) -> None:
    """Print a message to standard error, with secrets masked and control characters escaped."""
    with contextlib.suppress(OSError):  # standard error may be closed
        print("\n".join(map(clean, masking.masked(message).split("\n"))), file=sys.stderr, flush=True)


def flush() -> None:
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.flush()


@contextlib.contextmanager
def tolerate_closed_streams() -> Iterator[None]:
    """Let a command run with a closed standard output or error.

    Python has None for a stream that was closed at start-up, and exits with 120 if it cannot flush one.
    """
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    try:
        yield
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def encodable(text: str) -> str:
    return logs.encodable(text, sys.stdout.encoding or "ascii")


def styled(report: str) -> Any:
    from rich.text import Text

    text = Text(encodable(report))  # as Text, so that names with brackets are not read as markup
    if not os.environ.get("NO_COLOR"):
        for pattern, style in _STYLES.items():
            text.highlight_regex(pattern, style)
    return text


def show(report: str) -> None:
    """Print a report to standard output, in colour on a terminal."""
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        from rich.console import Console

        Console().print(styled(report), soft_wrap=True, end="")
    else:
        sys.stdout.write(encodable(report))
    sys.stdout.flush()


def is_interactive() -> bool:
    return sys.stderr.isatty() and not os.environ.get("NO_COLOR")


@contextlib.contextmanager
def working(message: str, also_in_logs: bool = False) -> Iterator[Callable[[str], object]]:
    """A spinner on a terminal. Yields a function that changes its message."""
    if is_interactive():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status(Text(message)) as status:
            yield lambda update: status.update(Text(update))
        return
    printed = set()

    def set_status(update: str) -> None:
        if (also_in_logs or sys.stderr.isatty()) and update not in printed:
            printed.add(update)
            say(update)

    if also_in_logs:
        set_status(message)
    yield set_status
