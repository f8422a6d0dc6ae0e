"""Captures on request: a command puts a file into the run folder, and each rank answers in its state."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable

from lightning_prof.capture import parsing, plain_data
from lightning_prof.capture.scheduler import Scheduler
from lightning_prof.capture.spec import Capture, CaptureError
from lightning_prof.capture.tools.tool import Unavailable
from lightning_prof.capture.triggers import trigger_for
from lightning_prof.capture.window import Window
from lightning_prof.recording.session import Session
from lightning_prof.store.folder import Folder
from lightning_prof.store.mailbox import Mailbox
from lightning_prof.store.state import Answer, State

_MAX_ANSWERS = 20
_UPDATE_INDEX_EVERY_S = 30.0


class _RequestedWindow(Window):
    def __init__(self, capture: Capture, request: str, answer: Answer, save_soon: Callable[[], None]) -> None:
        super().__init__(trigger_for(capture))
        self.request = request
        self._answer = answer
        self._save_soon = save_soon

    def on_step(self, steps: int) -> None:
        self._answer.steps = steps

    def on_stored(self) -> None:
        self._answer.done = True
        self._save_soon()

    def on_failed(self, why: str) -> None:
        self._answer.error = why
        self._save_soon()


class Requests:
    name = "Reading requests"

    def __init__(self, session: Session, scheduler: Scheduler, run: Folder, save_soon: Callable[[], None]) -> None:
        self._rank = session.rank
        self._scheduler = scheduler
        self._mailbox = Mailbox(run)
        self._save_soon = save_soon
        self._handled: set[str] = set()
        self._waiting: dict[str, Window] = {}
        self._answers: dict[str, Answer] = {}
        self._update_index_at_s = time.monotonic() + _UPDATE_INDEX_EVERY_S
        session.contributors.append(self)

    def store(self, state: State) -> None:
        state.requests = {name: copy.copy(answer) for name, answer in self._answers.items()}

    def poll(self, on_object_store: bool) -> None:
        try:
            names = self._indexed() if on_object_store else self._mailbox.listed()
            withdrawn = [name for name in self._waiting.keys() - names if not self._mailbox.holds(name)]
        except Exception:  # the saver has warned of this file system, or will
            return
        for name in sorted(names - self._handled):
            self._handle_request(name)
        for name in withdrawn:  # the command gave up, and took its file away
            self._scheduler.post(functools.partial(self._scheduler.remove, self._waiting.pop(name)))

    def _indexed(self) -> set[str]:
        """The request names in the index. Only rank 0 lists the folder, to add requests that the index lacks."""
        if self._rank == 0 and time.monotonic() >= self._update_index_at_s:
            self._update_index_at_s = time.monotonic() + _UPDATE_INDEX_EVERY_S
            self._mailbox.update_index()
        return self._mailbox.indexed()

    def _handle_request(self, name: str) -> None:
        try:
            content = self._mailbox.read(name, plain_data.MAX_BYTES + 1)
        except Exception:  # withdrawn just now, or the store did not answer: the next poll tells which
            return
        self._handled.add(name)
        answer = Answer()
        latest = list(self._answers.items())[1 - _MAX_ANSWERS :]
        self._answers = {**dict(latest), name: answer}
        try:
            capture = _checked(parsing.parse(content, f"{name}.json"))
        except CaptureError as error:
            answer.error = str(error)
            self._save_soon()
            return
        window = self._waiting[name] = _RequestedWindow(capture, name, answer, self._save_soon)
        self._scheduler.post(functools.partial(self._schedule, window))

    def _schedule(self, window: Window) -> None:
        try:
            self._scheduler.add(window)
        except Unavailable as error:
            window.on_failed(str(error))


def _checked(captures: list[Capture] | None) -> Capture:
    if not captures or len(captures) > 1:
        raise CaptureError("A request holds exactly one capture.")
    (capture,) = captures
    if capture.stop_after or capture.every or capture.every_s or capture.when:
        raise CaptureError("A request is one window, and cannot end training. Use a capture file for the rest.")
    if capture.length is None and capture.duration_s is None:
        raise CaptureError("A request needs steps or duration_s.")
    return capture
