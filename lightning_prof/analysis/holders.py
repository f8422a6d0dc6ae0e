"""Which attribute of the user's holds the memory that grows."""

from __future__ import annotations

from typing import NamedTuple

from lightning_prof.analysis.units import plural, size
from lightning_prof.store.state import Call, Holder, State

_MANY_GRAPHS = 8
_LONG_GRAPH_STEPS = 4  # a recurrent model may carry its state over a step or two on purpose
_OF_THE_GROWTH = 0.3


class Blame(NamedTuple):
    culprit: str
    evidence: str
    advice: str
    stack: tuple[Call, ...]


def growing(state: State, rate_bytes: float) -> Blame | None:
    """The one that explains a leak of so many bytes a batch."""
    if not state.holders:
        return None
    first = state.holders[0]
    last = state.holders[-1]
    before = {each.name: each for each in first.found} if first is not last else {}
    for holder in last.found:
        earlier = before.get(holder.name)
        gained_bytes = holder.held_bytes - (0 if earlier is None else earlier.held_bytes)
        steps = last.steps - (0 if earlier is None else first.steps)
        has_more_graphs = holder.graphs >= _MANY_GRAPHS and (earlier is None or holder.graphs > earlier.graphs)
        if has_more_graphs or holder.graph_steps >= _LONG_GRAPH_STEPS:
            return _blame(holder)
        may_grow = earlier is not None or (first is not last and not holder.is_of_dataset)
        if may_grow and holder.items > 1 and gained_bytes >= _OF_THE_GROWTH * rate_bytes * steps:
            return _blame(holder)
    return None


def largest(state: State, least_bytes: float) -> Blame | None:
    """One that holds so much, or keeps graphs, whose size is not known."""
    found = state.holders[-1].found if state.holders else []
    chosen = [each for each in found if _keeps_graphs(each) or each.held_bytes >= least_bytes]
    return _blame(chosen[0]) if chosen else None


def _keeps_graphs(holder: Holder) -> bool:
    return holder.graphs >= _MANY_GRAPHS or holder.graph_steps >= _LONG_GRAPH_STEPS


def _blame(holder: Holder) -> Blame:
    name = holder.name
    stack = () if holder.line is None else (holder.line,)
    if holder.graphs >= _MANY_GRAPHS:
        evidence = f"{name} holds {plural(holder.graphs, 'tensor')} that each keep the autograd graph of their step."
    elif holder.graph_steps >= _LONG_GRAPH_STEPS:
        evidence = f"{name} keeps an autograd graph that reaches back through the earlier steps."
    else:
        evidence = f"{name} holds {plural(holder.items, 'item')}, of about {size(holder.held_bytes)}."
        advice = f"Keep less in {name}: a running result in place of each batch, or a cache with a limit."
        if holder.is_of_dataset:
            advice = f"Keep less in {name}: give it a limit, or read it from a file when it is needed."
        return Blame(name, evidence, advice, stack)
    return Blame(name, evidence, f"Call .detach() on each tensor that goes into {name}.", stack)
