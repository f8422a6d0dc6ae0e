"""What a probe is, and what it may ask of the stage that it runs in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeVar

import torch

from lightning_prof.probes.training import BatchInspector, Training
from lightning_prof.recording.observer import Observer
from lightning_prof.recording.session import Session
from lightning_prof.store.folder import Folder
from lightning_prof.store.state import Settings, State

P = TypeVar("P", bound="Probe")


class ProbeContext(Protocol):
    """The stage, as a probe sees it. Any thread may call these, and none of them waits."""

    session: Session
    folder: Folder | None
    main_loop: str
    hang_after_s: float | None
    samples_lines: bool
    settings: Settings
    training: Training
    world_size: int

    def inspect_batches(self, look: BatchInspector) -> None:
        """Only on the training thread. `look` gets the next batch, before it is moved to the device."""

    def save_soon(self) -> None:
        """Write the state without waiting for its turn."""

    def write_file(self, name: str, data: bytes) -> str | None:
        """Queue a file for this rank's folder. Returns its path within the run, or None if the run is not saved."""

    def between_steps(self, work: Callable[[], object]) -> None:
        """Have the training thread do something before its next step."""

    def probe(self, probe_type: type[P]) -> P:
        """Another probe of this stage."""


class Probe(Observer):
    """Measures one thing for the length of a stage. Override what you need: a method that raises costs one warning.

    A probe hears of steps and actions, as an `Observer`, only between `listen` and `stop_listening`. That costs the
    training thread some microseconds a step, so most probes only `tick`.
    """

    name = "A probe"  # begins the warning if it fails, as in "Sampling CPU and memory failed"

    def __init__(self, stage: ProbeContext) -> None:
        self.stage = stage
        self.session = stage.session

    def start(self) -> None:
        """On the training thread, when the stage begins."""

    def use_device(self, device: torch.device) -> None:
        """On the training thread, once the model is on its device."""

    def enter_loop(self) -> None:
        """On the training thread, before each run of a loop."""

    def tick(self) -> None:
        """On the monitor's thread, at the start and then four times a second."""

    def store(self, state: State) -> None:
        """On any thread, for every snapshot: set this probe's field to a record that will not change later."""

    def pause(self) -> None:
        """On the training thread, at the end of a short stage that the next may join. No `tick` comes meanwhile."""

    def resume(self) -> None:
        """On the training thread, when another has joined. `use_device` follows again."""

    def on_error(self, error: BaseException) -> None:
        """On the training thread, before `stop`, if an error ends the stage. Memory may be short."""

    def stop(self, failed: bool) -> None:
        """On the training thread, after the last `tick`."""

    def unhook(self) -> None:
        """Undo what `start` did to the process. Called after `stop`, and in a forked worker."""

    def listen(self) -> None:
        self.session.recorder.attach(self)

    def stop_listening(self) -> None:
        self.session.recorder.detach(self)
