"""`lightning-prof compare`."""

from __future__ import annotations

import argparse
import contextlib
import json
from collections.abc import Callable

from lightning_prof.analysis import trace_comparison
from lightning_prof.analysis.comparison import Comparison, compare
from lightning_prof.analysis.trace_comparison import TraceComparison
from lightning_prof.cli import opening, terminal
from lightning_prof.report import comparison_text, trace_text
from lightning_prof.run import Run
from lightning_prof.store.json_files import to_plain
from lightning_prof.trace import Trace


def main(arguments: argparse.Namespace) -> bool:
    """Whether B is past the limit."""
    if arguments.vs:
        sides = [arguments.paths, arguments.vs]
    elif len(arguments.paths) == 2:
        sides = [[path] for path in arguments.paths]
    else:
        raise ValueError("Name two runs, A and B; or several a side, as in: compare A1 A2 A3 --vs B1 B2 B3")
    with terminal.working("Reading") as tell:
        first, second = (_open_side(paths, arguments, tell) for paths in sides)
        comparison = _compare(first, second, arguments.fail_above)
    if arguments.html:
        with opening.writing(arguments.html) as file:
            file.write(_page(comparison))
    with contextlib.suppress(BrokenPipeError):  # the exit status must not depend on who reads the rest
        if arguments.json:
            print(json.dumps(to_plain(comparison), indent=1))
        elif isinstance(comparison, TraceComparison):
            terminal.show(trace_text.render_comparison(comparison))
        else:
            terminal.show(comparison_text.render(comparison))
    return comparison.regression


def _open_side(paths: list[str], arguments: argparse.Namespace, tell: Callable[[str], object]) -> list[Run | Trace]:
    if arguments.last is None:
        runs = [opening.choose_run_or_trace(path, arguments.threshold, tell) for path in paths]
    else:
        runs = [run for path in paths for run in opening.newest(path, arguments.last, arguments.threshold)]
    return list({run.path: run for run in runs}.values())  # one that is named twice would fake an agreement


def _compare(
    first: list[Run | Trace], second: list[Run | Trace], fail_above: float | None
) -> Comparison | TraceComparison:
    a_runs, b_runs = ([each for each in side if isinstance(each, Run)] for side in (first, second))
    traces = [each for each in (*first, *second) if isinstance(each, Trace)]
    if not traces:
        return compare(a_runs, b_runs, a_runs[0].thresholds, fail_above)
    if a_runs or b_runs or len(traces) > 2:
        raise ValueError("Compare runs with runs, or one trace or folder of traces with another.")
    sides = [[file.figures for file in each._files] for each in traces]
    return trace_comparison.compare([[each.path] for each in traces], sides, fail_above)


def _page(comparison: Comparison | TraceComparison) -> str:
    from lightning_prof.report import html

    if isinstance(comparison, TraceComparison):
        return html.render_trace_comparison(comparison)
    return html.render_comparison(comparison)
