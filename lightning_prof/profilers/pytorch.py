"""`PyTorchProfiler`: the account, and a torch capture in each loop."""

import functools
import inspect
import shutil
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.autograd.profiler_util import EventList
from torch.profiler import ProfilerAction, ProfilerActivity

from lightning_prof.actions import STEP_HOOKS
from lightning_prof.capture import spec, trace
from lightning_prof.capture.on_first_action import OnFirstAction
from lightning_prof.capture.results import Export
from lightning_prof.capture.scheduler import Window
from lightning_prof.capture.spec import Capture
from lightning_prof.capture.tool import Tool
from lightning_prof.capture.triggers import BySchedule, Early, Trigger
from lightning_prof.profilers.base import HANG_AFTER_S, Profiler
from lightning_prof.profilers.namespaces import MISCONFIGURATION
from lightning_prof.profilers.report_file import write_files
from lightning_prof.profilers.stage import Stage
from lightning_prof.run import Run
from lightning_prof.store.folder import Folder

Misconfigured: Any = type("Misconfigured", (*MISCONFIGURATION, ValueError), {"__module__": __name__})
_DEFAULT = "default"
_SCHEDULE_KEYS = tuple(inspect.signature(torch.profiler.schedule).parameters)


@spec.suggests_arguments
class PyTorchProfiler(Profiler):
    """Drop-in for Lightning's class. It takes that class's arguments and those of `torch.profiler.profile`.

    Args:
        schedule: A `torch.profiler.schedule`, or a mapping of its arguments. Its step is one whole batch, and each
            loop has its own count. None traces every batch. The default traces three early batches of each loop.
        record_shapes: On by default.
        export_to_flame_graph: Also write a ``.stack`` file of folded stacks, weighted by `metric`.
    """

    STEP_FUNCTIONS = frozenset(STEP_HOOKS)
    AVAILABLE_SORT_KEYS = frozenset(spec.SORT_KEYS)

    def __init__(
        self,
        dirpath: str | Path | None = None,
        filename: str | None = None,
        group_by_input_shapes: bool = False,
        emit_nvtx: bool = False,
        export_to_chrome: bool = True,
        row_limit: int = 20,
        sort_by_key: str | None = None,
        record_module_names: bool = True,
        table_kwargs: dict[str, Any] | None = None,
        *,
        schedule: dict[str, int] | Callable[[int], Any] | str | None = _DEFAULT,
        activities: list[str | ProfilerActivity] | None = None,
        on_trace_ready: Callable[..., Any] | None = None,
        record_shapes: bool = True,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: Any = None,
        execution_trace_observer: Any = None,
        acc_events: bool | None = None,
        custom_trace_id_callback: Callable[[], str] | None = None,
        post_processing_timeout_s: float | None = None,
        export_to_flame_graph: bool = False,
        metric: str = "self_cpu_time_total",
        use_cpu: bool | None = None,
        use_cuda: bool | None = None,
        enabled: bool = True,
        captures: list[Capture] | None = None,
        config: str | Path | None = None,
        hang_after_s: float | None = HANG_AFTER_S,
        save: bool = True,
    ) -> None:
        given = dict(locals())
        super().__init__(dirpath, filename, captures=captures, config=config, hang_after_s=hang_after_s, save=save)
        if sort_by_key is not None and sort_by_key not in self.AVAILABLE_SORT_KEYS:
            raise Misconfigured(
                f"Found sort_by_key: {sort_by_key}. Should be within {sorted(self.AVAILABLE_SORT_KEYS)}."
            )
        _check_table_kwargs(table_kwargs or {})
        if activities is None and (use_cpu is not None or use_cuda is not None):
            given["activities"] = ["cpu"] * (use_cpu is not False) + ["cuda"] * bool(use_cuda)
        if experimental_config is not None:
            trace.experimental_config(experimental_config)
        tool = "nvtx" if emit_nvtx else "torch"
        self._capture = Capture(tool, options={name: given[name] for name in spec.options_of(tool)})
        self._schedule = _checked_schedule(schedule)
        self._enabled = enabled
        self._trace_alone()

    def _trace_alone(self) -> None:
        self._last: trace.Trace | None = None
        self._alone = OnFirstAction(self._capture.options)
        if self._enabled and self._capture.tool == "torch":
            self._outside.session.recorder.attach(self._alone)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last": None, "_alone": None, "_schedule": _portable(self._schedule)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._trace_alone()

    @property
    def run(self) -> Run:
        """Without a Trainer, asking for it ends the trace that the first action began."""
        if (tool := self._alone.take()) is not None:
            self._last, self._outside.capture = tool, ("torch", tool.finish(True)[1])
            for file, folder, name in self._copies(tool, None):
                write_files(str(folder), functools.partial(_copy, file, name), self._session.faults)
            shutil.rmtree(tool.folder, ignore_errors=True)
        return super().run

    def teardown(self, stage: str | None = None) -> None:
        super().teardown(stage)
        self._alone.close()

    @property
    def function_events(self) -> EventList | None:
        """torch's events for the latest window of the stage's own loop."""
        return None if self._last is None else self._last.function_events()

    def _equip(self, stage: Stage) -> None:
        super()._equip(stage)
        self._outside.session.recorder.detach(self._alone)
        self._alone.close()
        self._last = None
        for loop in ("train", "validate") if stage.main_loop == "train" else (stage.main_loop,):
            if self._enabled:
                window = Window(self._trigger(stage, loop), preset=True)
                window.exports = lambda tool, loop: self._exports(stage, tool, loop)
                stage.scheduler.add(window)

    def _trigger(self, stage: Stage, loop: str) -> Trigger:
        capture, schedule = Capture(self._capture.tool, loop=loop, options=self._capture.options), self._schedule
        if schedule is None or (schedule == _DEFAULT and capture.tool == "nvtx"):  # Lightning's nvtx has no window
            return BySchedule(capture, lambda step: ProfilerAction.RECORD)
        if schedule == _DEFAULT:
            return Early(capture, lambda: stage.batches_per_update() if loop == "train" else 1)
        return BySchedule(capture, _from_mapping(schedule) if isinstance(schedule, Mapping) else schedule)

    def _exports(self, stage: Stage, tool: Tool, loop: str) -> list[Export]:
        if isinstance(tool, trace.Trace) and (loop == stage.main_loop or self._last is None):
            self._last = tool
        return self._copies(
            tool, f"[Strategy]{stage.settings.get('strategy', '')}.{STEP_HOOKS[spec.LOOPS.index(loop)]}"
        )

    def _copies(self, tool: Tool, action: str | None) -> list[Export]:
        """Beside the report, named as Lightning names them, where TensorBoard's plugin looks."""
        if not self.dirpath:
            return []
        name = self._prepare_filename(action, extension="")
        names = {trace.TRACE: f"{name}.{time.time_ns()}.pt.trace.json", trace.STACKS: f"{name}.stack"}
        files = {tool.folder / file: copy for file, copy in names.items()}
        return [(file, Folder.at(self.dirpath), copy) for file, copy in files.items() if file.exists()]


def _copy(file: Path, name: str, folder: Folder) -> None:
    folder.copy_in(str(file), name)


def _check_table_kwargs(table_kwargs: Mapping[str, Any]) -> None:
    valid = set(inspect.signature(EventList.table).parameters) - {"self", "sort_by", "row_limit"}
    for key in table_kwargs:
        if key in ("sort_by", "row_limit"):
            raise KeyError(f"Found invalid table_kwargs key: {key}. It is an argument of the profiler itself.")
        if key not in valid:
            raise KeyError(f"Found invalid table_kwargs key: {key}. Should be within {sorted(valid)}.")


def _checked_schedule(schedule: Any) -> Any:
    if isinstance(schedule, Mapping):
        for key in schedule.keys() - set(_SCHEDULE_KEYS):
            raise spec.unknown("key of schedule", key, _SCHEDULE_KEYS)
        try:
            _from_mapping(schedule)(0)
        except (AssertionError, TypeError, ValueError) as error:
            raise Misconfigured(f"schedule={schedule!r} is no valid torch.profiler.schedule: {error}") from None
        return dict(schedule)
    if schedule is not None and schedule != _DEFAULT:
        if not callable(schedule):
            raise Misconfigured(f"Schedule should be a callable or a mapping. Found: {schedule}")
        if not isinstance(action := schedule(0), ProfilerAction):
            raise Misconfigured(f"Schedule should return a `torch.profiler.ProfilerAction`. Found: {action}")
    return schedule


def _from_mapping(arguments: Mapping[str, int]) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about a warm-up of 0, once for each loop and process
        return torch.profiler.schedule(**{"wait": 0, "warmup": 0, **arguments})


def _portable(schedule: Any) -> Any:
    """torch's schedule is a closure, which cannot be pickled for a spawned process. Its arguments can."""
    if getattr(schedule, "__qualname__", "") == "schedule.<locals>.schedule_fn":
        arguments = inspect.getclosurevars(schedule).nonlocals
        return {key: arguments[key] for key in _SCHEDULE_KEYS if key in arguments}
    return schedule
