"""Build a call tree from a stream of start and stop events, repairing it where it is not properly nested.

This is plain Python and never sees a time. Training repeats the same few sequences of events, so each sequence is
worked out once into a `Plan`, and the ledger applies plans to the times with numpy.
"""

from __future__ import annotations

import array
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_prof import actions
from lightning_prof.action_names import TOO_MANY_NAMES, parse
from lightning_prof.actions import Action, Role
from lightning_prof.faults import Faults

MAX_NAMES = 2000
MAX_NAME_CHARS = 1000
MAX_OPEN_RANGES = 100
_MAX_NODES = 8000
_MAX_PLANS = 512
_RESERVED_FOR_FRAMEWORK = 1000  # names and nodes that users' ranges cannot take from Lightning's actions
MAX_KINDS = MAX_NAMES + _RESERVED_FOR_FRAMEWORK + len(actions.PHASES) + 1
MAX_NODES = _MAX_NODES + _RESERVED_FOR_FRAMEWORK


class Kind(NamedTuple):
    """An action with the phase that it was given. Its start is event `2 * index`, its stop `2 * index + 1`."""

    action: Action
    phase: str | None
    slot: int  # the index of its name


class Node(NamedTuple):
    """An action at one position in the call tree."""

    parent: int
    slot: int
    phase: str
    loop: str  # the innermost loop around it
    validating: bool


class OpenEntry(NamedTuple):
    kind: int
    node: int
    orphaned: bool = False  # outlived the action that it began in: it is timed, but has no self time


@dataclass
class OpenActions:
    """The stack of open actions, oldest first, and the cached plans that start from this state."""

    entries: tuple[OpenEntry, ...] = ()
    skipped: tuple[tuple[int, int], ...] = ()  # for each kind, the starts past the limit whose stops are to come
    plans: dict[bytes, Plan] = field(default_factory=dict)

    @property
    def top(self) -> int:
        return next((entry.node for entry in reversed(self.entries) if not entry.orphaned), 0)


class Closing(NamedTuple):
    """One finished call of an action. `origin` locates its start event (see `Plan`), and `stop` its stop event."""

    origin: int
    stop: int
    series: int
    node: int
    recursive: bool


class Plan(NamedTuple):
    """The precomputed effect of one sequence of events on a stack of open actions.

    An origin locates an action's start: an offset in the sequence, or `~i` for entry `i` of the stack before it.
    """

    owners: bytes  # int16: the node that owns the time up to each event
    closings: tuple[bytes, ...]  # the columns of its Closings, as int16
    closed: int
    carried: list[Closing]  # the closings whose origin is before the sequence
    origins: list[int] | None  # of each entry of `after`; None if nothing changed
    after: OpenActions


class Nesting:
    """The call tree, the ids of its names, kinds and nodes, and the cache of plans."""

    def __init__(self, root_phase: str, faults: Faults) -> None:
        self.kinds: list[Kind] = []
        self.names: list[str] = []
        self.nodes = [Node(-1, -1, root_phase, "", False)]
        self.slot_of_series: list[int] = []
        self.start = OpenActions()
        self.checkpoint_callbacks: set[str] = set()  # by their class: a name can mislead either way
        self._series_ids: dict[tuple[int, str], int] = {}
        self._faults = faults
        self._kind_ids: dict[tuple[str, str | None, bool], int] = {}
        self._slots: dict[str, int] = {}
        self._node_ids: dict[tuple[int, int], int] = {}
        self._states: dict[object, OpenActions] = {((), ()): self.start}
        self._planned = 0

    # Ctrl-C can fall between any two statements here, so an item is stored before the index that points to it.

    def kind(self, name: str, phase: str | None = None, is_range: bool = False) -> int:
        action = parse(name)
        is_range &= not action.is_user_defined
        key = (name, phase, is_range)
        if key not in self._kind_ids:
            if is_range:  # spelled as one of Lightning's: it gets that phase, and nests as freely as any range
                phase = phase or action.phase
                action = Action.user_range(name)
            if (
                len(self.kinds) >= MAX_NAMES + (0 if action.is_user_defined else _RESERVED_FOR_FRAMEWORK)
                and name != TOO_MANY_NAMES
            ):
                self._faults.note(f"Names past the first {MAX_NAMES:,} are counted as {TOO_MANY_NAMES}.")
                return self.kind(TOO_MANY_NAMES, phase)
            if name not in self._slots:
                self.names.append(name)
                self._slots[name] = len(self.names) - 1
            if phase is None and action.phase == "callbacks" and action.owner in self.checkpoint_callbacks:
                phase = "checkpoint"
            self.kinds.append(Kind(action, phase, self._slots[name]))
            self._kind_ids[key] = len(self.kinds) - 1
        return self._kind_ids[key]

    def node(self, parent: int, kind_id: int) -> int:
        if (parent, kind_id) not in self._node_ids:
            action, phase, slot = self.kinds[kind_id]
            above = self.nodes[parent]
            if above.slot == slot and phase in (None, above.phase):
                return parent  # direct recursion stays one node
            if len(self.nodes) >= (_MAX_NODES if action.is_user_defined else MAX_NODES):
                self._faults.note(f"Past {_MAX_NODES:,} places in the tree of actions, self time goes to the parent.")
                return parent
            loop = action.owner if action.belongs_to_loop else above.loop
            validating = (
                above.validating or loop == "sanity" or (loop == "validate" and above.loop in ("train", "tune"))
            )
            phase = phase or actions.phase_in_context(action, above.phase, validating)
            self.nodes.append(Node(parent, slot, phase, loop, validating))
            self._node_ids[parent, kind_id] = len(self.nodes) - 1
        return self._node_ids[parent, kind_id]

    def series(self, slot: int, node: int) -> int:
        """The id of an action's durations in one loop.

        Loops are separate so that the sanity check does not skew validation.
        """
        key = (slot, self.nodes[node].loop)
        if key not in self._series_ids:
            self.slot_of_series.append(slot)
            self._series_ids[key] = len(self.slot_of_series) - 1
        return self._series_ids[key]

    def known_series(self, node: int) -> int | None:
        return self._series_ids.get((self.nodes[node].slot, self.nodes[node].loop))

    def plan(self, before: OpenActions, events: bytes) -> Plan:
        """Compute the plan for a sequence of int16 events, and cache it in `before.plans`."""
        if self._planned >= _MAX_PLANS:
            for state in self._states.values():
                state.plans.clear()
            self._states = {(before.entries, before.skipped): before}
            self._planned = 0
        walk = _Walk(self, self._faults, before)
        owners = array.array("h")
        for offset, event in enumerate(array.array("h", events)):
            owners.append(walk.top)
            if event & 1:
                walk.stop(event >> 1, offset)
            else:
                walk.start(event >> 1, offset)
        key = (tuple(walk.entries), tuple(sorted((kind, n) for kind, n in walk.skipped.items() if n)))
        after = self._states.setdefault(key, OpenActions(*key))
        unchanged = walk.origins == [~index for index in range(len(before.entries))]
        inside = [closing for closing in walk.closings if closing.origin >= 0]
        before.plans[events] = plan = Plan(
            owners.tobytes(),
            tuple(array.array("h", [closing[i] for closing in inside]).tobytes() for i in range(len(Closing._fields))),
            len(inside),
            [closing for closing in walk.closings if closing.origin < 0],
            None if unchanged else walk.origins,
            after,
        )
        self._planned += 1
        return plan


class _Walk:
    """Applies the nesting rules to one sequence of events."""

    def __init__(self, nesting: Nesting, faults: Faults, state: OpenActions) -> None:
        self._nesting = nesting
        self._faults = faults
        self.entries = list(state.entries)
        self.origins = [~index for index in range(len(self.entries))]
        self.skipped = dict(state.skipped)
        self.closings: list[Closing] = []
        self.top = state.top

    def start(self, kind: int, offset: int) -> None:
        if len(self.entries) >= MAX_OPEN_RANGES and not self._free_stack_entry(kind):
            self.skipped[kind] = self.skipped.get(kind, 0) + 1
            return
        self.top = self._nesting.node(self.top, kind)
        self.entries.append(OpenEntry(kind, self.top))
        self.origins.append(offset)

    def _free_stack_entry(self, kind: int) -> bool:
        for index, entry in enumerate(self.entries):
            if entry.orphaned:
                self._faults.note(f"{self._action(entry.kind).name!r} was begun and never ended, and is not timed.")
                del self.entries[index], self.origins[index]
                return True
        if not self._action(kind).is_user_defined and len(self.entries) < 2 * MAX_OPEN_RANGES:
            return True
        self._faults.note(f"Ranges nested deeper than {MAX_OPEN_RANGES} count towards the one around them.")
        return False

    def stop(self, kind: int, offset: int) -> None:
        if self.skipped.get(kind):
            self.skipped[kind] -= 1
            return
        index = next((i for i in reversed(range(len(self.entries))) if self.entries[i].kind == kind), None)
        if index is None:
            return  # it was closed with the action around it
        if self._nests_strictly(self.entries[index]):
            self._release_above(index, offset)
        self._close(index, offset)
        # Ranges that overlap the closed one move up to its place.
        self.top = OpenActions(tuple(self.entries[:index])).top
        for i in range(index, len(self.entries)):
            if not self.entries[i].orphaned:
                self.top = self._nesting.node(self.top, self.entries[i].kind)
                self.entries[i] = OpenEntry(self.entries[i].kind, self.top)

    def _nests_strictly(self, entry: OpenEntry) -> bool:
        """Whether the action nests strictly, as Lightning's do. User ranges and pauses may overlap anything."""
        action = self._action(entry.kind)
        return action.role not in (Role.USER, Role.PAUSE)

    def _release_above(self, index: int, offset: int) -> None:
        for i in reversed(range(index + 1, len(self.entries))):
            entry = self.entries[i]
            action = self._action(entry.kind)
            if action.is_user_defined:
                self.entries[i] = entry._replace(orphaned=True)
                self.skipped.clear()
            elif self._nests_strictly(entry):
                self._faults.note(
                    f"{action.name} was left open, and was closed with the action around it.", action.name
                )
                self._close(i, offset)

    def _close(self, index: int, offset: int) -> None:
        entry = self.entries.pop(index)
        origin = self.origins.pop(index)
        kinds = self._nesting.kinds
        slot = kinds[entry.kind].slot
        recursive = any(kinds[other.kind].slot == slot and not other.orphaned for other in self.entries[:index])
        self.closings.append(Closing(origin, offset, self._nesting.series(slot, entry.node), entry.node, recursive))

    def _action(self, kind: int) -> Action:
        return self._nesting.kinds[kind].action
