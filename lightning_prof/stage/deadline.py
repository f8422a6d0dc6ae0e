"""One timeout that is shared by consecutive waits, such as all those at the end of a stage."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import time
from collections.abc import Callable, Iterable, Iterator

from lightning_prof.probes.lines.hiding import hidden_thread

LIMIT_S = 10.0


class Deadline:
    def __init__(self) -> None:
        self._started_s = time.monotonic()

    def until(self, share: float, min_share: float = 0.1) -> float:
        """The seconds left until this fraction of `LIMIT_S` has passed.

        It is at least `min_share` of the limit even after other waits have overrun, so that a healthy disk is always
        written to.
        """
        return max(self._started_s + share * LIMIT_S - time.monotonic(), min_share * LIMIT_S)


_current: contextvars.ContextVar[Deadline | None] = contextvars.ContextVar("deadline", default=None)


@contextlib.contextmanager
def shared_deadline() -> Iterator[Deadline]:
    """Yield the current deadline. The outermost block starts the clock, and nested blocks share it."""
    deadline = _current.get() or Deadline()
    token = _current.set(deadline)
    try:
        yield deadline
    finally:
        _current.reset(token)


def run_within(seconds: float, jobs: Iterable[Callable[[], object]], threads: int = 1) -> bool:
    """Run jobs on background threads, and return whether all ended in time. Their first error is raised here.

    Not a ThreadPoolExecutor: Python waits for those threads at exit, and a file system can block for ever.
    """
    waiting = collections.deque(jobs)
    errors: list[Exception] = []

    def work() -> None:
        while True:
            try:
                job = waiting.popleft()
            except IndexError:
                return
            try:
                job()
            except Exception as error:
                errors.append(error)

    end_s = time.monotonic() + seconds
    workers = [hidden_thread("files", work) for _ in range(min(threads, len(waiting)))]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(max(0.0, end_s - time.monotonic()))
    waiting.clear()
    if errors:
        raise errors[0]
    return not any(worker.is_alive() for worker in workers)
