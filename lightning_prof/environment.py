"""The environment through which a command reaches a script's process, and all its children."""

from __future__ import annotations

import os

SETTINGS = "LIGHTNING_PROF_RUN"  # the profiler's arguments, as JSON
LAUNCHED_PID = "LIGHTNING_PROF_RUN_PID"
APPLY = "LIGHTNING_PROF_APPLY"  # the settings of `run --apply`, as JSON
APPLIED_TO = "LIGHTNING_PROF_APPLIED_TO"  # the class of the first model that has trained with them
TRIAL = "LIGHTNING_PROF_TRIAL"  # a `TrialSpec`, as JSON


def with_startup_hook() -> dict[str, str]:
    """This process's environment, with which Python runs `inject/startup/sitecustomize.py` first."""
    startup = os.path.join(os.path.dirname(__file__), "inject", "startup")
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))}
