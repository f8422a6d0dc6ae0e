"""Python stacks, and which of their frames are the user's."""

from __future__ import annotations

import functools
import os
import sysconfig
from types import FrameType

_MAX_FRAMES = 100
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_FRAMEWORKS = ("torch", "torch_xla", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities")

Frame = tuple[str, int, str]  # file, line, function


@functools.lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    return file.startswith(("<frozen", "<built-in", _PACKAGE, _STDLIB)) or "-packages" + os.sep in file


def _is_framework(file: str) -> bool:
    _, installed, inside = file.rpartition("-packages" + os.sep)
    return inside.partition(os.sep)[0] in _FRAMEWORKS or file.startswith(_PACKAGE) if installed else is_library(file)


def stack_of(frame: FrameType | None) -> tuple[Frame, ...]:
    """Innermost first."""
    frames: list[Frame] = []
    while frame is not None and len(frames) < _MAX_FRAMES:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return tuple(frames)


def blamed_frame(stack: tuple[Frame, ...]) -> Frame:
    """The innermost line that the user can change. The call of `fit` says nothing, so the search ends at the loop."""
    inside = []
    for frame in stack:
        if frame[2] == "_call_and_handle_interrupt":
            break
        inside.append(frame)
    own = [frame for frame in inside if not is_library(frame[0])]
    return (own or [frame for frame in inside if not _is_framework(frame[0])] or stack)[0]
