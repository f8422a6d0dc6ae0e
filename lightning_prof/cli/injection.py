"""Inside a script under `lightning-prof run` or `tune`: hook each Trainer. It imports nothing until there is one."""

from __future__ import annotations

import atexit
import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

SETTINGS = "LIGHTNING_PROF_RUN"
LAUNCHED_PID = "LIGHTNING_PROF_RUN_PID"
APPLY = "LIGHTNING_PROF_APPLY"
_TRIAL = "LIGHTNING_PROF_TRIAL"  # `tuning.processes.ORDER`, which is slow to import
_RUNS_A_STAGE = "_run"  # private to Lightning, and here because its table of such names imports torch
_TRAINERS = ("pytorch_lightning.trainer.trainer", "lightning.pytorch.trainer.trainer")


def install() -> None:
    if _TRIAL in os.environ:
        sys.meta_path.insert(0, _Finder(_extend_for_a_trial))
    elif SETTINGS in os.environ:
        sys.meta_path.insert(0, _Finder(_extend))
        if os.environ.get(LAUNCHED_PID) == str(os.getpid()):
            atexit.register(_say_nothing_was_profiled)


def _say_nothing_was_profiled() -> None:
    if "torch" in sys.modules and "torch.distributed.launcher" not in sys.modules:  # a launcher's children train
        print(
            "lightning-prof: This process made no Trainer, so it was not profiled. "
            "For Fabric or a plain loop, use `with SimpleProfiler() as profiler:` and `profiler.iterate(loader)`.",
            file=sys.stderr,
        )


class _Finder:
    """Lets the usual finders load a Trainer's module, and then adds to its class."""

    def __init__(self, extend: Callable[[Any], None]) -> None:
        self._extend = extend
        self._waiting_for = set(_TRAINERS)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._waiting_for:
            return None
        self._waiting_for.remove(name)
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_extend(module: Any) -> None:
                execute(module)
                self._extend(module.Trainer)

            spec.loader.exec_module = execute_and_extend  # type: ignore[method-assign]
        return spec


def _extend(trainer_class: Any) -> None:
    from lightning_prof.patching import Patches

    for_good = Patches()
    for_good.function(trainer_class, "__init__", _equipping_after)
    # A copy of a Trainer, as in a spawned process, comes without our profiler and without a call of __init__.
    if hasattr(trainer_class, _RUNS_A_STAGE):
        for_good.function(trainer_class, _RUNS_A_STAGE, _equipping_before)
    if APPLY in os.environ:
        for_good.function(trainer_class, _RUNS_A_STAGE, _with_settings)


def _extend_for_a_trial(trainer_class: Any) -> None:
    from lightning_prof.patching import Patches
    from lightning_prof.tuning import processes

    processes.begin_trial()
    for_good = Patches()
    for_good.function(trainer_class, "__init__", _silencing_after)
    for_good.function(trainer_class, _RUNS_A_STAGE, _as_a_trial)


def _with_settings(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        from lightning_prof.cli import changing

        run = functools.partial(method, trainer, model, *args, **kwargs)
        return changing.run_with(os.environ[APPLY], trainer, model, run)

    return call


def _as_a_trial(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        from lightning_prof.cli import changing

        return changing.run_in_trial(trainer, model, functools.partial(method, trainer, model, *args, **kwargs))

    return call


def _silencing_after(method: Callable[..., None]) -> Callable[..., None]:
    def call(trainer: Any, *args: Any, **kwargs: Any) -> None:
        from lightning_prof.cli import changing

        method(trainer, *args, **kwargs)
        changing.silence_trainer(trainer)

    return call


def _equipping_after(method: Callable[..., None]) -> Callable[..., None]:
    def call(trainer: Any, *args: Any, **kwargs: Any) -> None:
        method(trainer, *args, **kwargs)
        _equip(trainer)

    return call


def _equipping_before(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        _equip(trainer)
        return method(trainer, *args, **kwargs)

    return call


def _equip(trainer: Any) -> None:
    from lightning_prof.faults import Faults

    atexit.unregister(_say_nothing_was_profiled)
    with Faults().guard("Giving the Trainer a profiler"):
        import json

        from lightning_prof.callback import ProfilerCallback
        from lightning_prof.hosts.lightning import slot
        from lightning_prof.profilers.simple import SimpleProfiler

        profiler = slot.ours_in(trainer.profiler)
        if profiler is None:  # the script's own profiler is kept, so that the stage is recorded once
            callbacks = [each for each in trainer.callbacks if isinstance(each, ProfilerCallback)]
            profiler = callbacks[0].profiler if callbacks else SimpleProfiler()
            trainer.profiler = slot.with_ours(trainer.profiler, profiler)
        settings = json.loads(os.environ.get(SETTINGS, "{}"))
        profiler.dirpath = profiler.dirpath or settings.get("dirpath")
        profiler.hang_after_s = settings.get("hang_after_s", profiler.hang_after_s)
        profiler._samples_lines &= settings.get("lines", True)
