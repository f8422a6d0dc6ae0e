"""Read another thread's stack in one piece.

Between two instructions of ours the other thread could run on, and its frames would then describe two moments. Worse,
before Python 3.12 a garbage collection can start inside `sys._current_frames()`, and deadlock or crash there (CPython
issue 106883). So the whole reading is one chain of iterators that are written in C, with the collector switched off
inside it. No instruction runs from its start to its end, and no other thread ever sees the collector off.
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

_DEEPEST = 400
_of_frame = attrgetter("f_code", "f_lasti", "f_globals")

# Three entries for each frame, innermost first. They lie flat, since many tuples would set off the user's collector.
Snapshot = list[Any]


def later(function: Callable[..., Any], *args: Any) -> Iterator[Any]:
    """A call that is made when its result is asked for."""
    return starmap(function, [args])


def take(thread: int, first: Iterable[Any] = ()) -> Snapshot:
    """The thread's stack at the moment when `first` is used up. Empty if the thread has ended."""
    return _read(thread, first, _of_frame)


def live_frames(thread: int) -> list[FrameType]:
    """The frames themselves, innermost first. For a thread that stands still; they keep its variables alive."""
    return _read(thread, (), partial(repeat, times=1))


def _read(thread: int, first: Iterable[Any], of_frame: Callable[[FrameType], Iterable[Any]]) -> list[Any]:
    innermost = map(dict.get, later(sys._current_frames), [thread])
    path: Iterator[Any] = chain(innermost, repeat("f_back"))
    frames = takewhile(bool, accumulate(path, getattr))
    collects, collected = tee(later(gc.isenabled))
    before = chain(first, collects, later(gc.disable))
    after = starmap(gc.enable, compress([()], collected))
    try:
        return list(
            chain(_silently(before), chain.from_iterable(map(of_frame, islice(frames, _DEEPEST))), _silently(after))
        )
    finally:
        list(after)  # used up already, unless the reading failed


def _silently(calls: Iterable[Any]) -> Iterator[Any]:
    return compress(calls, repeat(False))


def frames_in(snapshot: Snapshot) -> Iterator[tuple[CodeType, int, dict[str, Any]]]:
    """Each frame's code, the offset of its instruction, and its globals. Outermost first."""
    return zip(snapshot[-3::-3], snapshot[-2::-3], snapshot[::-3], strict=True)
