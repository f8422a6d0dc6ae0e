"""torch_xla's counters, for each step: compiles, executions, host transfers and fallback operators."""

from __future__ import annotations

import collections
import importlib
from typing import Any

import torch

from lightning_prof import action_names
from lightning_prof.actions import LOOPS, Action
from lightning_prof.probes.model.compiles import CompileProbe
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.recording.observer import Hooks, do_nothing
from lightning_prof.store.state import State, Xla

_COLUMNS = ("compiles", "executions", "transfers", "fallbacks", "transfer_us")


class XlaProbe(Probe):
    """Reads torch_xla's metrics after each action and step.

    A counter costs 0.4 us to read and a timer up to 100 us, so timers are read only after a counter has changed.
    """

    name = "Reading XLA's metrics"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._metrics: Any = None
        self._last_values: dict[str, int] = {}
        self._last_counters: tuple[int | None, int | None] = (None, None)
        self._totals = collections.Counter(dict.fromkeys(_COLUMNS, 0))
        self._at_step_start: collections.Counter[str] = collections.Counter()
        self._fallbacks: collections.Counter[str] = collections.Counter()
        self._waits_ns: collections.Counter[str] = collections.Counter()
        self._transfers: collections.Counter[str] = collections.Counter()
        self._compiled_in: set[str] = set()
        self._since_ns = 0
        self._has_baseline = False

    def use_device(self, device: torch.device) -> None:
        if device.type != "xla":
            return
        self._metrics = importlib.import_module("torch_xla.debug.metrics")
        self._attribute_waits("")  # read and discard what earlier stages counted
        self._read_counters()
        for counter in (self._fallbacks, self._waits_ns, self._transfers):
            counter.clear()
        self._totals = collections.Counter(dict.fromkeys(_COLUMNS, 0))
        self._has_baseline = True
        self.listen()

    def _increase(self, name: str, value: float | None) -> int:
        """How much a metric has grown since it was last read. The user may reset the metrics to 0 at any time."""
        now = int(value or 0)
        before = self._last_values.get(name, 0)
        self._last_values[name] = now
        return now - before if now >= before else now

    def _timer(self, name: str) -> tuple[int, int]:
        count, total_ns, _ = self._metrics.metric_data(name) or (0, 0, ())
        return self._increase(f"{name} count", count), self._increase(name, total_ns)

    def watch(self, action: Action) -> Hooks:
        counter = self._metrics.counter_value

        def stopped(token: object) -> None:
            if (counter("CachedCompile"), counter("xla::_to_cpu")) != self._last_counters:
                self._attribute_waits(action.name)

        return do_nothing, stopped

    def _attribute_waits(self, action: str | None) -> None:
        """Attribute the transfers and device waits since the last call to `action`, which has just ended."""
        self._last_counters = (
            self._metrics.counter_value("CachedCompile"),
            self._metrics.counter_value("xla::_to_cpu"),
        )
        transfers, transfer_ns = self._timer("TransferFromDeviceTime")
        self._totals.update(transfers=transfers, transfer_us=transfer_ns // 1000)
        if action is not None:
            self._waits_ns[action] += transfer_ns + self._timer("DeviceLockWait")[1]
            self._transfers[action] += transfers

    def _read_counters(self, between_steps: bool = False) -> None:
        counter = self._metrics.counter_value
        compiles = self._increase("UncachedCompile", counter("UncachedCompile"))
        # ExecuteComputation is counted later, on another thread. Each of these two counts one dispatched graph.
        self._totals.update(
            compiles=compiles, executions=compiles + self._increase("CachedCompile", counter("CachedCompile"))
        )
        for operator in self._metrics.executed_fallback_ops():
            if count := self._increase(operator, counter(operator)):
                self._fallbacks[operator] += count
                self._totals["fallbacks"] += count
        if compiles:
            _, compile_ns = self._timer("CompileTime")
            if self._has_baseline:
                self._count_compile(compile_ns, between_steps)
        self._since_ns = self.session.recorder.now_ns()

    def _count_compile(self, compile_ns: int, between_steps: bool) -> None:
        recorder = self.session.recorder
        position = self.session.position()
        with recorder.lock:
            recorder.fold()
            recorder.ledger.reassign(recorder.kind(action_names.COMPILE), compile_ns, self._since_ns)
        # Each loop, and what follows its last step, has graphs of its own.
        location = "between steps" if between_steps else position.loop
        self.stage.probe(CompileProbe).add(compile_ns, again=location in self._compiled_in and not between_steps)
        self._compiled_in.add(location)

    def begin_step(self, loop: str, step: int) -> None:
        self._read_counters(between_steps=True)
        self._at_step_start = self._totals.copy()

    def end_step(self, loop: str, step: int) -> None:
        self._attribute_waits(action_names.batch(loop))
        self._read_counters()
        if self.session.samples is not None:
            increases = [self._totals[key] - self._at_step_start[key] for key in _COLUMNS]
            self.session.rows.add("xla", LOOPS.index(loop), step, *increases)

    def close(self) -> None:
        self._attribute_waits(None)
        self._read_counters(between_steps=True)

    def store(self, state: State) -> None:
        if self._has_baseline:
            state.xla = Xla(
                totals=dict(self._totals),
                fallbacks=dict(self._fallbacks),
                waits_ns={name: ns for name, ns in dict(self._waits_ns).items() if ns >= 1000},
                transfers={name: count for name, count in dict(self._transfers).items() if count},
            )
