"""The `xla` tool, and XLAProfiler's trace markers and profiler server."""

from __future__ import annotations

import importlib
import socket
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import psutil
import torch

from lightning_prof import signals, torch_private
from lightning_prof.action_names import STEP_HOOK_OF_LOOP, STEP_HOOKS
from lightning_prof.actions import Action
from lightning_prof.capture.tools.tool import Options, Output, Tool, Unavailable, tracer_name
from lightning_prof.faults import Refusal, warn
from lightning_prof.patching import Function, Patches
from lightning_prof.recording.observer import Hooks, Observer, do_nothing
from lightning_prof.store.results import TextResult

INSTALL_HINT = "torch_xla is not installed. Install it with: pip install torch_xla (in the version of your torch)."
STEP_FUNCTIONS = frozenset(STEP_HOOKS)
RECORD_FUNCTIONS = STEP_FUNCTIONS | {"backward", "optimizer_step", "batch_to_device", "train_dataloader_next"}
_NO_SERVER = object()  # a placeholder, so that no other server is tried in this stage
_LEVEL = 1  # the level of detail at which a TraceMe is recorded


class PortRefused(Refusal, OSError):
    pass


def profiler_module() -> Any:
    try:
        return importlib.import_module("torch_xla.debug.profiler")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(INSTALL_HINT, name="torch_xla") from error


def start_server(port: int, is_public: bool) -> Any:
    """Start torch_xla's profiler server, which runs until its last reference is dropped.

    torch_xla does not report a busy port, so the port is tested first.
    """
    with socket.socket() as probe:
        if sys.platform != "win32":
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # connections that just ended do not count
        try:
            probe.bind(("", port))
        except OSError as error:
            advice = "Choose another with XLAProfiler(port=...), or port=None for no server."
            raise PortRefused(error.errno, f"XLAProfiler cannot use port {port}: {error.strerror}. {advice}") from None
    server = profiler_module().start_server(port, only_on_master=False)  # the default would initialise the runtime
    try:
        if not is_public:
            _bind_to_loopback(port)
    except OSError as error:  # before Linux 5.7 it takes a privilege
        signals.raise_if_from_a_handler(error)
        advice = "XLAProfiler(public=True) starts one that other machines can reach."
        warn(f"XLAProfiler runs no server, since it cannot keep one to this machine: {error}. {advice}")
        return _NO_SERVER
    return server


def _bind_to_loopback(port: int) -> None:
    """Bind the server to loopback. torch_xla takes no address, and listens on all interfaces with no authentication."""
    for each in psutil.Process().net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN and each.laddr.port == port:
            with socket.fromfd(each.fd, each.family, each.type) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


class Markers(Observer):
    """Ranges and step markers for whoever is tracing, from this process or through the server.

    They are bare TraceMe objects. xp.Trace costs 78 us and names the graph's scopes; xp.StepTrace cuts the graph.
    """

    name = "XLA's markers"

    def __init__(self, owner: MarkerSettings, on_use: Callable[[], object] = do_nothing) -> None:
        profiler_module()
        self._owner = owner
        self._on_use = on_use
        self._trace_me = torch_private.XLA_TRACE_ME.get()
        self._in_step = False
        self._step: Any = None

    def watch(self, action: Action) -> Hooks | None:
        owner = self._owner
        name = action.name
        trace_me = self._trace_me
        is_enabled = self._trace_me.is_enabled
        function = name.rpartition(".")[2]
        counted = function in owner.STEP_FUNCTIONS
        if not (counted or function in owner.RECORD_FUNCTIONS or action.is_user_defined):
            return None
        if counted or function in owner.RECORD_FUNCTIONS:
            self._on_use()
        recordings = owner._recording_map
        whole_batch = function in STEP_HOOKS
        label = tracer_name(name)

        def started() -> Any:
            step = owner._get_step_num(name) if counted else None
            recording = None
            if is_enabled(_LEVEL):
                if step is None or (whole_batch and self._in_step):
                    recording = trace_me(label)
                else:
                    recording = trace_me(label, _r=1, step_num=step)
                recording.__enter__()
            recordings[name] = recording
            return recording

        def stopped(recording: Any) -> None:
            recordings.pop(name, None)
            if recording is not None:
                recording.__exit__(None, None, None)

        return started, stopped

    def begin_step(self, loop: str, step: int) -> None:
        # The marker spans the batch: the graph runs in the optimiser's step, after training_step has returned.
        self._in_step = True
        if STEP_HOOK_OF_LOOP.get(loop) in self._owner.STEP_FUNCTIONS and self._trace_me.is_enabled(_LEVEL):
            self._step = self._trace_me(STEP_HOOK_OF_LOOP[loop], _r=1, step_num=step)
            self._step.__enter__()

    def end_step(self, loop: str, step: int) -> None:
        self._in_step = False
        marker = self._step
        self._step = None
        if marker is not None:
            marker.__exit__(None, None, None)

    def on_tool_change(self, tool: Observer | None) -> None:
        if isinstance(tool, XlaTrace):
            tool.markers = Observer()  # ours are already in its trace

    def close(self) -> None:
        self._owner._recording_map.clear()


class MarkerSettings:
    """The attributes of Lightning's XLAProfiler that subclasses use: two sets of names, open recordings, counters."""

    STEP_FUNCTIONS: Collection[str] = set(STEP_FUNCTIONS)
    RECORD_FUNCTIONS: Collection[str] = set(RECORD_FUNCTIONS)

    def __init__(self) -> None:
        self._recording_map: dict[str, Any] = {}
        self._step_recoding_map: dict[str, int] = {}  # Lightning's spelling

    def _get_step_num(self, action_name: str) -> int:
        step = self._step_recoding_map[action_name] = self._step_recoding_map.get(action_name, 0) + 1
        return step


class XlaTrace(Tool):
    def __init__(self, options: Options, folder: Path, model: torch.nn.Module | None) -> None:
        super().__init__(options, folder, model)
        self.markers: Observer = Markers(MarkerSettings())
        self._segments = 0
        self._tracing = False
        self._patches = Patches()

    @classmethod
    def check(cls) -> None:
        try:
            profiler_module()
        except ImportError as error:
            raise Unavailable(f"The xla tool cannot run here: {error}") from None

    def start(self) -> None:
        if torch_private.XLA_TRACE_ME.get().is_enabled(_LEVEL):
            raise Unavailable("another XLA trace is being taken, and there is room for one.")
        profiler_module().start_trace(self.folder / f"piece-{self._segments}")
        self._tracing = True
        self._patches.function(profiler_module(), "start_trace", self._around_start_trace)

    def _around_start_trace(self, start_trace: Function) -> Function:
        def after_ours(*args: Any, **kwargs: Any) -> Any:
            self.ended_early = "it stands back for another XLA trace, since there is room for one."
            with signals.suppress(Exception):  # this is inside the user's call; `finish` reports what is missing
                self.stop(keep=True)
            return start_trace(*args, **kwargs)

        return after_ours

    def forked(self) -> None:
        self._patches.remove()

    def watch(self, action: Action) -> Hooks | None:
        return self.markers.watch(action)

    def begin_step(self, loop: str, step: int) -> None:
        self.markers.begin_step(loop, step)

    def end_step(self, loop: str, step: int) -> None:
        self.markers.end_step(loop, step)

    def stop(self, keep: bool) -> None:
        if not self._tracing:
            return
        self._tracing = False
        self._patches.remove()
        try:
            if torch_private.IS_XLA_INITIALISED():
                # So that the trace has the window's last execution. It cuts no graph.
                importlib.import_module("torch_xla.core.xla_model").wait_device_ops()
            profiler_module().stop_trace()
        finally:
            torch_private.XLA_PROFILE_STATE.get().reset()  # after a failed export it would refuse every later trace
        # torch_xla names a trace by the second, so two segments of one window could overwrite each other.
        for made in (self.folder / f"piece-{self._segments}").glob("plugins/profile/*"):
            target = (
                self.folder / "plugins" / "profile" / (made.name + (f"_{self._segments}" if self._segments else ""))
            )
            target.parent.mkdir(parents=True, exist_ok=True)
            made.rename(target)
        self._segments += 1

    def finish(self, run_ended: bool) -> Output:
        planes = sorted(self.folder.rglob("*.xplane.pb"))
        if not planes:
            raise RuntimeError("torch_xla wrote no trace.")
        text = "Open the folder that holds plugins/ with xprof --logdir or tensorboard --logdir."
        return Output(TextResult(text=text), self.folder, planes[0].relative_to(self.folder).as_posix())
