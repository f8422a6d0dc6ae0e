"""`lightning-prof compare`."""

from __future__ import annotations

import argparse
import contextlib
import json
from collections.abc import Callable

from lightning_prof.cli import opening, terminal
from lightning_prof.comparing import compare
from lightning_prof.run import Run
from lightning_prof.trace import Trace


def main(arguments: argparse.Namespace) -> bool:
    """Compare the runs. Returns whether B is slower than `--fail-above` allows."""
    if arguments.vs:
        sides = [arguments.paths, arguments.vs]
    elif len(arguments.paths) == 2:
        sides = [[path] for path in arguments.paths]
    else:
        raise ValueError("Name two runs, A and B; or several a side, as in: compare A1 A2 A3 --vs B1 B2 B3")
    with terminal.working("Reading") as set_status:
        first, second = (_open_side(paths, arguments, set_status) for paths in sides)
        comparison = compare(first, second, fail_above=arguments.fail_above)
    if arguments.html:
        with opening.writing(arguments.html) as file:
            file.write(comparison.to_html())
    with contextlib.suppress(BrokenPipeError):  # the exit status must not depend on who reads the rest
        if arguments.json:
            print(json.dumps(comparison.to_dict(), indent=1))
        else:
            terminal.show(comparison.summary())
    return comparison.regression


def _open_side(
    paths: list[str], arguments: argparse.Namespace, set_status: Callable[[str], object]
) -> list[Run | Trace]:
    if arguments.last is None:
        return [opening.choose_run_or_trace(path, arguments.threshold, set_status) for path in paths]
    return [run for path in paths for run in opening.newest_runs(path, arguments.last, arguments.threshold)]
