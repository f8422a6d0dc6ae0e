"""What held the memory at the moment when an allocation failed."""

from __future__ import annotations

import inspect
import re
import traceback
from types import FrameType

import torch
from msgspec.structs import replace

from lightning_prof.faults import describe
from lightning_prof.probes.cuda.probe import CudaProbe
from lightning_prof.probes.hangs import location
from lightning_prof.probes.lines import frames
from lightning_prof.probes.memory import footprint, graphs, storages
from lightning_prof.probes.memory.headroom import RESERVED_BYTES, MemoryLimitProbe
from lightning_prof.probes.memory.retainers import RetainerProbe
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.store.state import BatchTensor, MemoryLimit, OutOfMemoryEvent, State

_ON_A_DEVICE = re.compile(
    r"OutOfMemoryError|(CUDA|HIP|XPU|MPS backend)( error:)? out of memory|_ALLOC(ATION)?_FAILED|"
    r"RESOURCE_EXHAUSTED.*([Mm]emory|[Aa]llocat)"
)
_ON_THE_HOST = re.compile(r"MemoryError|can(no|')t allocate memory|not enough memory|bad_alloc", re.IGNORECASE)
# What libraries say when they get no memory, and also for other reasons.
_PERHAPS = re.compile(r"could not (create|execute) a primitive|can't start new thread|failed to map segment")
_ALL_BUT_FULL = 0.9
_REQUESTED = re.compile(r"to allocate (\d+(?:\.\d*)?) ?(?:([KMGTPE])i?B?|bytes)\b")
_MOST_LOCALS = 2000
_UNKNOWN_DEVICE = MemoryLimit("device", 0, 0, 0, 0)


class AllocationProbe(Probe):
    """Each part that it adds is kept, even if there is no memory for the next."""

    name = "Explaining the lack of memory"

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._oom_event: OutOfMemoryEvent | None = None

    def store(self, state: State) -> None:
        state.oom_event = self._oom_event or state.oom_event

    def on_error(self, error: BaseException) -> None:
        for cause in filter(None, (error, error.__cause__)):
            if (oom_event := self._recognise(cause)) is not None:
                self._oom_event = oom_event
                self._add_batch_and_graph(oom_event, cause)
                self.stage.probe(RetainerProbe).search()
                return

    def _recognise(self, error: BaseException) -> OutOfMemoryEvent | None:
        message = describe(error)
        memory_limit = self.stage.probe(MemoryLimitProbe).read()
        if memory_limit.kind == "address space":  # the stage has just let go of its reserve
            memory_limit = replace(memory_limit, used_bytes=memory_limit.used_bytes + RESERVED_BYTES)
        unused_bytes = 0
        if _ON_A_DEVICE.search(message):
            memory_limit, unused_bytes = self.stage.probe(CudaProbe).read_memory_limit() or (_UNKNOWN_DEVICE, 0)
        elif not _is_of_the_host(message, memory_limit):
            return None
        stack = frames.stack_of_error(error)
        return OutOfMemoryEvent(
            at=location.describe(self.session.position_of_error(), stack),
            memory_limit=memory_limit,
            has_failed=True,
            requested_bytes=requested_bytes(message),
            phase="data" if "DataLoader worker" in message else location.phase_of(stack),
            unused_bytes=unused_bytes,
        )

    def _add_batch_and_graph(self, oom_event: OutOfMemoryEvent, error: BaseException) -> None:
        training = self.stage.training
        its_frames = frames.frames_of_error(error)
        parts = training.batch_in(its_frames) if oom_event.at.in_step and oom_event.phase != "data" else {}
        batch = [BatchTensor(name, list(part.shape), part.dtype) for name, part in parts.items()]
        held = footprint.footprint_of(training)
        self._oom_event = oom_event = replace(oom_event, batch=batch, held=held)
        if not graphs.can_peek() or self.stage.settings.device == "xla":
            return
        # The error's frames still hold what the forward pass had made.
        values = [value for frame in _safe_to_read(its_frames) for value in list(frame.f_locals.values())][
            :_MOST_LOCALS
        ]
        activations, reached = footprint.activations_behind(_few_tensors(values), training)
        trained = [id(each) for each in training.named_parameters().values() if each.requires_grad]
        share = len(reached.intersection(trained)) / len(trained) if trained else None
        self._oom_event = replace(oom_event, held=replace(held, activations=activations), reached_share=share)


def _safe_to_read(its_frames: list[FrameType]) -> list[FrameType]:
    """Reading a function's variables leaves a copy with its frame. In one that goes on, `del` would free nothing."""
    running = {id(frame) for frame, _ in traceback.walk_stack(inspect.currentframe())}
    return [each for each in its_frames if id(each) not in running or not each.f_code.co_flags & inspect.CO_OPTIMIZED]


def _is_of_the_host(message: str, memory_limit: MemoryLimit) -> bool:
    is_full = memory_limit.used_bytes >= _ALL_BUT_FULL * memory_limit.limit_bytes
    return bool(_ON_THE_HOST.search(message) or (is_full and _PERHAPS.search(message)))


def requested_bytes(message: str) -> int | None:
    match = _REQUESTED.search(message)
    if match is None:
        return None
    power = "KMGTPE".index(match[2]) + 1 if match[2] else 0
    return round(float(match[1]) * (1 << 10 * power))


def _few_tensors(values: list[object]) -> list[torch.Tensor]:
    """A long list among a frame's variables is data, or a leak, and no part of this step."""
    short = [each for each in values if type(each) not in (list, tuple, dict) or len(each) <= 256]  # type: ignore[arg-type]
    return storages.tensors_in(short)
