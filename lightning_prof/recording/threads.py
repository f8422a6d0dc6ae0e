"""Ranges from threads other than the training thread. They run beside the account, so they are kept apart."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator

from lightning_prof.actions import TOO_MANY_NAMES
from lightning_prof.recording.nesting import MAX_NAMES
from lightning_prof.store.run import Record

_KEPT_SPANS = 100


class OtherThreads:
    def __init__(self, now_ns: Callable[[], int]) -> None:
        self._now_ns = now_ns
        self._lock = threading.RLock()
        self._totals: dict[str, tuple[int, int, int]] = {}
        self._latest: collections.deque[tuple[str, str, int, int]] = collections.deque(maxlen=_KEPT_SPANS)

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        start_ns = self._now_ns()
        yield
        duration_ns = self._now_ns() - start_ns
        with self._lock:
            if name not in self._totals and len(self._totals) >= MAX_NAMES:
                name = TOO_MANY_NAMES
            count, total_ns, max_ns = self._totals.get(name, (0, 0, 0))
            self._totals[name] = (count + 1, total_ns + duration_ns, max(max_ns, duration_ns))
            self._latest.append((name, threading.current_thread().name, start_ns, duration_ns))

    def snapshot(self) -> Record:
        with self._lock:
            return {
                "thread_actions": [[name, *totals] for name, totals in self._totals.items()],
                "thread_spans": [list(span) for span in self._latest],
            }
