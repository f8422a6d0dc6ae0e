"""The base of all changes, and what they see of a trial."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from lightning_prof.analysis.data.batch_making import BatchMaking
from lightning_prof.analysis.job import Job
from lightning_prof.store.state import ModelFacts
from lightning_prof.trials.controls import Controls
from lightning_prof.trials.options import Options
from lightning_prof.trials.records import Proposal, Span

_HARDLY = 0.03


@dataclass(frozen=True)
class Account:
    """The profile of a trial, with the length of the whole fit."""

    job: Job
    model: ModelFacts
    loading: BatchMaking
    fit_s: float
    passes: float
    pass_start_s: float
    is_length_known: bool = True

    def share(self, seconds: float) -> float:
        """Of the steps, for a time that is summed over all of the trial's."""
        steps = self.loading.steps
        return min(1.0, seconds / max(steps.mean(steps.wall_s) * steps.count, 1e-9))

    def narrowed_to(self, span: Span) -> Span:
        """What a change saves in one part is saved in the fit only if no device or worker is waited for instead."""
        loading = self.loading
        waits_for_workers = loading.loader.num_workers and loading.usual_wait_s > _HARDLY * loading.rest_s
        return span if self.job.settings.device == "cpu" and not waits_for_workers else "fit"


class SettingChange:
    """Its other methods are called, in this order, only if one of its `names` is among the options."""

    names: ClassVar[tuple[str, ...]]

    def __init__(self, options: Options, controls: Controls) -> None:
        self.options = options
        self.controls = controls

    @property
    def given(self) -> dict[str, Any]:
        return self.options.given(*self.names)

    def propose(self, account: Account) -> Iterator[Proposal]:
        raise NotImplementedError

    def at_start(self) -> None:
        """Before the framework has done anything for this fit."""

    def on_model(self) -> None:
        """The model is built, and not yet wrapped or given an optimiser."""

    def on_optimizers(self) -> None:
        """They are made, and restored if the fit resumes."""

    def on_loader(self, loader: Any, is_training: bool) -> Any:
        return loader

    def lines(self) -> list[str]:
        """The code that makes the same change in the script."""
        raise NotImplementedError


def as_arguments(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items()).replace("'", '"')
