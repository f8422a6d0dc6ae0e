"""`Capture`: plain data, validated at construction. It imports no torch, so that the CLI can build one."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args

from lightning_prof.actions import WORKING_LOOPS
from lightning_prof.capture import portable
from lightning_prof.faults import Refusal
from lightning_prof.store.results import TensorKind

C = TypeVar("C", bound=type)
SORT_KEYS = (
    *(f"{own}{device}_time_total" for own in ("", "self_") for device in ("cpu", "cuda", "device")),
    *(f"{own}{device}_memory_usage" for own in ("", "self_") for device in ("cpu", "cuda", "device")),
    *("cpu_time", "cuda_time", "device_time", "count"),
)
# Each tool's options: a type, or the choices. Only these may come from a file or a request.
PLAIN_OPTIONS: dict[str, dict[str, type | tuple[str, ...]]] = {
    "torch": {
        "record_shapes": bool,
        "profile_memory": bool,
        "with_stack": bool,
        "with_flops": bool,
        "with_modules": bool,
        "record_module_names": bool,
        "group_by_input_shapes": bool,
        "export_to_chrome": bool,
        "export_to_flame_graph": bool,
        "metric": ("self_cpu_time_total", "self_cuda_time_total", "self_device_time_total"),
        "row_limit": int,
        "sort_by_key": SORT_KEYS,
        "activities": list,
        "max_events": int,
    },
    "python": {"clock": ("wall", "cpu", "off_cpu"), "row_limit": int},
    "sample": {"interval_s": float},
    "memory": {},
    "tensors": {"names": list, "kinds": list},
    "nvtx": {"record_shapes": bool},
    "xla": {},
}
_OBJECT_OPTIONS: dict[str, Any] = {
    "on_trace_ready": Callable,
    "custom_trace_id_callback": Callable,
    "table_kwargs": Mapping,
    "experimental_config": object,
    "execution_trace_observer": object,
    "post_processing_timeout_s": float,
    "acc_events": bool,
}
_OPTION_MINIMUMS = {"interval_s": 1e-6, "row_limit": -1, "max_events": 1}
ACTIVITIES = ("cpu", "cuda", "xpu", "mtia", "hpu", "privateuse1")


class CaptureError(Refusal, ValueError, TypeError):
    """A wrong field or option. Python reports an unknown keyword as a TypeError, so this is both."""


def unknown(what: str, given: object, known: Iterable[str]) -> CaptureError:
    known = list(known)
    near = difflib.get_close_matches(str(given)[:100].lower(), known, n=1, cutoff=0.5)
    hint = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(known) or 'nothing'}."
    return CaptureError(f"Unknown {what} {given!r:.100}. {hint}")


def suggests_arguments(cls: C) -> C:
    """Class decorator: an unknown keyword raises with a "Did you mean". It keeps the signature, for LightningCLI."""
    init = cls.__init__  # type: ignore[misc]
    known = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def checked(self: Any, *args: Any, **keywords: Any) -> None:
        for name in keywords:
            if name not in known and "options" in known and any(name in each for each in PLAIN_OPTIONS.values()):
                raise CaptureError(f"{name} is a tool's own setting: write options={{{name!r}: ...}}.")
            if name not in known:
                raise unknown(f"argument of {cls.__name__}", name, known)
        init(self, *args, **keywords)

    cls.__init__ = checked  # type: ignore[misc]
    return cls


@suggests_arguments
@dataclass(frozen=True)
class Capture:
    """A window of a run in which one tool looks deeper. docs/captures.md has the details.

    Args:
        tool: torch, python, sample, memory, tensors, nvtx or xla.
        start: The first batch, counted from 0 over the run.
        steps: How many batches. The default is 3; for python and sample with no other limit, all that follow.
        every: Repeat the window after this many batches, counted from start to start.
        after_s: Open after this many seconds of the stage, instead of at a batch.
        duration_s: Close after this many seconds, instead of after some batches.
        when: "slow" opens the window when steps turn slow.
        stop_after: End training after the window.
        loop: train, validate, test or predict.
        ranks: Global ranks; all by default.
        options: The tool's own settings.
        every_s: Repeat a window of time after this many seconds.
        max_captures: How often when="slow" may open the window.
        cooldown_s: The least time between two such windows.
    """

    tool: str
    start: int | None = None
    steps: int | None = None
    every: int | None = None
    after_s: float | None = None
    duration_s: float | None = None
    when: str | None = None
    stop_after: bool = False
    loop: str = "train"
    ranks: list[int] | None = field(default=None, hash=False)
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    every_s: float | None = None
    max_captures: int = 3
    cooldown_s: float = 60.0

    def __post_init__(self) -> None:
        _check("tool", self.tool, tuple(PLAIN_OPTIONS))
        _check("loop", self.loop, WORKING_LOOPS)
        _check("stop_after", self.stop_after, bool)
        if self.when is not None:
            _check("value of when", self.when, ("slow",))
        for name, (kind, minimum) in NUMBERS.items():
            value = getattr(self, name)
            if value is not None or name in ("max_captures", "cooldown_s"):
                _check(name, value, kind, minimum)
                object.__setattr__(self, name, kind(value))
        if self.ranks is not None:
            object.__setattr__(self, "ranks", _ranks(self.ranks))
        object.__setattr__(self, "options", _options(self.tool, self.options))
        self._check_window()

    def _check_window(self) -> None:
        for first, second in _EXCLUSIVE:
            if all(getattr(self, name) is not None and getattr(self, name) is not False for name in (first, second)):
                raise CaptureError(f"A Capture cannot have both {first} and {second}. {_EXCLUSIVE[first, second]}")
        if self.every is not None and self.every < (self.length or 1):
            raise CaptureError(f"every={self.every} is less than steps={self.length}, so windows would overlap.")
        if self.every_s is not None and self.every_s < (self.duration_s or 0):
            raise CaptureError(f"every_s={self.every_s} is less than duration_s, so windows would overlap.")
        if self.tool == "memory" and self.loop != "train":
            raise CaptureError(f"The memory tool measures what is kept for backward, which loop={self.loop!r} has not.")
        if self.stop_after and self.loop not in ("train", "validate"):
            raise CaptureError(f"stop_after ends training, so it does not work with loop={self.loop!r}.")

    @property
    def length(self) -> int | None:
        """The number of batches in a window; None if time or the end of the run closes it."""
        if self.steps is not None or self.duration_s is not None:
            return self.steps
        limited = self.every or self.every_s or self.when or self.stop_after
        return None if self.tool in ("python", "sample") and not limited else 3

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "options": {name: portable.pack(value) for name, value in self.options.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = {name: portable.unpack(value) for name, value in state["options"].items() if value is not None}
        vars(self).update(state, options=options)

    def __repr__(self) -> str:
        given = [
            f"{each.name}={value!r}"
            for each in dataclasses.fields(self)[1:]
            if (value := getattr(self, each.name)) not in (each.default, {})
        ]
        return f"Capture({', '.join([repr(self.tool), *given])})"


# The type and the minimum of each numeric field.
NUMBERS: dict[str, tuple[Any, float]] = {
    "start": (int, 0),
    "steps": (int, 1),
    "every": (int, 1),
    "after_s": (float, 0),
    "duration_s": (float, 1e-9),
    "every_s": (float, 1e-9),
    "max_captures": (int, 1),
    "cooldown_s": (float, 0),
}
_STOP_AFTER_REASON = (
    "stop_after needs one window of batches on all ranks: ranks that stop at different steps would hang."
)
_EXCLUSIVE = {
    ("start", "after_s"): "A window opens at a batch or at a time.",
    ("steps", "duration_s"): "A window closes after some batches or after some time.",
    ("every", "after_s"): "every counts batches; every_s repeats a window of time.",
    ("every", "duration_s"): "every counts batches; every_s repeats a window of time.",
    ("every_s", "start"): "every_s counts seconds; every repeats a window of batches.",
    ("every_s", "every"): "A window repeats by batches or by time.",
    **{("when", name): "Slow steps open this window." for name in ("start", "every", "after_s", "every_s")},
    **{
        ("stop_after", name): _STOP_AFTER_REASON
        for name in ("after_s", "duration_s", "every", "every_s", "when", "ranks")
    },
}
_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", list: "a list"}


def _check(name: str, value: Any, kind: Any, minimum: float | None = None) -> None:
    if isinstance(kind, tuple):
        if not isinstance(value, str) or value not in kind:
            raise unknown(name, value, kind)
        return
    accepted: Any = {int: numbers.Integral, float: numbers.Real, list: (list, tuple, set)}.get(kind, kind)
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind in (int, float)):
        raise CaptureError(f"{name} must be {_KIND_NAMES.get(kind) or f'a {kind.__name__}'}; it is {value!r:.100}.")
    if minimum is not None and not minimum <= value < 2**53:
        bound = "more than 0" if 0 < minimum < 1 else f"{minimum} or more"
        raise CaptureError(f"{name} must be {bound}, and finite; it is {value!r:.100}.")


def _ranks(given: Any) -> list[int]:
    ranks = list(given) if isinstance(given, (list, tuple, set, range)) else [given]
    if not ranks:
        raise CaptureError("ranks is empty. Leave it out to capture on all ranks.")
    for rank in ranks:
        _check("Each of ranks", rank, int, 0)
    return sorted(set(map(int, ranks)))


def options_of(tool: str) -> dict[str, Any]:
    return {**PLAIN_OPTIONS[tool], **(_OBJECT_OPTIONS if tool == "torch" else {})}


def _options(tool: str, given: Any) -> dict[str, Any]:
    _check("options", given or {}, Mapping)
    known = options_of(tool)
    if tool == "tensors":  # one pattern or kind needs no list
        given = {name: [value] if isinstance(value, str) else value for name, value in (given or {}).items()}
    for name, value in (given or {}).items():
        if name not in known:
            raise unknown(f"option of the {tool} tool", name, known)
        if value is not None:
            _check(name, value, known[name], _OPTION_MINIMUMS.get(name))
    options = {name: value for name, value in (given or {}).items() if value is not None}
    for activity in options.get("activities", ()):
        if isinstance(activity, str) or (not hasattr(activity, "name") and not isinstance(activity, Mapping)):
            _check("activity", str(activity).lower(), ACTIVITIES)
    if tool == "tensors":
        _check_tensor_options(options)
    return options


def _check_tensor_options(options: dict[str, Any]) -> None:
    for name, values in options.items():
        if not values:
            raise CaptureError(f"{name} is empty. Leave it out to have all.")
    for kind in options.get("kinds", ()):
        _check("kind of tensor", kind, get_args(TensorKind))
    for pattern in options.get("names", ()):
        if not isinstance(pattern, str) or not pattern:
            raise CaptureError(f'Each of names must be a pattern, such as "encoder.*.weight"; one is {pattern!r:.100}.')


def as_captures(given: Any) -> list[Capture]:
    """Normalize a profiler's `captures` argument: one or several, each a Capture or a mapping of its fields."""
    if given is None:
        return []
    items = given if isinstance(given, (list, tuple)) else [given]
    for item in items:
        if not isinstance(item, (Capture, Mapping)):
            raise CaptureError(f'captures must hold Capture objects, as in [Capture("torch")]; it has {item!r:.100}.')
    return [item if isinstance(item, Capture) else Capture(**item) for item in items]


def positive_seconds(name: str, value: float | None) -> float | None:
    if value is not None and value != math.inf:
        _check(name, value, float, 1e-9)
    return value
