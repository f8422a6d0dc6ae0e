"""`lightning-prof tune`: find faster settings for a script by trial."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator

import msgspec

from lightning_prof.analysis.units import duration
from lightning_prof.capture import config
from lightning_prof.cli import launch, terminal
from lightning_prof.environment import APPLY, SETTINGS, with_startup_hook
from lightning_prof.sandbox.sandbox import Sandbox, Unprotected
from lightning_prof.trials import options as settings_file
from lightning_prof.trials import text
from lightning_prof.trials.options import Options
from lightning_prof.trials.processes import TrialRunner
from lightning_prof.trials.records import Failure, Outcome
from lightning_prof.trials.result import Result, result_of
from lightning_prof.trials.search import BASELINE, ScriptFailed, Search

_HEADING = "From lightning-prof tune, for lightning-prof run --apply. A setting that is left out stays as it is."
_MEASURING_SHARE = 1 / 50  # of the budget, for each trial. Starting the script takes about as long again
_MIN_MEASURING_S = 0.3
_MAX_MEASURING_S = 30


def main(arguments: argparse.Namespace) -> None:
    command = launch.command_of(arguments)
    _check_destination(arguments.out)
    with _signals_as_interrupts(), Sandbox(arguments.allow_network) as sandbox:
        search, interrupted = _search(_runner(sandbox, command, arguments), arguments)
    result = result_of(search, interrupted)
    try:
        is_cut_short = interrupted or result.is_untried
        if result.settings or not (is_cut_short and os.path.exists(arguments.out)):  # else keep the earlier file
            settings_file.write(arguments.out, Options(**result.settings), _header_comments(result))
    finally:
        if arguments.json:
            print(json.dumps(msgspec.to_builtins(result), indent=2))
        else:
            terminal.show(text.render(result, command, arguments.out))
    if interrupted:
        raise KeyboardInterrupt


def _runner(sandbox: Sandbox, command: list[str], arguments: argparse.Namespace) -> TrialRunner:
    environment = with_startup_hook()
    for variable in (config.VARIABLE, SETTINGS, APPLY):
        environment.pop(variable, None)
    measure_s = min(max(arguments.budget * _MEASURING_SHARE, _MIN_MEASURING_S), _MAX_MEASURING_S)
    try:
        return TrialRunner(sandbox, sandbox.methods(), command, environment, measure_s)
    except Unprotected as reason:
        if not arguments.allow_unprotected:
            raise ValueError(
                f"This machine cannot keep a trial from changing your files ({reason}). Each trial starts your script "
                "anew, so it could delete or overwrite what an earlier run has left, and it could reach the network. "
                "To accept that risk, as in a copy of the project, give --allow-unprotected."
            ) from None
    return TrialRunner(sandbox, ["unprotected"], command, environment, measure_s)


def _search(runner: TrialRunner, arguments: argparse.Namespace) -> tuple[Search, bool]:
    """Run the search. Returns it, and whether it was interrupted."""
    protection = f"It cannot change your files{'' if arguments.allow_network else ' or reach the network'}."
    if runner.method == "unprotected":
        protection = "YOUR FILES ARE NOT PROTECTED from it."
    terminal.say(
        f"lightning-prof: Tuning for up to {duration(arguments.budget)}. Each trial starts the script anew. "
        f"{protection}\nCtrl-C gives the results so far."
    )
    with terminal.working("Starting the script") as set_status:
        search = Search(
            _Progress(runner, set_status, arguments.budget), arguments.budget, arguments.effect, time.monotonic
        )
        try:
            search.carry_out()
        except ScriptFailed as error:
            raise ValueError(f"{error}\n{runner.restrictions}".strip()) from None
        except KeyboardInterrupt:
            if not search.evidence.of(BASELINE):
                raise
            return search, True
    return search, False


def _check_destination(path: str) -> None:
    """Refuse an `--out` that cannot be written, before minutes are spent on trials."""
    folder = os.path.dirname(path) or "."
    if not os.path.isdir(folder) or not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise ValueError(f"Cannot write {path}: its folder does not exist, or is read-only. Give another --out.")
    if not os.path.exists(path):
        return
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        start = file.read(len(_HEADING) + 2)
    if start not in ("", f"# {_HEADING}"):
        raise ValueError(f"{path} was not written by tune, so it is not overwritten. Give another --out.")


def _header_comments(result: Result) -> list[str]:
    if not result.settings:
        return [_HEADING, "None of the changes that it had time for was clearly faster."]
    return [_HEADING, f"Speed-up: {result.speed_up:.2f}x. Effect on training: {result.effect}."]


@contextlib.contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    """Treat a scheduler's SIGTERM and a closed terminal like Ctrl-C, so that the trial's processes are ended."""
    numbers = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) is not signal.SIG_IGN]
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Progress:
    """Runs a trial, and reports its start and its outcome to the user."""

    def __init__(
        self, run: Callable[[Options, float], Outcome], set_status: Callable[[str], object], budget_s: float
    ) -> None:
        self._run = run
        self._set_status = set_status
        self._deadline_s = time.monotonic() + budget_s
        self._count = 0

    def __call__(self, options: Options, limit_s: float) -> Outcome:
        self._count += 1
        name = f"Run {self._count}, {options or 'the script as it is'}"
        if sys.stderr.isatty():
            self._set_status(f"{name} ({duration(self._deadline_s - time.monotonic())} left)")
        outcome = self._run(options, limit_s)
        summary = outcome.reason if isinstance(outcome, Failure) else f"a fit of {duration(outcome.fit_s)}"
        terminal.say(f"{name}: {summary}")
        return outcome
