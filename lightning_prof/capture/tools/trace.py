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
    GAVE_WAY,
    ProfilerHandover,
    discard_overrun,
    refuse_second_profiler,
    stop_for_good,
)
from lightning_prof.capture.tools.folded import folded_stacks
from lightning_prof.capture.tools.tool import Options, Output, Tool, tracer_name
from lightning_prof.capture.tools.trace_ranges import ModuleRanges, Range
from lightning_prof.patching import Patches
from lightning_prof.recording.observer import Hooks
from lightning_prof.traces.names import ACTION, STEP

_PASSED_ON = (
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
        self.pieces: list[Any] = []  # a stopped torch profiler for each stretch that nothing cut into
        self._unread: list[Any] = []  # stopped, and not yet among the pieces
        self._files: list[Path] = []  # one for each piece
        self._limit = EventLimit(options.get("max_events", DEFAULT_MAX_EVENTS), self.profiles_python)
        self._profile: Any = None
        self._python_hook: object = None  # what `with_stack` gives to sys.setprofile
        self._slot_patches = Patches()
        self._thread = native.get_ident()
        self._right_of_way: ProfilerHandover | None = None
        self._modules: ModuleRanges | None = None
        self._ranges: list[Range] = []
        self._step_range: Range | None = None
        self._step = 0

    def start(self) -> None:
        refuse_second_profiler()
        self._read_pieces()
        profile = torch.profiler.profile(**self._arguments())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*clears events at the end of each cycle")
            profile.start()
        self._profile = profile
        self._python_hook = sys.getprofile()
        self._right_of_way = ProfilerHandover(functools.partial(self._end_early, GAVE_WAY))
        if profile.with_stack:
            self._slot_patches = python_slot.before_each_claim(python_slot.take_from_torch)
        profile.add_metadata("Framework", "pytorch-lightning")
        if self.options.get("record_module_names", True):
            self._modules = ModuleRanges(self.model, self._may_open_range)
        self._limit.begin_piece()

    def _arguments(self) -> dict[str, Any]:
        options = self.options
        arguments = {name: options[name] for name in _PASSED_ON if name in options}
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
        if self._right_of_way is not None:
            self._right_of_way.close()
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
        """The moments at which a trace can end within a step. Only its own thread can stop it."""
        if self._right_of_way is not None and self._profile is not None and native.get_ident() == self._thread:
            self._right_of_way.yield_if_asked()
            # Autograd restores the profiler's state when it returns, so a trace must not be stopped inside it.
            if self._limit.is_passed_by_one_more_range() and not is_in_backward():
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
        right_of_way = self._right_of_way
        self._right_of_way = None
        if right_of_way is not None and right_of_way.was_overrun:
            self.ended_early = f"{GAVE_WAY} Its events are lost."
            right_of_way.close()
            self.close()
            discard_overrun(profile)
            return
        with contextlib.ExitStack() as in_any_case:
            if right_of_way is not None:
                in_any_case.callback(right_of_way.close)
            in_any_case.enter_context(python_slot.newcomer_kept(self._python_hook))
            in_any_case.callback(stop_for_good, profile)
            self.close()
        if keep:
            self._unread.append(profile)
        if not self.is_in_a_hurry:
            self._read_pieces()

    def _read_pieces(self) -> None:
        while self._unread:
            self._keep(self._unread.pop(0))

    def _keep(self, profile: Any) -> None:
        events = profile.profiler.kineto_results.events()
        if self._limit.would_exhaust_memory(len(events)):
            self.ended_early = f"writing its last {len(events):,} events would take all free memory, so they are lost."
            return
        self.pieces.append(profile)
        self._limit.end_piece(len(events))
        profile.step_num = self._step + 1
        self._files.append(self.folder / f"piece-{len(self.pieces):06d}")
        trace_files.save(profile, self._files[-1], self.options)

    def finish(self, run_ended: bool) -> Output:
        options = self.options
        self._read_pieces()
        if "on_trace_ready" in options:
            for piece in self.pieces:
                options["on_trace_ready"](piece)
        if options.get("export_to_flame_graph"):
            traces = (piece.profiler.kineto_results.events() for piece in self.pieces)
            stacks = folded_stacks(traces, on_device="cpu" not in options.get("metric", "cpu"))
            (self.folder / trace_files.STACKS).write_text(stacks, encoding="utf-8")
        whole = trace_files.joined(self._files) if self._files else None
        read = functools.partial(trace_files.read, whole, options, self._torchs_table())
        return Output(read, self.folder, trace_files.TRACE if whole and trace_files.is_kept(options) else None)

    def _torchs_table(self) -> str | None:
        """As Lightning's class prints it."""
        options = self.options
        if "table_kwargs" not in options or not self.pieces:
            return None
        averages = function_events(self.pieces).key_averages(options.get("group_by_input_shapes", False))
        has_device = any(event.device_type.name != "CPU" for event in averages)
        sort_by = options.get("sort_by_key") or ("cuda_time_total" if has_device else "cpu_time_total")
        table: str = averages.table(sort_by=sort_by, row_limit=options.get("row_limit", 20), **options["table_kwargs"])
        return table


def function_events(pieces: Sequence[Any]) -> EventList:
    """torch's own form of the events. Building it is slow, so it waits until someone asks."""
    lists: list[EventList] = [piece.events() for piece in pieces]
    if len(lists) == 1:
        return lists[0]
    events = EventList([event for each in lists for event in each])
    vars(events).update(vars(lists[0]) if lists else {torch_private.IS_TREE_BUILT.name: True})
    return events
