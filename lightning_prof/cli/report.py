"""`lightning-prof report`."""

from __future__ import annotations

import argparse
import itertools
import json
import sys
import time
from collections.abc import Iterator

from lightning_prof.cli import opening, terminal
from lightning_prof.report import memory_snapshot, tensorboard, text, timeline
from lightning_prof.run import Run, open_run
from lightning_prof.trace import Trace

_WATCH_EVERY_S = 2.0
_ONLY_FOR_RUNS = ("timeline", "tensorboard", "memory_snapshot", "watch", "all_actions")


def main(arguments: argparse.Namespace) -> None:
    files = arguments.html or arguments.timeline or arguments.tensorboard or arguments.memory_snapshot
    if (arguments.ranks or arguments.steps) and not arguments.timeline:
        raise ValueError("--ranks and --steps narrow the timeline: add --timeline FILE.")
    if arguments.watch and (files or arguments.json or arguments.all_actions):
        raise ValueError("--watch shows the text report; leave out the other formats.")
    with terminal.working("Reading") as set_status:
        run = opening.choose_run_or_trace(arguments.path, arguments.threshold, set_status)
        if isinstance(run, Trace) and any(getattr(arguments, flag) for flag in _ONLY_FOR_RUNS):
            raise ValueError("A trace has the text report, --json and --html. The other formats are for runs.")
        report = ""
        if arguments.json:
            report = json.dumps(run.to_dict(), indent=1) + "\n"
        elif arguments.all_actions and isinstance(run, Run):
            report = f"{run.summary()}\n{text.all_actions(run)}"
        elif not files:
            report = run.summary()
    # Files first, since a reader such as `head` may close the pipe.
    if arguments.html:
        with opening.writing(arguments.html) as file, terminal.working("Drawing the page"):
            file.write(run.to_html())
    if files and isinstance(run, Run):
        _write_files(run, arguments)
    if arguments.watch and isinstance(run, Run):
        _watch(run)
    elif arguments.json:
        sys.stdout.write(report)
    else:
        terminal.show(report)


def _write_files(run: Run, arguments: argparse.Namespace) -> None:
    notes = list(run.notes)
    if arguments.timeline:
        done = itertools.count(1)
        with opening.writing(arguments.timeline) as file, terminal.working("Writing the timeline") as set_status:
            notes += timeline.write(
                run, file, arguments.ranks, arguments.steps, lambda: set_status(f"Ranks written: {next(done)}")
            )
    if arguments.tensorboard:
        with terminal.working("Writing scalars"):
            tensorboard.write(run, text.verdict(run, run.thresholds), arguments.tensorboard)
        terminal.say(f"Wrote {arguments.tensorboard}")
    if arguments.memory_snapshot:
        pickled = memory_snapshot.pickle_for_viewer(run)
        with opening.writing(arguments.memory_snapshot, binary=True) as binary_file:
            binary_file.write(pickled)
    for note in [*notes, *sorted({note for rank_data in run.ranks for note in rank_data.damage})]:
        terminal.say(f"Note: {note}")


def _updates(run: Run) -> Iterator[str]:
    """Yield the report whenever the run has changed, until no rank is running."""
    shown = None
    while True:
        if (updated := [(rank_data.status, rank_data.state.updated_unix_ns) for rank_data in run.ranks]) != shown:
            shown = updated
            yield run.summary()
        if not any(rank_data.status == "running" for rank_data in run.ranks):
            return
        time.sleep(max(_WATCH_EVERY_S, (run.lead.state.save_every_s or 0) / 2))  # each poll reads every rank
        assert run.folder is not None
        run = open_run(run.folder, run.thresholds)


def _watch(run: Run) -> None:
    if not sys.stdout.isatty():
        for report in _updates(run):
            terminal.show(report + "\n")
        return
    from rich.live import Live

    report = ""
    try:
        with Live(auto_refresh=False, transient=True, vertical_overflow="ellipsis") as live:
            for report in _updates(run):
                live.update(terminal.styled(report), refresh=True)
    finally:
        terminal.show(report)
