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
    with terminal.working("Reading") as tell:
        run = opening.choose_run_or_trace(arguments.path, arguments.threshold, tell)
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
        with opening.writing(arguments.timeline) as file, terminal.working("Writing the timeline") as tell:
            notes += timeline.write(
                run, file, arguments.ranks, arguments.steps, lambda: tell(f"Ranks written: {next(done)}")
            )
    if arguments.tensorboard:
        with terminal.working("Writing scalars"):
            tensorboard.write(run, text.verdict(run, run.thresholds), arguments.tensorboard)
        terminal.say(f"Wrote {arguments.tensorboard}")
    if arguments.memory_snapshot:
        pickled = memory_snapshot.for_viewer(run)
        with opening.writing(arguments.memory_snapshot, binary=True) as binary_file:
            binary_file.write(pickled)
    for note in [*notes, *sorted({note for part in run.ranks for note in part.damage})]:
        terminal.say(f"Note: {note}")


def _updates(run: Run) -> Iterator[str]:
    """The report whenever it has changed, until no rank is running."""
    shown = None
    while True:
        if (updated := [(part.status, part.state.updated_unix_ns) for part in run.ranks]) != shown:
            shown = updated
            yield run.summary()
        if not any(part.status == "running" for part in run.ranks):
            return
        time.sleep(max(_WATCH_EVERY_S, (run.lead.state.save_every_s or 0) / 2))  # each look reads every rank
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
