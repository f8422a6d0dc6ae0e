"""Keep the profiler's own errors from ending the user's training."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator

from lightning_prof import logs, masking, signals

_MAX_NOTES = 50
_MAX_MESSAGE_CHARS = 20_000


class Refusal(Exception):
    """A requested feature cannot work here. This ends a job only before it has started training."""


class Faults:
    """Collects the notes and warnings that go into the report, and warns once for each subject."""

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
        """Turn an error caught in our code into a warning. One raised by the job's signal handler is re-raised."""
        signals.raise_if_from_a_handler(error)
        self.warn(f"{component} failed, and training goes on: {describe(error)}", component)

    @contextlib.contextmanager
    def guard(self, component: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(component, error)


def warn(text: str) -> None:
    """Issue a warning without raising, even under "-W error", with a closed stream or a broken `showwarning`."""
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
    return f"{type(error).__name__}: {masking.masked(message[:_MAX_MESSAGE_CHARS])}".rstrip(": ")
