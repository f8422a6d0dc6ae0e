"""Captures on request: a command puts a file into the run folder, and each rank answers in its state."""

from __future__ import annotations

import re
from collections.abc import Callable

from lightning_prof.capture import files
from lightning_prof.capture.scheduler import Scheduler, Window
from lightning_prof.capture.spec import Capture, CaptureError
from lightning_prof.capture.tool import Unavailable
from lightning_prof.recording.session import Session
from lightning_prof.store.folder import Folder
from lightning_prof.store.format import REQUESTS
from lightning_prof.store.run import Record

POLL_S = 1.5
_NAME = re.compile(r"([\w-]{1,64})\.json", re.ASCII)
_MAX_ANSWERS = 20


class Requests:
    def __init__(self, session: Session, scheduler: Scheduler, run: Folder, save: Callable[[], None]) -> None:
        self._scheduler, self._folder, self._save = scheduler, run / REQUESTS, save
        self._seen: set[str] = set()
        self._waiting: dict[str, Window] = {}
        self._answers: dict[str, Record] = {}
        session.sections["requests"] = lambda: {name: dict(answer) for name, answer in dict(self._answers).items()}

    def poll(self) -> None:
        try:
            names = {match[1] for match in map(_NAME.fullmatch, self._folder.entries()) if match}
        except Exception:  # the saver has warned of this file system, or will
            return
        for name in sorted(names - self._seen):
            self._seen.add(name)
            self._take(name)
        for name in self._waiting.keys() - names:  # the command gave up, and took its file away
            window = self._waiting.pop(name)
            self._scheduler.post(lambda window=window: self._scheduler.remove(window))  # type: ignore[misc]

    def _take(self, name: str) -> None:
        self._answers = {**dict(list(self._answers.items())[1 - _MAX_ANSWERS :]), name: {"steps": 0}}
        try:
            capture = _checked(files.parse(self._folder.read(f"{name}.json", files.MAX_BYTES + 1), f"{name}.json"))
        except (CaptureError, OSError) as error:
            self._answer(name, {"error": str(error)})
            return
        window = self._waiting[name] = Window.of(capture, request=name, report=lambda news: self._answer(name, news))
        self._scheduler.post(lambda: self._schedule(window))

    def _schedule(self, window: Window) -> None:
        try:
            self._scheduler.add(window)
        except Unavailable as error:
            window.report({"error": str(error)})

    def _answer(self, name: str, news: Record) -> None:
        self._answers.get(name, {}).update(news)
        if "error" in news:
            self._save()


def _checked(captures: list[Capture] | None) -> Capture:
    if not captures or len(captures) > 1:
        raise CaptureError("A request holds exactly one capture.")
    (capture,) = captures
    if capture.stop_after or capture.every or capture.every_s or capture.when:
        raise CaptureError("A request is one window, and cannot end training. Use a capture file for the rest.")
    if capture.length is None and capture.duration_s is None:
        raise CaptureError("A request needs steps or duration_s.")
    return capture
