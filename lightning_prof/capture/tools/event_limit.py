"""Bound the memory of a torch trace.

torch cannot say how many events it holds until it is stopped. So they are estimated from the growth of memory, and the
tool stops to count them when the estimate reaches the limit. Each run from a start to a stop is a segment of the trace.
"""

from __future__ import annotations

from lightning_prof import resources
from lightning_prof.probes.memory import graphs, limits

DEFAULT_MAX_EVENTS = 200_000
# Memory per recorded event, measured on a stack of small layers. `with_stack` frames are smaller than operators.
_EVENT_BYTES = 400
_EVENT_BYTES_WITH_STACK = 150
_EXPORT_BYTES_PER_EVENT = 4000  # peak memory per event while the trace is summarized and written
_SHARE_OF_FREE_MEMORY = 0.5
_ALWAYS_WRITTEN_EVENTS = 10_000  # 40 MB; written however little memory is free
_EVENTS_PER_NODE = 4  # at least: its operator, and in backward the engine's call, the node and an operator
_NEARLY_FULL_SHARE = 0.75  # of the limit; beyond it, restarting the trace is not worth it


class _Growth:
    """Tracks a memory gauge's growth. The largest one-step rise is attributed to the model, as in its first step."""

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
        self._memory_limit_events = max(1, int(limits.free_bytes() * _SHARE_OF_FREE_MEMORY / _EXPORT_BYTES_PER_EVENT))
        self._limit = min(max_events, self._memory_limit_events)
        self._event_bytes = _EVENT_BYTES_WITH_STACK if with_stack else _EVENT_BYTES
        self._counted = 0  # events in the segments that have been stopped
        self._ranges = 0  # opened by us in this segment
        self._first_node = 0
        self._growths: list[_Growth] = []

    def begin_segment(self) -> None:
        gauges = (resources.resident_gauge(), resources.heap_gauge())
        self._growths = [_Growth(gauge) for gauge in gauges if gauge is not None]
        self._ranges = 0
        self._first_node = graphs.next_sequence_number()

    def end_segment(self, events: int) -> None:
        self._counted += events

    def add_range_and_check(self) -> bool:
        """Count one more range, and return whether a lower bound on the trace's events now exceeds the limit.

        It is used within a step, where memory growth tells nothing. Each range holds at least one operator, and each
        operator that needs a gradient has created an autograd node.
        """
        self._ranges += 1
        node_events = _EVENTS_PER_NODE * (graphs.next_sequence_number() - self._first_node)
        return self._counted + self._ranges + max(self._ranges, node_events) > self._limit

    def would_exhaust_memory(self, events: int) -> bool:
        return events > max(self._memory_limit_events / _SHARE_OF_FREE_MEMORY, _ALWAYS_WRITTEN_EVENTS)

    def may_be_reached(self) -> bool:
        """Whether memory growth suggests that the limit is reached. Call it between steps."""
        for growth in self._growths:
            growth.read()
        likely = max(growth.recurring_bytes for growth in self._growths) / self._event_bytes
        at_worst = max(growth.all_bytes for growth in self._growths) / self._event_bytes
        return self._counted + likely >= self._limit or self._counted + at_worst >= self._memory_limit_events

    @property
    def is_reached(self) -> bool:
        """Whether the events counted in stopped segments are at or near the limit."""
        return self._counted >= _NEARLY_FULL_SHARE * self._limit

    def explanation(self) -> str:
        if self._limit == self._memory_limit_events:
            return f"the free memory has room for about {self._limit:,} events. Take a shorter window."
        return f"it is at its limit of about {self._limit:,} events. The option max_events raises that."
