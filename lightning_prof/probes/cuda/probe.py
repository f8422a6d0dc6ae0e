"""Time the steps on a CUDA device, and read its gauges from NVML. It never touches a device that the job does not."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lightning_prof import imports
from lightning_prof.probes.cuda.device_timer import DeviceMemory, DeviceTimer
from lightning_prof.probes.probe import Probe, ProbeContext
from lightning_prof.store.format import UNMEASURED
from lightning_prof.store.state import MemoryLimit, State

# NVML's throttle reasons that cost speed: power cap, hardware slowdown, thermal (software, hardware), power brake.
_THROTTLE_MASK = 0x4 | 0x8 | 0x20 | 0x40 | 0x80
# Drivers before 535 have only the second, and CUDA 14 drops it.
_THROTTLE_REASON_FUNCTIONS = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")


class GaugeReading(NamedTuple):
    percent: int = UNMEASURED
    milliwatts: int = UNMEASURED
    throttled: int = UNMEASURED  # 1 or 0


class CudaProbe(Probe):
    name = DeviceTimer.name

    def __init__(self, stage: ProbeContext) -> None:
        super().__init__(stage)
        self._timer: DeviceTimer | None = None
        self._gauges: Gauges | None = None
        self._device: CudaDevice | None = None

    def use_device(self, device: torch.device) -> None:
        if device.type == "cuda" and torch.cuda.is_initialized() and self._timer is None:
            cuda = CudaDevice(torch.cuda.current_device() if device.index is None else device.index)
            self._device = cuda
            self._timer = DeviceTimer(self.session, cuda, fitting=self.stage.main_loop == "train")
            self.session.recorder.attach(self._timer)
            self._gauges = Gauges(cuda.uuid)

    def leave_out_step(self) -> None:
        if self._timer is not None:
            self._timer.leave_out_step()

    def read_gauges(self) -> GaugeReading:
        return GaugeReading() if self._gauges is None else self._gauges.read()

    def latest_memory_limit(self) -> MemoryLimit | None:
        """The device's memory use and capacity at the end of the last timed step. Safe to call from any thread."""
        if self._timer is None or self._device is None or (memory := self._timer.latest_memory) is None:
            return None
        return _memory_limit(self._device.total_bytes, memory.reserved_bytes, memory)

    def read_memory_limit(self) -> tuple[MemoryLimit, int] | None:
        """The device's current memory use by all processes, and the bytes that torch has reserved but not allocated."""
        if self._device is None:
            return None
        memory = self._device.memory()
        memory_limit = _memory_limit(self._device.total_bytes, self._device.used_bytes(), memory)
        return memory_limit, memory.reserved_bytes - memory.allocated_bytes

    def store(self, state: State) -> None:
        if self._timer is not None:
            self._timer.store(state)
            state.device_memory_limit = self.latest_memory_limit()

    def stop(self, failed: bool) -> None:
        if self._gauges is not None:
            self._gauges.close()


def _memory_limit(total_bytes: int, used_bytes: int, memory: DeviceMemory) -> MemoryLimit:
    return MemoryLimit("device", total_bytes, used_bytes, memory.allocated_bytes, memory.peak_bytes)


class CudaDevice:
    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.name: str = properties.name
        self.total_bytes: int = properties.total_memory
        self.uuid: object = properties.uuid
        self._index = index

    def new_event(self) -> Any:
        return torch.cuda.Event(enable_timing=True)

    def record(self, event: Any) -> None:
        event.record(torch.cuda.current_stream(self._index))

    def is_done(self, event: Any) -> bool:
        return bool(event.query())

    def elapsed_ns(self, first: Any, second: Any) -> int:
        return round(float(first.elapsed_time(second)) * 1e6)

    def is_idle(self) -> bool:
        return bool(torch.cuda.current_stream(self._index).query())

    def is_capturing(self) -> bool:
        with torch.cuda.device(self._index):  # the call queries the current device, which may have no context yet
            return bool(torch.cuda.is_current_stream_capturing())

    def used_bytes(self) -> int:
        """Device memory in use, by this process and any other."""
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._index)
        return total_bytes - free_bytes

    def memory(self) -> DeviceMemory:
        # The peak is never reset: the user's own max_memory_allocated() would change.
        stats = torch.cuda.memory_stats_as_nested_dict(self._index)
        allocated = stats["allocated_bytes"]["all"]
        return DeviceMemory(allocated["current"], stats["reserved_bytes"]["all"]["current"], allocated["peak"])


class Gauges:
    """Reads a GPU's utilisation, power and throttling from NVML. What cannot be read is `UNMEASURED`.

    The GPU is looked up by UUID, since NVML's indices ignore CUDA_VISIBLE_DEVICES.
    """

    def __init__(self, uuid: object) -> None:
        self._nvml: Any = None
        self._handle: Any = None
        try:
            pynvml = imports.module("pynvml")
        except ImportError:
            return
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._nvml = pynvml
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{str(uuid).removeprefix('GPU-')}")

    def read(self) -> GaugeReading:
        nvml = self._nvml
        handle = self._handle
        return GaugeReading(
            self._query(lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu),
            self._query(lambda: nvml.nvmlDeviceGetPowerUsage(handle)),
            next(
                (value for value in map(self._throttled, _THROTTLE_REASON_FUNCTIONS) if value != UNMEASURED), UNMEASURED
            ),
        )

    def _throttled(self, function_name: str) -> int:
        function = getattr(self._nvml, function_name, None)
        return UNMEASURED if function is None else self._query(lambda: bool(function(self._handle) & _THROTTLE_MASK))

    def _query(self, query: Callable[[], int]) -> int:
        if self._handle is not None:
            with contextlib.suppress(self._nvml.NVMLError):
                return int(query())
        return UNMEASURED

    def close(self) -> None:
        self._handle = None
        if self._nvml is not None:
            self._nvml.nvmlShutdown()  # reference-counted, so the user's own nvmlInit stays in effect
