"""The one boundary between the profiler's own faults and the user's training."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator

_MAX_NOTES = 50


class Faults:
    """Collects what a report must disclose, and warns once for each subject."""

    def __init__(self) -> None:
        self.notes: dict[str, str] = {}

    def note(self, text: str, subject: str | None = None) -> None:
        if len(self.notes) < _MAX_NOTES:
            self.notes.setdefault(subject or text, text)

    def warn(self, text: str, subject: str | None = None) -> None:
        if (subject or text) in self.notes or len(self.notes) >= 2 * _MAX_NOTES:
            return
        self.notes[subject or text] = text
        warn(text)

    def fail(self, component: str, error: Exception) -> None:
        self.warn(f"{component} failed, and training goes on: {type(error).__name__}: {error}", component)

    @contextlib.contextmanager
    def guard(self, component: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(component, error)


def warn(text: str) -> None:
    try:
        warnings.warn(f"lightning_prof: {text}", stacklevel=2)
    except Warning:  # under "-W error" a warning of ours would end the training
        logging.getLogger("lightning_prof").warning(text)
