"""`run --apply`: which fits get the settings, and what happens to one that does not fit the script."""

from __future__ import annotations

import os
import sys
from typing import Any

import msgspec

from lightning_prof import faults, masking
from lightning_prof.environment import APPLIED_TO
from lightning_prof.report.layout import clean
from lightning_prof.trials.options import Options

_BAD_INPUT = 2  # the exit status of all commands for bad input


class AppliedSettings:
    """Settings from `tune`, which were found for the script's first fit.

    A later fit gets them only if its model is of the same class.
    """

    def __init__(self, settings: str, model: object, profiler: Any) -> None:
        self.options = msgspec.json.decode(settings, type=Options)
        self._model_name = type(model).__name__
        self._profiler = profiler
        self._is_first_fit = APPLIED_TO not in os.environ

    @property
    def are_for_this_model(self) -> bool:
        return os.environ.get(APPLIED_TO, self._model_name) == self._model_name

    def remember_the_model(self) -> None:
        """Store the model's class in the environment, where the child processes of a later fit see it too."""
        os.environ.setdefault(APPLIED_TO, self._model_name)

    def on_not_applicable(self, reason: str, has_trained: bool) -> None:
        """Handle a setting that cannot be applied: exit if nothing has trained yet, and otherwise warn."""
        if has_trained or not self._is_first_fit:
            faults.warn(f"{reason} Training goes on without it.")
            return
        if self._profiler is not None:
            self._profiler._abandon_stage()  # a report of no training would bury the message
        text = f"lightning-prof: {reason} Take it out of the file that --apply names, or tune again."
        print(clean(masking.masked(text)), file=sys.stderr)
        raise SystemExit(_BAD_INPUT)
