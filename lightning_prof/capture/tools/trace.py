"""The `torch` tool: torch.profiler, with a range for each step, action and module."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.autograd.profiler_util import EventList
from torch.profiler import ProfilerActivity

from lightning_prof import faults, native, torch_private
from lightning_prof.actions import Action
from lightning_prof.capture.tools import python_slot, trace_files
from lightning_prof.capture.tools.backward_passes import is_in_backward
from lightning_prof.capture.tools.event_limit import DEFAULT_MAX_EVENTS, EventLimit
from lightning_prof.capture.tools.exclusive import (
    YIELDED_REASON,
    ProfilerHandover,
    discard_preempted,
    refuse_second_profiler,
    stop_and_clean_up,
)
from lightning_prof.capture.tools.folded import folded_stacks
from lightning_prof.capture.tools.tool import Options, Output, Tool, tracer_name
from lightning_prof.capture.tools.trace_ranges import ModuleRanges, Range
from lightning_prof.patching import Patches
from lightning_prof.recording.observer import Hooks
from lightning_prof.traces.names import ACTION, STEP

_FORWARDED_OPTIONS = (
    "profile_memory",
    "with_modules",
    "execution_trace_observer",
    "custom_trace_id_callback",
    "post_processing_timeout_s",
    "acc_events",
)


def experimental_config(given: Any) -> Any:
    return torch_private.EXPERIMENTAL_CONFIG(**given) if isinstance(given, Mapping) else given


class Trace(Tool):
    def __init__(self, options: Options, folder: Path, model: torch.nn.Module | None) -> None:
        super().__init__(options, folder, model)
        self.profiles_python = bool(options.get("with_stack") or options.get("export_to_flame_graph"))
        self.segments: list[Any] = []  # a stopped torch profiler for each uninterrupted segment of the window
        self._unread: list[Any] = []  # stopped profilers that are not yet in `segments`
        self._files: list[Path] = []  # one for each segment
        self._limit = EventLimit(options.get("max_events", DEFAULT_MAX_EVENTS), self.profiles_python)
        self._profile: Any = None
        self._python_hook: object = None  # what `with_stack` gives to sys.setprofile
        self._slot_patches = Patches()
        self._thread = native.get_ident()
        self._handover: ProfilerHandover | None = None
        self._modules: ModuleRanges | None = None
        self._ranges: list[Range] = []
        self._step_range: Range | None = None
        self._step = 0

    def start(self) -> None:
        refuse_second_profiler()
        self._read_segments()
        profile = torch.profiler.profile(**self._arguments())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*clears events at the end of each cycle")
            profile.start()
        self._profile = profile
        self._python_hook = sys.getprofile()
        self._handover = ProfilerHandover(functools.partial(self._end_early, YIELDED_REASON))
        if profile.with_stack:
            self._slot_patches = python_slot.before_each_claim(python_slot.release_torch_slot)
        profile.add_metadata("Framework", "pytorch-lightning")
        if self.options.get("record_module_names", True):
            self._modules = ModuleRanges(self.model, self._may_open_range)
        self._limit.begin_segment()

    def _arguments(self) -> dict[str, Any]:
        options = self.options
        arguments = {name: options[name] for name in _FORWARDED_OPTIONS if name in options}
        arguments["activities"] = self._activities()
        arguments["record_shapes"] = options.get("record_shapes", True) or options.get("group_by_input_shapes", False)
        # FLOPs cost little once shapes are there, and the hotspot finding needs them.
        arguments["with_flops"] = options.get("with_flops", False) or arguments["record_shapes"]
        if "experimental_config" in options:
            arguments["experimental_config"] = experimental_config(options["experimental_config"])
        if self.profiles_python and sys.getprofile() is not None:
            faults.warn("The torch capture leaves out Python's stacks: they would switch off another profiler.")
        elif self.profiles_python:
            arguments["with_stack"] = True
        return arguments

    def _activities(self) -> list[Any]:
        by_name = {name.lower(): activity for name, activity in ProfilerActivity.__members__.items()}
        if given := self.options.get("activities"):
            return [by_name[each.lower()] if isinstance(each, str) else each for each in given]
        # Lightning initialises CUDA in any job. Tracing it would create a context in one that trains on the CPU.
        if torch.cuda.is_initialized() and any(map(torch.cuda.memory_reserved, range(torch.cuda.device_count()))):
            return [ProfilerActivity.CPU, ProfilerActivity.CUDA]
        return [ProfilerActivity.CPU]

    def check_limits(self) -> None:
        if self._profile is None or not self._limit.may_be_reached():
            return
        self.stop(keep=True)
        if self._limit.is_reached:
            self.ended_early = self._limit.explanation()
        elif not self.ended_early:
            self.start()

    def _end_early(self, reason: str) -> None:
        self.ended_early = reason
        self.stop(keep=True)

    def forked(self) -> None:
        if self._handover is not None:
            self._handover.close()
        if self._modules is not None:
            self._modules.remove()
        torch_private.ENABLE_RECORD_FUNCTION(False)
        if self.profiles_python:
            sys.setprofile(None)

    def watch(self, action: Action) -> Hooks:
        return functools.partial(self._open_range, ACTION + tracer_name(action.name)), self._close_range

    def begin_step(self, loop: str, step: int) -> None:
        self._step = step
        self._step_range = self._open_range(f"{STEP}{step}")

    def end_step(self, loop: str, step: int) -> None:
        self._close_range(self._step_range)

    def _may_open_range(self) -> bool:
        """Whether the trace is still running, after ending it if it is at its limit or another profiler waits.

        This is the only place where a trace can end within a step. Only its own thread can stop it.
        """
        if self._handover is not None and self._profile is not None and native.get_ident() == self._thread:
            self._handover.yield_if_asked()
            # Autograd restores the profiler's state when it returns, so a trace must not be stopped inside it.
            if self._limit.add_range_and_check() and not is_in_backward():
                self._end_early(self._limit.explanation())
        return self._profile is not None

    def _open_range(self, name: str) -> Range | None:
        if not self._may_open_range():
            return None
        self._ranges.append(Range(name))
        return self._ranges[-1]

    def _close_range(self, opened: Range | None) -> None:
        if opened is not None and opened in self._ranges:
            self._ranges.remove(opened)
            opened.close()

    def close(self) -> None:
        self._slot_patches.remove()
        modules = self._modules
        self._modules = None
        if modules is not None:
            modules.remove()
            modules.close_open_ranges()
        while self._ranges:
            self._ranges.pop().close()

    def stop(self, keep: bool) -> None:
        profile = self._profile
        self._profile = None
        if profile is None:
            return
        handover = self._handover
        self._handover = None
        if handover is not None and handover.was_preempted:
            self.ended_early = f"{YIELDED_REASON} Its events are lost."
            handover.close()
            self.close()
            discard_preempted(profile)
            return
        with contextlib.ExitStack() as cleanup:
            if handover is not None:
                cleanup.callback(handover.close)
            cleanup.enter_context(python_slot.preserving_other_profiler(self._python_hook))
            cleanup.callback(stop_and_clean_up, profile)
            self.close()
        if keep:
            self._unread.append(profile)
        if not self.should_defer_work:
            self._read_segments()

    def _read_segments(self) -> None:
        while self._unread:
            self._save_segment(self._unread.pop(0))

    def _save_segment(self, profile: Any) -> None:
        events = profile.profiler.kineto_results.events()
        if self._limit.would_exhaust_memory(len(events)):
            self.ended_early = f"writing its last {len(events):,} events would take all free memory, so they are lost."
            return
        self.segments.append(profile)
        self._limit.end_segment(len(events))
        profile.step_num = self._step + 1
        self._files.append(self.folder / f"piece-{len(self.segments):06d}")
        trace_files.save(profile, self._files[-1], self.options)

    def finish(self, run_ended: bool) -> Output:
        options = self.options
        self._read_segments()
        if "on_trace_ready" in options:
            for segment in self.segments:
                options["on_trace_ready"](segment)
        if options.get("export_to_flame_graph"):
            traces = (segment.profiler.kineto_results.events() for segment in self.segments)
            stacks = folded_stacks(traces, on_device="cpu" not in options.get("metric", "cpu"))
            (self.folder / trace_files.STACKS).write_text(stacks, encoding="utf-8")
        merged = trace_files.merge(self._files) if self._files else None
        read = functools.partial(trace_files.read, merged, options, self._torch_table())
        return Output(
            read, self.folder, trace_files.TRACE if merged and trace_files.keeps_trace_file(options) else None
        )

    def _torch_table(self) -> str | None:
        """torch's table of operators, as Lightning's PyTorchProfiler prints it. None without `table_kwargs`."""
        options = self.options
        if "table_kwargs" not in options or not self.segments:
            return None
        averages = function_events(self.segments).key_averages(options.get("group_by_input_shapes", False))
        has_device = any(event.device_type.name != "CPU" for event in averages)
        sort_by = options.get("sort_by_key") or ("cuda_time_total" if has_device else "cpu_time_total")
        table: str = averages.table(sort_by=sort_by, row_limit=options.get("row_limit", 20), **options["table_kwargs"])
        return table


def function_events(segments: Sequence[Any]) -> EventList:
    """The segments' events as one torch `EventList`. Building it is slow, so it is done only on demand."""
    lists: list[EventList] = [segment.events() for segment in segments]
    if len(lists) == 1:
        return lists[0]
    events = EventList([event for each in lists for event in each])
    vars(events).update(vars(lists[0]) if lists else {torch_private.IS_TREE_BUILT.name: True})
    return events
