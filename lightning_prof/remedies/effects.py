"""What a change does to this job's training, for the report and for `tune`. What is not known counts as the worse."""

from __future__ import annotations

from typing import NamedTuple

from lightning_prof.analysis.data import batches
from lightning_prof.analysis.job import Job
from lightning_prof.remedies.records import Effect
from lightning_prof.store.state import Dependence, Loader

_OTHER_DRAWS = "Shuffling and random augmentation then draw other numbers, as with another seed."


class Consequence(NamedTuple):
    effect: Effect
    reason: str = ""  # a sentence for the user


def of_workers(dependence: Dependence | None, loader: Loader | None) -> Consequence:
    """The effect of another number of workers. Each has its own copy of the dataset, and its own random numbers."""
    known = dependence or Dependence()
    persists = loader is not None and loader.persistent_workers
    if where := known.changed_within_pass or (known.changed_between_passes if persists else ""):
        return Consequence(
            "changed", f"The dataset may change during training ({where}), and each worker has its own copy."
        )
    is_a_stream = loader is None or loader.method == "__iter__"
    if known.draws_in_loading is False and known.has_read_source and not is_a_stream:
        return Consequence("none")
    return Consequence("numerics", "Workers draw other random numbers, as with another seed.")


def of_persistent_workers(dependence: Dependence | None) -> Consequence:
    """Persistent workers keep the dataset of the first pass. torch also draws one seed less for each later pass."""
    known = dependence or Dependence()
    if where := known.changed_within_pass or known.changed_between_passes:
        return Consequence("changed", f"Persistent workers would not see how the script changes the dataset ({where}).")
    if not known.has_read_source:
        return Consequence(
            "changed", "If the script changes the dataset between epochs, persistent workers do not see it."
        )
    return Consequence("numerics", _OTHER_DRAWS)


def of_caching(dependence: Dependence | None) -> Effect:
    """The effect of caching what the dataset returns, which freezes whatever is random in it or changes later."""
    known = dependence or Dependence()
    is_fixed = known.draws_in_loading is False and not (known.changed_within_pass or known.changed_between_passes)
    return "none" if is_fixed and known.has_read_source else "changed"


def of_reordering(dependence: Dependence | None) -> Effect:
    """The effect of another memory layout or other kernels, with which dropout picks other elements."""
    return "rounding" if dependence is not None and dependence.draws_in_step is False else "numerics"


def of_other_batches(job: Job, is_last_update_full: bool) -> Consequence:
    """The effect of making each update from larger or smaller batches of the same samples."""
    known = job.state.dependence or Dependence()
    if known.counts_batches:
        return Consequence(
            "changed", f"The script counts batches ({known.counts_batches}): scale that to the new size."
        )
    if known.sums_loss:
        return Consequence(
            "changed", f"The loss is a sum ({known.sums_loss}), so it grows with the batch: take a mean."
        )
    if not known.has_read_source:
        return Consequence(
            "changed", "If a schedule counts batches, as one from len(loader) does, scale it to the new size."
        )
    model = job.state.model
    tokens = batches.tokens_of(job.rank_data, "train")
    if model is None or model.batch_norms:
        return Consequence("numerics", "Batch norm then sees another number of samples at once.")
    if tokens is not None and (tokens.padding_share > 0 or not tokens.has_one_width):
        return Consequence("numerics", "A mean over tokens then weighs the sequences otherwise.")
    if not is_last_update_full:
        return Consequence("numerics", "An epoch's last update is not full, and is then weighted otherwise.")
    return Consequence(of_reordering(known))


def is_last_update_full(job: Job) -> bool:
    """Whether each epoch is made of whole updates of whole batches. Only a pass that has ended shows its last batch."""
    per_epoch = job.settings.batches_per_epoch
    steps = job.loops.get("train")
    if not isinstance(per_epoch, int) or steps is None or steps.count < per_epoch:
        return False
    samples = steps.rows["samples"]
    return not per_epoch % int(job.settings.accumulate_grad_batches or 1) and samples.min() == samples.max()
