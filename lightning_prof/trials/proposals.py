"""The remedies that a trial's profile makes promising, and that this script can take."""

from __future__ import annotations

from lightning_prof.analysis.data.batch_loading import BatchLoading
from lightning_prof.analysis.job import Job
from lightning_prof.remedies import candidates
from lightning_prof.trials.changes.loading import has_whole_updates
from lightning_prof.trials.controls import Controls
from lightning_prof.trials.options import Options
from lightning_prof.trials.records import Proposal

_NEGLIGIBLE_WAIT_SHARE = 0.03  # of a step


def from_trial(job: Job, controls: Controls, fit_s: float, epochs: float, epoch_start_s: float) -> tuple[Proposal, ...]:
    """The settings to try next. `fit_s`, `epochs` and `epoch_start_s` are projected for the whole fit."""
    if job.state.model is None:
        return ()
    steps_s = max(job.steps_s, 1e-9)
    is_last_update_full = all(has_whole_updates(each, controls.accumulation) for each in controls.training_loaders)
    fit = candidates.WholeFit(fit_s / steps_s, epochs, epoch_start_s, is_last_update_full)
    found: dict[Options, Proposal] = {}
    for remedy in candidates.settings_to_try(job, job.state.model, fit):
        options = Options(**remedy.values)  # type: ignore[misc,arg-type]
        changes = [change for change in controls.changes if options.given(*change.names)]
        if controls.can_apply(options) and all(change.can_try(options) for change in changes):
            promise = min(1.0, (remedy.saving_s or 0) / steps_s)
            if options.compile:  # so that it comes after the trials that take less of the budget
                promise /= 2
            touches = changes[0].touches if _waits_for_nothing(job) else "fit"
            found.setdefault(options, Proposal(options, remedy.effect, promise, remedy.caveat, touches))
    return tuple(found.values())


def _waits_for_nothing(job: Job) -> bool:
    """Whether the fit waits for no device and no worker. Only then is time saved in one part saved in the fit."""
    loading = BatchLoading(job, job.loops["train"])
    waits_for_workers = loading.loader.num_workers and loading.usual_wait_s > _NEGLIGIBLE_WAIT_SHARE * loading.rest_s
    return job.settings.device == "cpu" and not waits_for_workers
