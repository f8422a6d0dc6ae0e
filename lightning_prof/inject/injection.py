"""Inside a script under `lightning-prof run` or `tune`: hook what trains. It imports nothing before the script does."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from lightning_prof import imports, native
from lightning_prof.environment import APPLY, LAUNCHED_PID, SETTINGS, TRIAL
from lightning_prof.faults import Faults
from lightning_prof.hosts.lightning.private_names import PACKAGE_NAMES, RUNS_A_STAGE, TRAINER_MODULE
from lightning_prof.patching import Patches
from lightning_prof.profilers.script_end import make_exits_visible
from lightning_prof.stage import sigterm_descriptor

_TRAINERS = tuple(f"{name}.{TRAINER_MODULE}" for name in PACKAGE_NAMES)
_PATIENCE_S = 30
_WHAT_IS_FOUND = "a Trainer of Lightning or transformers, or an optimiser of torch with a DataLoader or a backward pass"

_when_found: list[Callable[[], object]] = []  # what ends the search for a loop, and its warnings
_detectors: list[Any] = []


def install() -> None:
    if TRIAL in os.environ or SETTINGS in os.environ:
        extensions = {
            "torch": _look_for_a_loop,
            "accelerate.data_loader": _watch_accelerate,
            "transformers.trainer": _extend_transformers,
            "torchdata.stateful_dataloader": _watch_torchdata,
            **dict.fromkeys(_TRAINERS, _extend_for_a_trial if TRIAL in os.environ else _extend),
        }
        if TRIAL in os.environ:
            from lightning_prof.sandbox import redirection

            extensions.update(redirection.install())
        imports.remember_path()
        make_exits_visible()
        sigterm_descriptor.reserve()
        imports.after_import(extensions)


def _request() -> Any:
    import json

    from lightning_prof.inject.request import Request

    return Request(json.loads(os.environ.get(SETTINGS, "{}")), os.environ.get(APPLY), TRIAL in os.environ)


def _look_for_a_loop(torch: Any) -> None:
    from lightning_prof.inject.loop_detector import LoopDetector

    _detectors.append(LoopDetector(_request(), _found))
    if TRIAL in os.environ:
        from lightning_prof.trials import processes

        processes.begin_trial()
    elif os.environ.get(LAUNCHED_PID) == str(os.getpid()):
        found = native.Event()
        native.Thread("patience", functools.partial(_say_unless_soon, found)).start()
        atexit.register(_say_nothing_was_profiled)
        _when_found.extend([found.set, functools.partial(atexit.unregister, _say_nothing_was_profiled)])


def _watch_accelerate(module: Any) -> None:
    from lightning_prof.hosts.loaders import prefetching_loaders

    for detector in _detectors:
        for loader_class in prefetching_loaders():
            detector.watch_loader(loader_class)


def _watch_torchdata(module: Any) -> None:
    for detector in _detectors:
        detector.watch_loader(module.StatefulDataLoader)


def _found() -> None:
    while _when_found:
        _when_found.pop()()


def _found_a_trainer() -> None:
    _found()
    while _detectors:
        _detectors.pop().stop_for_a_trainer()


def _say_unless_soon(found: native.Event) -> None:
    if not found.wait(_PATIENCE_S):
        _say(f"No training was found in the first {_PATIENCE_S} s. Still looking")


def _say_nothing_was_profiled() -> None:
    _say("No training was found, so nothing was profiled. It looks")


def _say(text: str) -> None:
    if "torch.distributed.launcher" not in sys.modules:  # a launcher's children train
        print(
            f"lightning-prof: {text} for {_WHAT_IS_FOUND}. "
            "For any other loop, use `with SimpleProfiler() as profiler:` and `profiler.iterate(batches)`.",
            file=sys.stderr,
        )


def _extend_transformers(module: Any) -> None:
    from lightning_prof.inject.transformers_scripts import around_train

    for_good = Patches()
    for_good.function(module.Trainer, "__init__", _ignoring_loaders)
    for_good.function(module.Trainer, "train", functools.partial(around_train, _request()))
    for_good.function(module.Trainer, "train", _found_before)


def _ignoring_loaders(method: Callable[..., None]) -> Callable[..., None]:
    """The Trainer may only evaluate for a loop of the script's own, so the search goes on."""

    def call(*args: Any, **kwargs: Any) -> None:
        for detector in _detectors:
            detector.ignore_loaders()
        method(*args, **kwargs)

    return call


def _found_before(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        _found_a_trainer()
        return method(*args, **kwargs)

    return call


def _extend(module: Any) -> None:

    trainer_class = module.Trainer
    for_good = Patches()
    for_good.function(trainer_class, "__init__", _equipping_after)
    # A copy of a Trainer, as in a spawned process, comes without our profiler and without a call of __init__.
    if hasattr(trainer_class, RUNS_A_STAGE):
        for_good.function(trainer_class, RUNS_A_STAGE, _equipping_before)
    if APPLY in os.environ:
        for_good.function(trainer_class, RUNS_A_STAGE, _with_settings)


def _extend_for_a_trial(module: Any) -> None:

    trainer_class = module.Trainer
    for_good = Patches()
    for_good.function(trainer_class, "__init__", _silencing_after)
    for_good.function(trainer_class, RUNS_A_STAGE, _as_a_trial)


def _with_settings(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(method, trainer, model, *args, **kwargs)
        return _of_lightning().run_with(os.environ[APPLY], trainer, model, run)

    return call


def _as_a_trial(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        return _of_lightning().run_in_trial(trainer, model, functools.partial(method, trainer, model, *args, **kwargs))

    return call


def _silencing_after(method: Callable[..., None]) -> Callable[..., None]:
    def call(trainer: Any, *args: Any, **kwargs: Any) -> None:
        _found_a_trainer()
        method(trainer, *args, **kwargs)
        _of_lightning().silence_trainer(trainer)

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
    _found_a_trainer()
    with Faults().guard("Giving the Trainer a profiler"):
        _of_lightning().equip(trainer, _request().profiler_arguments)


def _of_lightning() -> Any:
    return imports.module("lightning_prof.inject.lightning_scripts")
