"""Pair each `stop(name)` with its `start(name)`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from lightning_prof.action_names import parse
from lightning_prof.recording.span import Span

Misuse = Callable[[str, str], None]  # gets the problem and how it will be repaired, and may raise instead


class StartedActions:
    """The actions that were begun with `start` and have not been stopped yet."""

    def __init__(self) -> None:
        self._open: dict[str, Span] = {}
        self._enclosing: dict[str, list[Span]] = {}
        self._may_recurse = False

    @contextlib.contextmanager
    def recursion_allowed(self) -> Iterator[None]:
        """Allow starting an action that is already open. A subclass's `profile` calls `start`, and may recurse."""
        self._may_recurse = True
        try:
            yield
        finally:
            self._may_recurse = False

    def start(self, name: str, span: Span, misuse: Misuse) -> None:
        if name in self._open and self._may_recurse:
            self._enclosing.setdefault(name, []).append(self._open[name])
        elif name in self._open:
            misuse(f"Attempted to start {name} which has already started.", "It was stopped first.")
            self._open[name].__exit__(None, None, None)
        self._open[name] = span
        span.__enter__()

    def stop(self, name: str, misuse: Misuse) -> None:
        span = self._open.pop(name, None)
        if span is None:
            misuse(f"Attempting to stop recording an action ({name}) which was never started.", "Ignored.")
            return
        span.__exit__(None, None, None)
        if self._enclosing and (outer := self._enclosing.get(name)):
            self._open[name] = outer.pop()

    def names(self) -> set[str]:
        return set(self._open)

    def drop_framework_actions(self, except_for: set[str]) -> None:
        """Drop the framework's actions that a stage left open, so that the next stage can start them again."""
        self._open = {
            name: span for name, span in self._open.items() if name in except_for or parse(str(name)).is_user_defined
        }
