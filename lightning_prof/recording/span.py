"""The hot path: an action's start and stop each append one integer to an array.

It is the clock's reading plus the event's number shifted above it. One append cannot be torn by a signal, the
collector or another thread. A real step runs with cold caches, so what counts there is the memory that a span touches.
"""

from __future__ import annotations

import array
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, TypeVar, cast

from lightning_prof.native import get_ident
from lightning_prof.recording.observer import Hooks, Observer
from lightning_prof.recording.threads import OtherThreads

Clock = Callable[[], int]
Fold = Callable[[], None]
FindSpan = Callable[[str, "str | None"], "Span"]
F = TypeVar("F", bound=Callable[..., Any])

# Events are told from times by the time of the last fold, which has to be less than 13 days (2**50 ns) back.
TIME_BITS = 50
_FOLD_AFTER_NS = 1 << TIME_BITS - 2
_FOLD_AT_ONCE = 34_000  # events; only code without steps gets this far


def new_events() -> array.array[int]:
    # "L" takes an integer 60 ns faster than "Q", and has 64 bits except on Windows.
    return array.array("L" if array.array("L").itemsize == 8 else "Q")


class Edges(NamedTuple):
    """What entering and leaving a span do. All spans of a kind share them, so they stay in the processor's cache."""

    enter: Callable[..., str]
    leave: Callable[..., None]


class Span:
    """A reusable context manager for one action."""

    __slots__ = ("find", "name", "phase", "start", "stop")

    def __init__(self, find: FindSpan, name: str, phase: str | None, kind: int) -> None:
        self.find = find
        self.name = name
        self.phase = phase
        self.start = (2 * kind) << TIME_BITS
        self.stop = (2 * kind + 1) << TIME_BITS

    def __enter__(self) -> str:
        raise NotImplementedError

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        raise NotImplementedError

    def __call__(self, function: F) -> F:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with self.find(self.name, self.phase):  # not `self`: an observer may have come since
                return function(*args, **kwargs)

        return cast(F, timed)


class _SlotsAsMethods(type):
    """ExitStack calls `type(span).__enter__(span)`, and would get a slot. `with` never looks here."""

    @property
    def __enter__(cls) -> Callable[[Span], str]:
        return lambda span: span.__enter__()

    @property
    def __exit__(cls) -> Callable[..., None]:
        return lambda span, *error: span.__exit__(*error)


class PlainSpan(Span, metaclass=_SlotsAsMethods):
    """`with` finds its two methods in slots, ready bound. That saves a tenth of its cost."""

    __slots__ = ("__enter__", "__exit__")

    def __init__(self, find: FindSpan, name: str, phase: str | None, kind: int, edges: Edges) -> None:
        super().__init__(find, name, phase, kind)
        twin = Span(find, name, phase, kind)  # bound to itself, it would outlive its use where the collector is off
        self.__enter__ = MethodType(edges.enter, twin)  # type: ignore[method-assign]
        self.__exit__ = MethodType(edges.leave, twin)  # type: ignore[method-assign]


def edges_of_any_thread(events: array.array[int], clock: Clock, fold: Fold, folded_at_ns: int) -> Edges:
    """For spans that go into the account whichever thread runs them, as the compiler's pauses do.

    Outside a stage all spans are such, and nothing else folds them in time.
    """
    due_ns = folded_at_ns + _FOLD_AFTER_NS

    def fold_when_due(now_ns: int) -> None:
        nonlocal due_ns
        fold()
        due_ns = now_ns + _FOLD_AFTER_NS

    def enter(span: Span) -> str:
        if (now_ns := clock()) > due_ns:
            fold_when_due(now_ns)
        events.append(now_ns + span.start)
        return span.name

    def leave(span: Span, kind: Any, error: Any, traceback: Any) -> None:
        if (now_ns := clock()) > due_ns:
            fold_when_due(now_ns)
        events.append(now_ns + span.stop)
        if len(events) > _FOLD_AT_ONCE:
            fold()

    return Edges(enter, leave)


def collector_callback(events: array.array[int], clock: Clock, span: Span) -> Callable[..., object]:
    """An entry for `gc.callbacks` that is made of calls into C alone.

    In a Python function there, the handler of a signal that came during the collection would run, and what it raised
    would be dropped. The collector calls `getattr(edges, "start", info)` and then the same with "stop".
    """

    def appending(event: int) -> property:
        return property(functools.partial(next, map(events.append, map(event.__add__, iter(clock, None)))))

    edges = type("Edges", (), {"start": appending(span.start), "stop": appending(span.stop)})
    return functools.partial(getattr, edges())


def unchecked_edges(events: array.array[int], clock: Clock) -> Edges:
    """For the actions that only the loop itself runs, which are most of a step's. It saves 0.5% of a trivial step."""

    def enter(span: Span) -> str:
        events.append(clock() + span.start)
        return span.name

    def leave(span: Span, kind: Any, error: Any, traceback: Any) -> None:
        events.append(clock() + span.stop)

    return Edges(enter, leave)


def edges_of_one_thread(events: array.array[int], clock: Clock, thread: int, others: OtherThreads, fold: Fold) -> Edges:
    """For all other actions, and for ranges.

    Even Lightning's own actions run on other threads, when a checkpoint is saved or a batch is moved there. Those are
    kept beside the account.
    """

    def enter(span: Span) -> str:
        if get_ident() == thread:
            events.append(clock() + span.start)
        else:
            others.begin(span.name)
        return span.name

    def leave(span: Span, kind: Any, error: Any, traceback: Any) -> None:
        if get_ident() == thread:
            events.append(clock() + span.stop)
            if len(events) > _FOLD_AT_ONCE:
                fold()
        else:
            others.end(span.name)

    return Edges(enter, leave)


def _enter_nothing(span: Span) -> str:
    return span.name


def _leave_nothing(span: Span, kind: Any, error: Any, traceback: Any) -> None:
    pass


NO_EDGES = Edges(_enter_nothing, _leave_nothing)


class ObservedSpan(Span):
    """Another span, with one observer's hooks inside it."""

    __slots__ = ("_after", "_any_thread", "_before", "_inner", "_observer", "_on_fault", "_thread", "_tokens")

    def __init__(
        self,
        inner: Span,
        observer: Observer,
        hooks: Hooks,
        thread: int,
        on_fault: Callable[[Observer, Exception], None],
    ) -> None:
        self.find = inner.find
        self.name = inner.name
        self.phase = inner.phase
        self._inner = inner
        self._observer = observer
        self._before, self._after = hooks
        self._thread = thread
        self._any_thread = inner.name in observer.other_threads
        self._on_fault = on_fault
        self._tokens: list[Any] = []

    def __enter__(self) -> str:
        self._inner.__enter__()
        try:
            if get_ident() == self._thread or self._any_thread:
                self._tokens.append(self._before())
        except Exception as error:
            self._on_fault(self._observer, error)
        return self.name

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        try:
            if self._tokens and (get_ident() == self._thread or self._any_thread):
                self._after(self._tokens.pop())
        except Exception as fault:
            self._on_fault(self._observer, fault)
        self._inner.__exit__(None, None, None)
