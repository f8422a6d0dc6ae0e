"""The one boundary between the profiler's own faults and the user's training."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator

from lightning_prof import logs, masking, signals

_MAX_NOTES = 50
_LONGEST_MESSAGE = 20_000


class Refusal(Exception):
    """What the user asked for cannot work here. It ends a job before the job has trained, and never later."""


class Faults:
    """Collects what a report must disclose, and warns once for each subject."""

    def __init__(self) -> None:
        self.notes: dict[str, str] = {}

    def note(self, text: str, subject: str | None = None) -> None:
        if len(self.notes) < _MAX_NOTES and (subject or text) not in self.notes:
            self.notes[subject or text] = masking.masked(text)

    def warn(self, text: str, subject: str | None = None) -> None:
        if (subject or text) in self.notes or len(self.notes) >= 2 * _MAX_NOTES:
            return
        self.notes[subject or text] = masking.masked(text)
        warn(text)

    def fail(self, component: str, error: Exception) -> None:
        """Make a warning of an error that was caught in our code, unless it is the user's own."""
        signals.raise_if_from_a_handler(error)
        self.warn(f"{component} failed, and training goes on: {describe(error)}", component)

    @contextlib.contextmanager
    def guard(self, component: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(component, error)


def warn(text: str) -> None:
    """Never raises: not under "-W error", nor with a closed stream or a broken `showwarning`."""
    message = f"lightning_prof: {masking.masked(text)}"
    try:
        warnings.warn(message, stacklevel=2)
    except Exception as error:
        signals.raise_if_from_a_handler(error)
        logs.write("lightning_prof", logging.WARNING, message)


def describe(error: BaseException) -> str:
    """An error's type and message, even if its `__str__` raises."""
    message = ""
    with signals.suppress(Exception):
        message = str(error)
    return f"{type(error).__name__}: {masking.masked(message[:_LONGEST_MESSAGE])}".rstrip(": ")
