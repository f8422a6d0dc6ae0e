"""Bound the memory of a torch trace.

torch cannot say how many events it holds until it is stopped. So they are estimated from the growth of memory, and the
tool stops to count them when the estimate reaches the limit.
"""

from __future__ import annotations

from lightning_prof import resources
from lightning_prof.probes.memory import graphs, limits

DEFAULT_MAX_EVENTS = 200_000
# Measured on a stack of small layers. Python's frames, with `with_stack`, are held more tightly than operators.
_HELD_BYTES = 400
_HELD_BYTES_WITH_STACK = 150
_BYTES_TO_FINISH = 4000  # what an event takes at the peak of summing and writing
_SHARE_OF_FREE_MEMORY = 0.5
_ALWAYS_WRITTEN = 10_000  # events; 40 MB
_EVENTS_OF_A_NODE = 4  # at least: its operator, and in backward the engine's call, the node and an operator
_NEARLY = 0.75  # of the limit; it is not worth starting again for the rest


class _Growth:
    """How far a gauge has risen. The largest rise of one step is taken for the model's own, as in its first step."""

    def __init__(self, gauge: resources.Gauge) -> None:
        self._gauge = gauge
        self._first_bytes = self._last_bytes = gauge()
        self._largest_rise_bytes = 0

    def read(self) -> None:
        now_bytes = self._gauge()
        self._largest_rise_bytes = max(self._largest_rise_bytes, now_bytes - self._last_bytes)
        self._last_bytes = now_bytes

    @property
    def all_bytes(self) -> int:
        return self._last_bytes - self._first_bytes

    @property
    def recurring_bytes(self) -> int:
        return self.all_bytes - self._largest_rise_bytes


class EventLimit:
    def __init__(self, max_events: int, with_stack: bool) -> None:
        self._affordable = max(1, int(limits.free_bytes() * _SHARE_OF_FREE_MEMORY / _BYTES_TO_FINISH))
        self._limit = min(max_events, self._affordable)
        self._held_bytes = _HELD_BYTES_WITH_STACK if with_stack else _HELD_BYTES
        self._counted = 0  # in the pieces that have been stopped
        self._ranges = 0  # that we have opened in this piece
        self._first_node = 0
        self._growths: list[_Growth] = []

    def begin_piece(self) -> None:
        gauges = (resources.resident_gauge(), resources.heap_gauge())
        self._growths = [_Growth(gauge) for gauge in gauges if gauge is not None]
        self._ranges = 0
        self._first_node = graphs.next_number()

    def end_piece(self, events: int) -> None:
        self._counted += events

    def is_passed_by_one_more_range(self) -> bool:
        """For within a step, where memory says nothing. It goes by the least that the trace can hold.

        Each range holds an operator besides itself, and each operator that needs a gradient has left a node.
        """
        self._ranges += 1
        of_nodes = _EVENTS_OF_A_NODE * (graphs.next_number() - self._first_node)
        return self._counted + self._ranges + max(self._ranges, of_nodes) > self._limit

    def would_exhaust_memory(self, events: int) -> bool:
        return events > max(self._affordable / _SHARE_OF_FREE_MEMORY, _ALWAYS_WRITTEN)

    def may_be_reached(self) -> bool:
        """Between steps."""
        for growth in self._growths:
            growth.read()
        likely = max(growth.recurring_bytes for growth in self._growths) / self._held_bytes
        at_worst = max(growth.all_bytes for growth in self._growths) / self._held_bytes
        return self._counted + likely >= self._limit or self._counted + at_worst >= self._affordable

    @property
    def is_reached(self) -> bool:
        """By the pieces that have been counted."""
        return self._counted >= _NEARLY * self._limit

    def explanation(self) -> str:
        if self._limit == self._affordable:
            return f"the free memory has room for about {self._limit:,} events. Take a shorter window."
        return f"it is at its limit of about {self._limit:,} events. The option max_events raises that."
