"""Add up samples by their stack, in a bounded space."""

from __future__ import annotations

from lightning_prof.store.state import Call, SampledStack, Samples

MOST_STACKS = 800

Key = tuple[int, tuple[Call, ...]]


class Tally:
    """Not thread-safe."""

    def __init__(self) -> None:
        self._totals: dict[Key, tuple[int, int]] = {}
        self._limit = MOST_STACKS
        self._record: Samples | None = None

    def __len__(self) -> int:
        return len(self._totals)

    def add(self, place: int, calls: tuple[Call, ...], total_ns: int, samples: int = 1) -> None:
        self._add((place, calls), samples, total_ns)
        self._record = None
        if len(self._totals) > self._limit:
            self._make_room()

    def merge(self, other: Samples, place: int) -> None:
        for stack in other.stacks:
            self.add(place, tuple(other.calls[index] for index in stack.calls), stack.total_ns, stack.samples)

    def _add(self, key: Key, samples: int, total_ns: int) -> None:
        samples_before, before_ns = self._totals.get(key, (0, 0))
        self._totals[key] = (samples_before + samples, before_ns + total_ns)

    def _make_room(self) -> None:
        """The lightest stacks lose their detail, and never their time: first all but the line, and then that too."""
        for keeps_line in (True, False):
            ranked = sorted(self._totals, key=lambda key: -self._totals[key][1])
            for place, calls in ranked[MOST_STACKS // 2 :]:
                line = tuple(call for call in calls if call.is_own)[-1:] if keeps_line else ()
                self._add((place, line), *self._totals.pop((place, calls)))
            if len(self._totals) <= MOST_STACKS * 3 // 4:
                break
        self._limit = max(MOST_STACKS, len(self._totals) + MOST_STACKS // 4)  # each place keeps one stack

    def record(self) -> Samples:
        if self._record is None:
            index: dict[Call, int] = {}
            stacks = [
                SampledStack(place, tuple([index.setdefault(call, len(index)) for call in calls]), *totals)
                for (place, calls), totals in self._totals.items()
            ]
            self._record = Samples(list(index), stacks)
        return self._record
