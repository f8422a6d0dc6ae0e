"""Run one trial in fresh processes, in a sandbox."""

from __future__ import annotations

import functools
import os
import random
import signal
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from lightning_prof.analysis.units import duration
from lightning_prof.environment import TRIAL
from lightning_prof.sandbox.sandbox import Sandbox, SandboxedProcess
from lightning_prof.sandbox.spec import OVERLAYS, Method
from lightning_prof.trials.options import Options
from lightning_prof.trials.records import Failure, Measurement, Outcome, TrialSpec

# Loggers are replaced. These are for a script that starts an experiment itself.
_NO_EXPERIMENTS = {"WANDB_MODE": "disabled", "NEPTUNE_MODE": "debug"}
_POLL_S = 0.1
_TAIL_BYTES = 4000
_TAIL_LINES = 15


class TrialRunner:
    """Runs trials in a sandbox.

    If the unchanged script fails under the first sandbox method, the others are tried, and the one that works is kept.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        methods: Iterable[Method],
        command: Sequence[str],
        environment: Mapping[str, str],
        measure_s: float,
    ) -> None:
        self._sandbox = sandbox
        self._other_methods = iter(methods)
        self.method = next(self._other_methods)
        self._command = [sys.executable, *command]
        self._environment = {"PYTHONHASHSEED": "0", **environment, **_NO_EXPERIMENTS}
        self._measure_s = measure_s

    def __call__(self, options: Options, limit_s: float) -> Outcome:
        deadline_s = time.monotonic() + limit_s
        outcome = self._run(self.method, options, limit_s)
        if isinstance(outcome, Failure) and not outcome.is_timeout:
            for method in self._other_methods:
                if isinstance(again := self._run(method, options, deadline_s - time.monotonic()), Measurement):
                    self.method, outcome = method, again
                    break
        self._other_methods = iter(())
        return outcome

    @property
    def restrictions(self) -> str:
        """A message on what can make a script fail in a trial though it runs by itself."""
        text = ""
        if self.method not in (*OVERLAYS, "unprotected"):
            text += "This machine allows no overlay. If compiled code or another program could not write or find a "
            text += "file, give it a path relative to the working directory, or name its folder in an argument. "
        if not self._sandbox.allows_network and self.method != "unprotected":
            text += "Trials have no network, and reach no other server on this machine. "
            text += "If the script needs one, as for streamed data or a download, give --allow-network."
        return text.strip()

    def _run(self, method: Method, options: Options, limit_s: float) -> Outcome:
        spec = TrialSpec(options, self._sandbox.folder, self._measure_s)
        environment = {**self._environment, TRIAL: msgspec.json.encode(spec).decode()}
        with self._sandbox.run(method, self._command, environment) as process:
            outcome = _wait(process, spec, limit_s)
            if isinstance(outcome, Failure):
                return msgspec.structs.replace(outcome, output=_tail(process.log))
            return outcome


def _wait(process: SandboxedProcess, spec: TrialSpec, limit_s: float) -> Outcome:
    started_s = time.monotonic()
    while (outcome := spec.outcome()) is None:
        if (status := process.wait(_POLL_S)) is not None:
            return spec.outcome() or Failure(_describe_exit(status))
        if process.is_disk_low:
            return Failure("what it wrote, or opened for writing, nearly filled the temporary folder; set TMPDIR")
        if time.monotonic() - started_s > limit_s:
            return Failure(f"hung or far slower: no result after {duration(limit_s)}", is_timeout=True)
    return outcome


def _describe_exit(status: int) -> str:
    if status == 0:
        return "the script ended without training"
    if status == -signal.SIGKILL:
        return "killed, most likely for lack of memory"
    return f"crashed: {signal.strsignal(-status)}" if status < 0 else f"the script exited with status {status}"


def _tail(log: Path) -> str:
    if not log.exists():
        return ""
    with open(log, "rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").split("\n")
    as_shown = [line.rstrip().rpartition("\r")[2] for line in lines if line.strip()]
    return "\n".join(as_shown[-_TAIL_LINES:])


def spec_of_this_process() -> TrialSpec:
    return msgspec.json.decode(os.environ[TRIAL], type=TrialSpec)


@functools.cache
def begin_trial() -> None:
    """Seed the random generators when a trial's process imports torch. A script's own seeds come later, and win."""
    import numpy as np
    import torch

    random.seed(0)  # so that all trials see the same batches
    np.random.seed(0)
    torch.manual_seed(0)
