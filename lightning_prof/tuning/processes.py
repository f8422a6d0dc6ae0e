"""Run one trial in fresh processes, and leave none of them behind."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import psutil

from lightning_prof.analysis.units import duration
from lightning_prof.tuning.diversion import remove_new_folders
from lightning_prof.tuning.options import Options
from lightning_prof.tuning.records import Failure, Order, Outcome

ORDER = "LIGHTNING_PROF_TRIAL"
# Loggers are replaced. These are for a script that starts an experiment itself.
_NO_EXPERIMENTS = {"WANDB_MODE": "disabled", "NEPTUNE_MODE": "debug"}
_POLL_S = 0.1
_WATCH_S = 1.0
_DYING_S = 10
_CLEANING_S = 3
_CLEANERS = re.compile(r"multiprocessing\.resource_tracker|torch_shm_manager")
_TAIL_BYTES = 4000
_TAIL_LINES = 15


def run_trial(
    command: Sequence[str], environment: Mapping[str, str], measure_s: float, options: Options, limit_s: float
) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="lightning-prof-", ignore_cleanup_errors=True) as folder:
        order = Order(options, folder, measure_s, os.getpid())
        mark = msgspec.json.encode(order).decode()
        log = Path(folder, "output.txt")
        with open(log, "wb") as output:
            process = subprocess.Popen(
                [sys.executable, *command],
                env={"PYTHONHASHSEED": "0", **environment, **_NO_EXPERIMENTS, ORDER: mark},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that Ctrl-C does not reach the script's own handlers
            )
        try:
            outcome = _wait(process, order, limit_s)
        finally:
            _end_all(process.pid, mark)
            process.wait()
            remove_new_folders(folder)
        return msgspec.structs.replace(outcome, output=_tail(log)) if isinstance(outcome, Failure) else outcome


def _wait(process: subprocess.Popen[bytes], order: Order, limit_s: float) -> Outcome:
    with contextlib.suppress(OSError):  # if memory runs out, Linux is to end the trial and nothing else
        Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
    started_s = time.monotonic()
    while (outcome := order.outcome()) is None:
        if (status := process.poll()) is not None:
            return order.outcome() or Failure(_about_exit(status))
        if time.monotonic() - started_s > limit_s:
            return Failure(f"hung or far slower: no result after {duration(limit_s)}", is_timeout=True)
        time.sleep(_POLL_S)
    return outcome


def _about_exit(status: int) -> str:
    if status == 0:
        return "the script ended without training"
    if status == -signal.SIGKILL:
        return "killed, most likely for lack of memory"
    return f"crashed: {signal.strsignal(-status)}" if status < 0 else f"the script exited with status {status}"


def _tail(log: Path) -> str:
    with open(log, "rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").split("\n")
    as_shown = [line.rstrip().rpartition("\r")[2] for line in lines if line.strip()]
    return "\n".join(as_shown[-_TAIL_LINES:])


def _end_all(group: int, mark: str) -> None:
    """By SIGKILL, so that no handler of the script saves anything. Launchers give their children other groups."""
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGSTOP)  # else one could see that another has died, and act on it
    _kill_marked(mark, spare_cleaners=True, patience_s=_CLEANING_S)
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    _kill_marked(mark, spare_cleaners=False, patience_s=_DYING_S)


def _kill_marked(mark: str, spare_cleaners: bool, patience_s: float) -> None:
    """A cleaner removes the semaphores and shared memory of the others when they have gone, and then ends."""
    deadline_s = time.monotonic() + patience_s
    alive: set[psutil.Process] = set()  # one that is dying has lost its mark, and may still hold a GPU's memory
    while (alive := set(filter(_is_alive, alive | _marked(mark)))) and time.monotonic() < deadline_s:
        for process in alive:
            with contextlib.suppress(psutil.Error, OSError):
                if spare_cleaners and _CLEANERS.search(" ".join(process.cmdline())):
                    process.resume()
                else:
                    process.kill()
        time.sleep(_POLL_S / 5)


def _marked(mark: str) -> set[psutil.Process]:
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(ORDER) == mark:
                found.add(process)
    return found


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def order_of_this_process() -> Order:
    return msgspec.json.decode(os.environ[ORDER], type=Order)


@functools.cache
def begin_trial() -> None:
    """In a trial's process, when it imports torch. A script that sets seeds of its own does so later."""
    import numpy as np
    import torch

    random.seed(0)  # so that all trials see the same batches
    np.random.seed(0)
    torch.manual_seed(0)
    _end_with_the_command()


def _end_with_the_command() -> None:
    """If the command is killed outright, nobody else would end the trial."""
    order = order_of_this_process()
    mark = os.environ[ORDER]

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            command = psutil.Process(order.command_pid)
            while _is_alive(command):
                time.sleep(_WATCH_S)
        _kill_marked(mark, spare_cleaners=False, patience_s=_DYING_S)
        shutil.rmtree(order.folder, ignore_errors=True)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="lightning-prof trial", daemon=True).start()
