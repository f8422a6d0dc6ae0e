"""Our profiler beside one of another make, in the Trainer's single `profiler` slot."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning_prof.profilers.base import Profiler
from lightning_prof.profilers.namespaces import PASS_THROUGH


class Pair:
    """Passes Lightning's calls to both. For everything else it is the other profiler."""

    theirs: Any
    ours: Profiler

    def __init__(self, theirs: Any, ours: Profiler) -> None:
        vars(self).update(theirs=theirs, ours=ours)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pair, (self.theirs, self.ours)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.theirs, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.theirs, name, value)
        if name == "_lightning_module":
            setattr(self.ours, name, value)

    @contextlib.contextmanager
    def profile(self, action_name: str) -> Iterator[Any]:
        with self.ours.profile(action_name), self.theirs.profile(action_name) as value:
            yield value

    def start(self, action_name: str) -> None:
        self.theirs.start(action_name)
        self.ours.start(action_name)

    def stop(self, action_name: str) -> None:
        self.theirs.stop(action_name)
        self.ours.stop(action_name)

    def setup(self, **arguments: Any) -> None:
        self.theirs.setup(**arguments)
        self.ours.setup(**arguments)

    def describe(self) -> None:
        self.ours.describe()
        self.theirs.describe()


def beside(present: Any, ours: Profiler) -> Any:
    """What to put in a Trainer's slot, which holds `present`, so that ours records too."""
    return ours if type(present) in PASS_THROUGH else Pair(present, ours)


def ours_in(slot: Any) -> Profiler | None:
    found = slot.ours if isinstance(slot, Pair) else slot
    return found if isinstance(found, Profiler) else None
