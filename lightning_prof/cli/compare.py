"""`lightning-prof compare`."""

from __future__ import annotations

import argparse
import json

from lightning_prof.analysis.comparison import compare
from lightning_prof.cli import opening, terminal
from lightning_prof.report import comparison_text


def main(arguments: argparse.Namespace) -> bool:
    """Whether B is clearly past the limit."""
    with terminal.working("Reading the runs"):
        first, second = (opening.choose(path, arguments.threshold) for path in (arguments.a, arguments.b))
        comparison = compare(first, second, first.thresholds, arguments.fail_above)
    if arguments.html:
        from lightning_prof.report import html

        with opening.writing(arguments.html) as file:
            file.write(html.render_comparison(comparison))
    if arguments.json:
        print(json.dumps(comparison, indent=1))
    else:
        terminal.show(comparison_text.render(comparison))
    return bool(comparison["regression"])
