"""Watch the training losses for one that is not finite, without ever waiting for a device."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from lightning_prof import dynamo, signals, torch_private
from lightning_prof.probes.cuda.device_timer import keep_in_worker
from lightning_prof.probes.lines import snapshot
from lightning_prof.probes.losses import not_finite
from lightning_prof.probes.losses.late_losses import LateLosses
from lightning_prof.probes.memory import storages
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.probes.training import BatchPart
from lightning_prof.store.state import Losses, NotFinite, Position, State

Guest = Callable[[Tensor], Callable[[], object] | None]  # as `HearLoss`, but it may raise
_KEPT_LOSSES = 32
_KEPT_BATCHES = 3  # on the host, while their losses are on their way
_EXAMINE_EVERY_NS = 10_000_000_000  # reading all weights takes a while


class LossProbe(Probe):
    name = "Watching the loss"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._recent: collections.deque[float] = collections.deque(maxlen=_KEPT_LOSSES)
        self._is_routine = False  # the job is on the CPU, the last loss was finite, and nobody has asked for the next
        self._record: Losses | None = None
        self._guests: collections.deque[Guest] = collections.deque()
        self._examined_ns = -_EXAMINE_EVERY_NS
        self._late: LateLosses[Position] | None = None
        self._host_batches: dict[Position, dict[str, BatchPart]] = {}
        self._fetched: list[float] = []
        self._odd_at_first: set[str] = set()  # parts of the first batch

    def start(self) -> None:
        if self.stage.main_loop == "train":
            self.stage.training.listen_to_losses(self._on_loss)
            self.stage.inspect_batches(self._see_first_batch)

    resume = start

    def use_device(self, device: torch.device) -> None:
        if device.type == "cuda" and torch.cuda.is_initialized() and self.stage.main_loop == "train":
            self._late = self._late or LateLosses.pinned()
            self.stage.inspect_batches(self._keep_batch)

    def stop(self, failed: bool) -> None:
        try:
            self._take_arrived()
        finally:
            self._late = None  # now, and not by the collector of some forked worker
        self._host_batches = {}

    def unhook(self) -> None:
        if self._late is not None:  # only in a forked worker
            keep_in_worker(self._late)

    def store(self, state: State) -> None:
        state.losses = self._record

    def show_next(self, guest: Guest) -> None:
        """Give another probe the next loss, with its graph. Any thread may ask."""
        self._guests.append(guest)
        self._is_routine = False

    def _on_loss(self, loss: Any) -> Callable[[], object] | None:
        """On the path of every step. With cold caches, each question to the tensor costs 0.2% of a trivial one."""
        try:
            if self._is_routine and type(loss) is Tensor and loss.is_cpu:
                try:
                    value = loss.item()
                except RuntimeError as error:  # it has several elements
                    signals.raise_if_from_a_handler(error)
                    value = math.nan
                if value - value == 0:
                    self._recent.append(value)
                    return None
            return self._hear_closely(loss)
        except Exception as error:
            self.session.faults.fail(self.name, error)
            return None

    @dynamo.uncompiled
    def _hear_closely(self, loss: object) -> Callable[[], object] | None:
        if not isinstance(loss, Tensor) or not self.session.on_training_thread():
            return None
        if loss.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        if self.session.loop.name != "tune":  # the search for a learning rate diverges on purpose
            with torch_private.DISABLE_TORCH_FUNCTION():
                self._read(storages.local(loss))
        guests = [self._guests.popleft() for _ in range(len(self._guests))]
        afters = [after for guest in guests if (after := guest(loss)) is not None]
        self._is_routine = self._can_be_routine()
        if self._guests:  # read after the write above, so that a concurrent `show_next` is never lost
            self._is_routine = False
        return functools.partial(self._after_backward, afters) if afters else None

    def _can_be_routine(self) -> bool:
        record = self._record
        is_finite = record is not None and (record.latest is None or record.latest.has_ended)
        is_on_the_host = self.stage.settings.device == "cpu" and self._late is None
        return is_finite and is_on_the_host and self.session.loop.name != "tune"

    @dynamo.uncompiled
    def _after_backward(self, afters: list[Callable[[], object]]) -> None:
        with self.session.faults.guard(self.name):
            for after in afters:
                after()

    def _read(self, loss: Tensor) -> None:
        if storages.is_wrapper(loss) or loss.numel() != 1 or not loss.is_floating_point():
            return
        at = self.session.position()
        if self._late is not None and (loss.is_cuda or loss.is_cpu):  # all in one queue, to keep their order
            self._take_arrived()
            self._late.send(loss, at)
        elif loss.is_cpu:
            self._take(loss.item(), at)
        elif (fetched := self.stage.training.fetched_losses()) and fetched != self._fetched:
            self._fetched = fetched
            worst = next((value for value in fetched if not math.isfinite(value)), fetched[0])
            divided = worst / self.stage.training.loss_divisor()
            self._take(divided, Position(at.loop, max(0, at.step - 1), in_step=True), is_exact=False)

    def _see_first_batch(self, parts: dict[str, BatchPart]) -> bool:
        if self.session.step is not self.session.loops["train"]:
            return True
        with torch_private.DISABLE_TORCH_FUNCTION():
            self._odd_at_first = not_finite.odd_in(parts, self.stage.training.model())
        return False

    def _keep_batch(self, parts: dict[str, BatchPart]) -> bool:
        if self.session.step is self.session.loops["train"]:
            kept = list(self._host_batches.items())[1 - _KEPT_BATCHES :]
            self._host_batches = {**dict(kept), self.session.position(): parts}
        return self._late is not None

    def _take_arrived(self) -> None:
        for value, at in () if self._late is None else self._late.arrived():
            self._take(value, at, is_late=True)
            if at != self.session.position():  # else another backward pass of this step may want it
                self._host_batches.pop(at, None)

    def _take(self, value: float, at: Position, is_late: bool = False, is_exact: bool = True) -> None:
        record = self._record or Losses()
        latest = record.latest
        is_going_on = latest is not None and not latest.has_ended
        if math.isfinite(value):
            self._recent.append(value)
            if latest is not None and is_going_on:
                latest = replace(latest, has_ended=True)
        elif latest is not None and is_going_on:
            latest = replace(latest, count=latest.count + 1)
        else:
            latest = self._examine(value, at, is_late, is_exact)
        self._record = Losses(
            not_finite=record.not_finite + (not math.isfinite(value)),
            has_scaler=self.stage.training.scales_gradients(),
            first=latest if record.first is record.latest and (is_going_on or record.first is None) else record.first,
            latest=latest,
        )
        if record.first is None and latest is not None:
            self.stage.save_soon()

    def _examine(self, value: float, at: Position, is_late: bool, is_exact: bool) -> NotFinite:
        training = self.stage.training
        before = [each * training.loss_divisor() for each in self._recent]
        found = NotFinite(
            at.loop, at.step, at.in_step, str(value), list(filter(math.isfinite, before)), is_exact=is_exact
        )
        found = replace(found, learning_rates=not_finite.learning_rates(training))
        now_ns = self.session.recorder.now_ns()
        if not is_exact or now_ns - self._examined_ns < _EXAMINE_EVERY_NS:
            return found
        self._examined_ns = now_ns
        usual = self._odd_at_first if self._recent else ()
        if is_late:  # by now this loss's own update has reached the weights
            return replace(found, batch=not_finite.of_batch(self._host_batches.get(at, {}), training.model(), usual))
        parts = training.batch_in(snapshot.live_frames(self.session.thread))
        return replace(
            found, batch=not_finite.of_batch(parts, training.model(), usual), weights=not_finite.of_weights(training)
        )
