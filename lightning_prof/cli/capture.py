"""`lightning-prof capture`: ask a running job for a capture, through its folder."""

from __future__ import annotations

import argparse
import contextlib
import time
import uuid
from collections.abc import Callable

from msgspec.structs import replace

from lightning_prof.actions import WORKING_LOOPS
from lightning_prof.analysis.thresholds import Thresholds
from lightning_prof.analysis.units import listed
from lightning_prof.capture import parsing, plain_data, spec
from lightning_prof.capture.spec import Capture
from lightning_prof.cli import opening, terminal
from lightning_prof.report import capture_text, data
from lightning_prof.run import Run, open_run
from lightning_prof.store import pace
from lightning_prof.store.folder import Folder
from lightning_prof.store.format import RunError
from lightning_prof.store.mailbox import Mailbox
from lightning_prof.store.reader import find_runs, read_rank_data
from lightning_prof.store.run_data import RankData
from lightning_prof.store.state import Answer

_POLL_S = 0.4
_UPDATE_INDEX_EVERY_S = 5.0
_MAX_RUNS_SEARCHED = 10


def main(arguments: argparse.Namespace) -> None:
    run = _newest_running(arguments.path)
    capture = _capture(arguments, run)
    assert run.folder is not None
    ranks = capture.ranks or [rank_data.rank for rank_data in run.ranks if rank_data.status == "running"]
    name = uuid.uuid4().hex
    mailbox = Mailbox(run.folder)
    mailbox.post(name, parsing.to_json([capture]))
    try:
        with terminal.working(f"Asked {run.folder} for {capture}", also_in_logs=True) as set_status:
            all_rank_data = _wait(run.folder, name, ranks, time.monotonic() + arguments.timeout, set_status)
    finally:
        with contextlib.suppress(OSError):  # removing the file cancels a request that is still pending
            mailbox.withdraw(name)
    _show(run, run.folder, name, all_rank_data)
    if errors := {rank_data.rank: error for rank_data in all_rank_data if (error := _answer(rank_data, name).error)}:
        raise RunError(f"Rank {listed(list(errors))}: {next(iter(errors.values()))}")


def _show(run: Run, folder: Folder, name: str, all_rank_data: list[RankData]) -> None:
    """Print the first rank's result, and the path of every rank's file."""
    taken = [(rank_data, entry) for rank_data in all_rank_data for entry in rank_data.captures if entry.request == name]
    lines = []
    for rank_data, entry in taken[:1]:
        if (result := rank_data.result(entry)) is not None:
            lines += [*capture_text.render_one(replace(entry, path=None), result, run, Thresholds()), ""]
    lines += [f"File: {folder / entry.path}" for _, entry in taken if entry.path]
    terminal.show("".join(f"{line}\n" for line in lines))


def _newest_running(path: str) -> Run:
    """The newest run that is still running. After a fit, that can be the same job's test stage."""
    newest_first = sorted(find_runs(path), key=lambda folder: folder.name.partition("-")[2], reverse=True)
    for folder in newest_first[:_MAX_RUNS_SEARCHED]:
        with contextlib.suppress(RunError):
            run = open_run(folder)
            if any(rank_data.status == "running" for rank_data in run.ranks):
                return run
    run = opening.choose_run(path)
    raise RunError(f"The job of {run.folder} has ended (it {_ending(data.status(run))}), so it can take no capture.")


def _ending(status: str) -> str:
    return "was interrupted" if status == "interrupted" else status


def _capture(arguments: argparse.Namespace, run: Run) -> Capture:
    tool = Capture(arguments.tool).tool
    kinds = spec.PLAIN_OPTIONS[tool]
    options = {}
    for name, text in arguments.option:
        if name not in kinds:
            raise spec.unknown(f"option of the {tool} tool", name, kinds)
        options[name] = plain_data.from_text(name, text, kinds[name])
    steps = 3 if arguments.steps is None and arguments.duration_s is None else arguments.steps
    loop = arguments.loop or (run.main_loop if run.main_loop in WORKING_LOOPS else "train")
    capture = Capture(
        tool, steps=steps, duration_s=arguments.duration_s, loop=loop, ranks=arguments.ranks, options=options
    )
    if absent := sorted(set(capture.ranks or ()) - {rank_data.rank for rank_data in run.ranks}):
        raise RunError(
            f"The run has no rank {listed(absent)}; it has rank {listed([rank_data.rank for rank_data in run.ranks])}."
        )
    if run.stage != "fit" and loop != run.stage:
        raise RunError(f"The job is in its {run.stage} stage, which has no {loop} loop.")
    return capture


def _answer(rank_data: RankData, name: str) -> Answer:
    """A rank's answer to the request. If the rank has ended, the answer is final: done or an error."""
    answer = rank_data.state.requests.get(name) or Answer()
    if rank_data.status == "running" or answer.done or answer.error:
        return answer
    if any(entry.request == name for entry in rank_data.captures):
        return replace(answer, done=True)
    return replace(answer, error=f"The job has ended (it {_ending(rank_data.status)}) before the capture was taken.")


def _wait(
    folder: Folder, name: str, ranks: list[int], deadline: float, set_status: Callable[[str], object]
) -> list[RankData]:
    """Poll until each of `ranks` has finished the capture or failed, and return their data."""
    finished: dict[int, RankData] = {}
    update_index_at = time.monotonic() + _UPDATE_INDEX_EVERY_S
    while True:
        all_rank_data = [read_rank_data(folder, rank) for rank in ranks if rank not in finished]
        answers = {rank_data.rank: _answer(rank_data, name) for rank_data in all_rank_data}
        finished |= {
            rank_data.rank: rank_data
            for rank_data in all_rank_data
            if answers[rank_data.rank].done or answers[rank_data.rank].error
        }
        waiting = [rank for rank in ranks if rank not in finished]
        if not waiting:
            return [finished[rank] for rank in ranks]
        if time.monotonic() > deadline:
            raise RunError(
                f"Rank {listed(waiting)} took no capture in time. If its loop is not running, `report` says why."
            )
        if finished or any(name in rank_data.state.requests for rank_data in all_rank_data):
            steps = min(answers[rank].steps for rank in waiting)
            set_status(f"Capturing: {steps} steps so far; {len(finished)} of {len(ranks)} ranks are done")
        if time.monotonic() > update_index_at:
            update_index_at = time.monotonic() + _UPDATE_INDEX_EVERY_S
            Mailbox(folder).update_index()
        time.sleep(pace.poll_every_s(len(waiting), not folder.is_local, _POLL_S))
