"""`lightning-prof`: the arguments of each command. A command's own module is imported only when it runs."""

from __future__ import annotations

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence

import lightning_prof
from lightning_prof.cli import terminal

FINE, REGRESSION, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
_PATH = "a run folder, or a folder with runs below it; any fsspec URL"


def _span(text: str) -> range:
    match = re.fullmatch(r"(\d{1,15})(?:([-:])(\d{1,15}))?", text.strip())
    found = match and range(int(match[1]), int(match[3] or match[1]) + (match[2] != ":"))
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor a range such as 100-200")
    return found


def _ranks(text: str) -> list[int]:
    spans = [_span(item) for item in text.split(",")]
    if sum(map(len, spans)) > 1_000_000:
        raise argparse.ArgumentTypeError(f"{text!r} is more ranks than any job has")
    return sorted({rank for span in spans for rank in span})


def _percentage(text: str) -> float:
    match = re.fullmatch(r"\+?(\d+\.?\d*|\.\d+) ?(%?)", text.strip())
    if not match or (not match[2] and 0 < float(match[1]) < 1):  # 0.1 could be meant as 10%
        raise argparse.ArgumentTypeError(f"{text!r} is no percentage; write it as in 10%")
    return float(match[1]) / 100


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name.strip(), value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-prof", description="Why is my training slow, and what do I change?"
    )
    parser.add_argument("--version", action="version", version=lightning_prof.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="train a slow job, read its verdict, and train it again with the fix")
    demo.add_argument("--dir", default="demo_runs", help="where the runs go (default: %(default)s)")

    run = commands.add_parser("run", help="profile every Trainer of a script, with no change to it", allow_abbrev=False)
    run.add_argument("--dir", help="where the runs go (default: each Trainer's log_dir)")
    run.add_argument("--config", metavar="FILE", help="a YAML or JSON file of captures")
    run.add_argument("--hang-after-s", type=float, metavar="SECONDS", help="when to take a standstill for a hang")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments, as in python -m")
    run.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")

    report = commands.add_parser("report", help="the report of a run that is running, done or dead")
    report.add_argument("path", help=_PATH)
    report.add_argument("--json", action="store_true", help="JSON on standard output")
    report.add_argument("--html", metavar="FILE", help="one page that works offline")
    report.add_argument("--timeline", metavar="FILE", help="a trace for Perfetto; gzipped if FILE ends in .gz")
    report.add_argument("--ranks", type=_ranks, help="narrow the timeline, as in 0,4-7")
    report.add_argument("--steps", type=_span, help="narrow the timeline, as in 100-200")
    report.add_argument("--tensorboard", metavar="DIR", help="scalars and the verdict for TensorBoard")
    report.add_argument("--watch", action="store_true", help="keep the report up to date until the job ends")

    compare = commands.add_parser("compare", help="is run B faster or slower than run A?")
    compare.add_argument("a", metavar="A", help=_PATH)
    compare.add_argument("b", metavar="B", help=_PATH)
    compare.add_argument(
        "--fail-above", type=_percentage, metavar="PERCENT", help="exit with 1 if B is clearly this much slower"
    )
    compare.add_argument("--json", action="store_true", help="JSON on standard output")
    compare.add_argument("--html", metavar="FILE", help="one page that works offline")
    for command in (report, compare):
        command.add_argument(
            "--threshold",
            type=_setting,
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="change a threshold of the diagnosis",
        )

    capture = commands.add_parser("capture", help="have a running job take a capture")
    capture.add_argument("path", help=_PATH)
    capture.add_argument("--tool", default="torch", help="torch (default), python, sample, nvtx or xla")
    length = capture.add_mutually_exclusive_group()
    length.add_argument("--steps", type=int, help="how many batches (default: 3)")
    length.add_argument("--duration-s", type=float, metavar="SECONDS", help="how long, instead")
    capture.add_argument("--loop", help="train, validate, test or predict (default: the stage's own)")
    capture.add_argument("--ranks", type=_ranks, help="as in 0,4-7 (default: all)")
    capture.add_argument(
        "--option", type=_setting, action="append", default=[], metavar="NAME=VALUE", help="a setting of the tool"
    )
    capture.add_argument(
        "--timeout", type=float, default=600, metavar="SECONDS", help="how long to wait (default: 600)"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        command = importlib.import_module(f"lightning_prof.cli.{arguments.command}")
        status = REGRESSION if command.main(arguments) else FINE
        sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FINE
    except (ValueError, OSError) as error:  # RunError and CaptureError are ValueErrors
        terminal.say(f"lightning-prof: {error}")
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    return status
