"""`lightning-prof run`: become `python script.py`, with a start-up hook that its children inherit.

Replacing this process keeps the script's arguments, streams, signals and exit status exactly as they would be.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from lightning_prof.capture import config
from lightning_prof.capture.spec import positive_seconds
from lightning_prof.cli.injection import LAUNCHED_PID, SETTINGS


def main(arguments: argparse.Namespace) -> None:
    command = arguments.script
    if arguments.module:
        command = ["-m", *arguments.module, *command]
    elif command[:1] == ["--"]:
        command = command[1:]
    if not command:
        raise ValueError("Name a script, or a module with -m: lightning-prof run train.py ARGS")
    if not arguments.module and not os.path.exists(command[0]):
        raise ValueError(f"The script {command[0]} does not exist.")
    settings: dict[str, object] = {}
    if arguments.dir:
        settings["dirpath"] = _absolute(arguments.dir)
    if arguments.hang_after_s is not None:
        settings["hang_after_s"] = positive_seconds("--hang-after-s", arguments.hang_after_s)
    if arguments.no_lines:
        settings["lines"] = False
    environment = {**os.environ, SETTINGS: json.dumps(settings), LAUNCHED_PID: str(os.getpid())}
    if path := arguments.config or os.environ.get(config.VARIABLE):
        # A bad file is refused here. Once the job has begun, it costs only a warning.
        environment[config.VARIABLE] = environment[config.CHECKED_VARIABLE] = config.ConfigFile(path).path
    startup = str(Path(__file__).parent / "startup")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    if sys.platform == "win32":  # where exec starts another process and returns at once
        raise SystemExit(subprocess.call([sys.executable, *command], env=environment))
    os.execve(sys.executable, [sys.executable, *command], environment)


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(path)
