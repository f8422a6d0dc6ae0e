"""Read another thread's stack atomically.

Between two of our bytecodes the other thread could take the GIL, and its frames would then describe two moments. Worse,
before Python 3.12 a garbage collection can start inside `sys._current_frames()`, and deadlock or crash there (CPython
issue 106883). So the whole reading is one chain of iterators that are written in C, with the garbage collector
disabled inside it. No bytecode runs from its start to its end, and no other thread ever sees the collector disabled.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, chain, compress, islice, repeat, starmap, takewhile, tee
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

_MAX_DEPTH = 400
_frame_fields = attrgetter("f_code", "f_lasti", "f_globals")

# The code, bytecode offset and globals of each frame, innermost first. The list is flat, since a tuple for each frame
# would trigger garbage collections in the user's job.
Snapshot = list[Any]


def deferred(function: Callable[..., Any], *args: Any) -> Iterator[Any]:
    """An iterator, written in C, that makes this one call when it is consumed."""
    return starmap(function, [args])


def take(thread: int, first: Iterable[Any] = ()) -> Snapshot:
    """The thread's stack, read right after the iterable `first` has been consumed. Empty if the thread has ended."""
    return _read(thread, first, _frame_fields)


def live_frames(thread: int) -> list[FrameType]:
    """The thread's frame objects, innermost first. Only for a thread that is blocked: they keep its locals alive."""
    return _read(thread, (), partial(repeat, times=1))


def _read(thread: int, first: Iterable[Any], extract: Callable[[FrameType], Iterable[Any]]) -> list[Any]:
    innermost = map(dict.get, deferred(sys._current_frames), [thread])
    path: Iterator[Any] = chain(innermost, repeat("f_back"))
    frames = takewhile(bool, accumulate(path, getattr))
    check_gc, gc_was_enabled = tee(deferred(gc.isenabled))
    before = chain(first, check_gc, deferred(gc.disable))
    after = starmap(gc.enable, compress([()], gc_was_enabled))
    try:
        return list(
            chain(_discard(before), chain.from_iterable(map(extract, islice(frames, _MAX_DEPTH))), _discard(after))
        )
    finally:
        list(after)  # consumed already, unless the reading failed


def _discard(calls: Iterable[Any]) -> Iterator[Any]:
    """An iterator that consumes `calls` and yields nothing."""
    return compress(calls, repeat(False))


def frames_in(snapshot: Snapshot) -> Iterator[tuple[CodeType, int, dict[str, Any]]]:
    """Each frame's code, the offset of its instruction, and its globals. Outermost first."""
    return zip(snapshot[-3::-3], snapshot[-2::-3], snapshot[::-3], strict=True)
