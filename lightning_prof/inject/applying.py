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

_BAD_INPUT = 2  # the exit status of all commands for that


class AppliedSettings:
    """They were found for the script's first fit, so a later one gets them only if its model is of the same class."""

    def __init__(self, settings: str, model: object, profiler: Any) -> None:
        self.options = msgspec.json.decode(settings, type=Options)
        self._model_name = type(model).__name__
        self._profiler = profiler
        self._is_first_fit = APPLIED_TO not in os.environ

    @property
    def are_for_this_model(self) -> bool:
        return os.environ.get(APPLIED_TO, self._model_name) == self._model_name

    def remember_the_model(self) -> None:
        """In the environment, where the children of a later fit see it too."""
        os.environ.setdefault(APPLIED_TO, self._model_name)

    def on_not_applicable(self, reason: str, has_trained: bool) -> None:
        """Before any training this ends the script. Later it costs a warning."""
        if has_trained or not self._is_first_fit:
            faults.warn(f"{reason} Training goes on without it.")
            return
        if self._profiler is not None:
            self._profiler._abandon_stage()  # a report of no training would bury the message
        text = f"lightning-prof: {reason} Take it out of the file that --apply names, or tune again."
        print(clean(masking.masked(text)), file=sys.stderr)
        raise SystemExit(_BAD_INPUT)
