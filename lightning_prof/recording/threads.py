"""Ranges on other threads and in workers. They overlap the training thread's time, so they are totalled separately."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable
from typing import NamedTuple

from lightning_prof import masking, native
from lightning_prof.action_names import TOO_MANY_NAMES
from lightning_prof.recording.nesting import MAX_NAME_CHARS, MAX_NAMES
from lightning_prof.store.state import SideAction, State, ThreadSpan

_MAX_SPANS = 100
_MAX_OPEN = 1000


class _Opened(NamedTuple):
    thread: int
    name: str
    start_ns: int


class OtherThreads:
    def __init__(self, now_ns: Callable[[], int]) -> None:
        self._now_ns = now_ns
        self._lock = native.RLock()
        self._open: collections.deque[_Opened] = collections.deque(maxlen=_MAX_OPEN)
        self._totals: dict[str, SideAction] = {}
        self._latest: collections.deque[ThreadSpan] = collections.deque(maxlen=_MAX_SPANS)

    def begin(self, name: str) -> None:
        with self._lock:
            self._open.append(
                _Opened(native.get_ident(), masking.masked_name(str(name))[:MAX_NAME_CHARS], self._now_ns())
            )

    def end(self, name: str) -> None:
        name = masking.masked_name(str(name))[:MAX_NAME_CHARS]
        now_ns = self._now_ns()
        thread = native.get_ident()
        with self._lock:
            opened = next((each for each in reversed(self._open) if each.thread == thread and each.name == name), None)
            if opened is None:
                return
            self._open.remove(opened)
            duration_ns = now_ns - opened.start_ns
            self.add(SideAction(name, 1, duration_ns, duration_ns))
            name = name if name in self._totals else TOO_MANY_NAMES
            self._latest.append(ThreadSpan(name, threading.current_thread().name, opened.start_ns, duration_ns))

    def add(self, more: SideAction) -> None:
        with self._lock:
            name = more.name if more.name in self._totals or len(self._totals) < MAX_NAMES else TOO_MANY_NAMES
            before = self._totals.get(name) or SideAction(name, 0, 0, 0)
            max_ns = max(before.max_ns or 0, more.max_ns or 0)
            self._totals[name] = SideAction(name, before.calls + more.calls, before.total_ns + more.total_ns, max_ns)

    def totals(self) -> list[SideAction]:
        with self._lock:
            return list(self._totals.values())

    def take_totals(self, limit: int) -> list[SideAction]:
        """Remove and return up to `limit` totals, which then count from zero again."""
        with self._lock:
            return [self._totals.pop(name) for name in list(self._totals)[:limit]]

    def store(self, state: State) -> None:
        with self._lock:
            state.thread_actions = self.totals()
            state.thread_spans = list(self._latest)
