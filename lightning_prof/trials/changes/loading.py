"""Workers and threads, which share the cores, and the size of the batches that a loader makes."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lightning_prof.analysis.model import model_time, updates
from lightning_prof.analysis.system import cores
from lightning_prof.remedies import effects
from lightning_prof.trials.changes.change import Account, SettingChange, as_arguments
from lightning_prof.trials.controls import NotApplicable
from lightning_prof.trials.options import Options
from lightning_prof.trials.records import Proposal

_MOST_WORKERS = 16
_WAITING_WORKERS_PER_CORE = 4
_USUAL_PREFETCH = 2
_MANY_THREADS = 8


def is_data_loader(loader: Any) -> bool:
    """A subclass that skips `__init__` is not one that can be changed."""
    return isinstance(loader, DataLoader) and "num_workers" in vars(loader)


def _copy_with(loader: DataLoader[Any], values: dict[str, Any]) -> DataLoader[Any]:
    """A DataLoader refuses most assignments, and its subclasses have constructors of their own."""
    changed = copy.copy(loader)
    vars(changed).update(values, _iterator=None)
    return changed


class Workers(SettingChange):
    """For the training loaders, and for those validation loaders that can take it."""

    names = ("num_workers", "persistent_workers", "pin_memory", "prefetch_factor")

    def propose(self, account: Account) -> Iterator[Proposal]:
        loaders = self.controls.training_loaders
        if not loaders or not all(map(is_data_loader, loaders)):
            return
        loader = min(loaders, key=lambda each: each.num_workers)
        loading = account.loading
        waiting = account.share(loading.usual_wait_s * loading.steps.count)
        counts = []
        if not any(isinstance(each.dataset, IterableDataset) for each in loaders):
            counts = list(self._other_counts(account, loader.num_workers, waiting))
        yield from counts
        if account.passes > 1 and not loader.persistent_workers:
            yield from _with_persistence(account, counts, has_workers=bool(loader.num_workers))
        if all(each.num_workers for each in loaders) and loader.prefetch_factor <= _USUAL_PREFETCH:
            yield Proposal(Options(prefetch_factor=4 * _USUAL_PREFETCH), "none", waiting / 4)
        if self.controls.device.type == "cuda" and not loader.pin_memory:
            yield Proposal(
                Options(pin_memory=True), "none", account.share(model_time.steady_s(account.job, "transfer"))
            )

    def _other_counts(self, account: Account, present: int, waiting: float) -> Iterator[Proposal]:
        job = account.job
        loading = account.loading
        has = cores.of_rank(job)
        waited_s = loading.usual_wait_s * loading.steps.count
        needs_a_core = cores.loading_needs_a_core(job, "train", present, waited_s)
        most = min(_MOST_WORKERS, has if needs_a_core else _WAITING_WORKERS_PER_CORE * has)
        count = min(most, math.ceil(loading.batch_s / loading.rest_s) + 1)
        beside = Options(pin_memory=self.controls.device.type == "cuda" or None)
        effect, caveat = effects.of_workers(job)
        is_crowded = needs_a_core and not cores.spare(job, waited_s)
        promise = waiting
        if is_crowded:  # then only the cores that are idle while a batch is made can be gained, and not all of them
            promise *= (1 - 1 / has) / 2
        if count > present:
            yield Proposal(Options(num_workers=count).and_then(beside), effect, promise, caveat)
        if is_crowded and job.settings.device == "cpu" and has > 1:  # the model's threads give way
            loading_share = loading.batch_s / (loading.batch_s + loading.rest_s)
            count = min(has - 1, _MOST_WORKERS, max(1, round(has * loading_share)))
            if (count, has - count) != (present, job.settings.torch_threads):
                shared_out = Options(num_workers=count, threads=has - count).and_then(beside)
                yield Proposal(shared_out, effects.worst(effect, "rounding"), 0.9 * promise, caveat)
        if present > most:
            yield Proposal(Options(num_workers=most), effect, 0.1, caveat)
        if present and 0 < loading.batch_s < 2 * loading.usual_wait_s:  # handing a batch over may cost more than it
            yield Proposal(Options(num_workers=0), effect, waiting / 3, caveat)

    def on_loader(self, loader: Any, is_training: bool) -> Any:
        try:
            return self._changed(loader)
        except NotApplicable:
            if is_training:
                raise
            return loader

    def _changed(self, loader: Any) -> DataLoader[Any]:
        if not is_data_loader(loader):
            raise NotApplicable(f"the batches come from a {type(loader).__name__}, which is no DataLoader")
        values = self.given
        workers = values.get("num_workers", loader.num_workers)
        if workers != loader.num_workers and isinstance(loader.dataset, IterableDataset):
            name = type(loader.dataset).__name__
            raise NotApplicable(
                f"{name} is an IterableDataset, whose samples can repeat or go missing with other workers"
            )
        if workers:
            return _copy_with(loader, {"prefetch_factor": loader.prefetch_factor or _USUAL_PREFETCH, **values})
        if values.get("persistent_workers") or "prefetch_factor" in values:
            raise NotApplicable("the loader has no workers")
        return _copy_with(loader, {**values, "prefetch_factor": None, "persistent_workers": False, "timeout": 0})

    def lines(self) -> list[str]:
        remark = "for training and validation"
        if self.options.num_workers == 0:
            remark += "; remove persistent_workers and prefetch_factor"
        return [f"DataLoader(..., {as_arguments(self.given)})  # {remark}"]


def _with_persistence(account: Account, counts: list[Proposal], has_workers: bool) -> Iterator[Proposal]:
    """Each comes just before the same without persistence, which does less to training."""
    effect, caveat = effects.of_persistent_workers(account.job)
    persistent = Options(persistent_workers=True)
    for each in counts:
        if each.options.num_workers and not has_workers:
            options = each.options.and_then(persistent)
            yield Proposal(options, effects.worst(effect, each.effect), 1.01 * each.promise, caveat)
    if has_workers:
        yield Proposal(persistent, effect, account.pass_start_s * (account.passes - 1) / account.fit_s, caveat)


class Threads(SettingChange):
    names = ("threads",)

    def propose(self, account: Account) -> Iterator[Proposal]:
        job = account.job
        present = job.settings.torch_threads or 1
        has = cores.of_rank(job)
        if present > has:
            yield Proposal(Options(threads=has), "rounding", 1 - has / present)
        if job.settings.device != "cpu" or self.options.threads is not None:
            return
        computing = account.share(model_time.arithmetic_s(job))
        if present < has:
            yield Proposal(Options(threads=has), "rounding", computing * (1 - present / has) / 2)
        # Waking the threads can take longer than a small operator.
        if present > 1 and computing < 0.5 and not cores.leaves_threads_idle(job):
            yield Proposal(Options(threads=1), "rounding", 0.05)
        if min(present, has) >= _MANY_THREADS:
            yield Proposal(Options(threads=min(present, has) // 2), "rounding", 0.05)

    def at_start(self) -> None:
        self.controls.at_end(functools.partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(self.given["threads"])

    def lines(self) -> list[str]:
        where = "at the start of the script"
        if self.controls.ddp is not None:  # Lightning sets a number of its own when it launches the ranks
            where = "in the model's setup()"
        return [f"torch.set_num_threads({self.options.threads})  # {where}"]


class MicroBatches(SettingChange):
    """Fewer and larger batches for each update, of the same samples."""

    names = ("batch_size", "accumulate_grad_batches")

    def propose(self, account: Account) -> Iterator[Proposal]:
        loaders = self.controls.training_loaders
        if self.given or len(loaders) != 1 or not _has_plain_batches(loaders[0]):
            return
        together = self.controls.accumulation
        fixed = max(0.1, account.share(updates.cost_of_a_batch_s(account.job)))
        effect, reason = effects.of_other_batches(account.job, _has_whole_updates(loaders[0], together))
        caveat = "Larger batches need more memory, and the data's largest may not have been among the trial's."
        caveat = reason if effect == "changed" else f"{caveat} {reason}".strip()
        factors = [factor for factor in range(2, together + 1) if together % factor == 0]
        for factor in factors[-2:]:  # the smaller is for when the larger runs out of memory
            options = Options(batch_size=loaders[0].batch_size * factor, accumulate_grad_batches=together // factor)
            yield Proposal(options, effect, fixed * (1 - 1 / factor), caveat)

    def on_optimizers(self) -> None:
        self.controls.check_accumulation(self.given["accumulate_grad_batches"])

    def on_loader(self, loader: Any, is_training: bool) -> Any:
        if not is_training:
            return loader
        if not _has_plain_batches(loader):
            raise NotApplicable("the training loader is no DataLoader with a batch_size of its own")
        size = self.given["batch_size"]
        together = self.given["accumulate_grad_batches"]
        effective = loader.batch_size * self.controls.accumulation
        if size * together != effective:
            raise NotApplicable(
                f"the script's effective batch is {effective}, and this would make it {size * together}"
            )
        self.controls.set_accumulation(together)
        return _copy_with(
            loader, {"batch_size": size, "batch_sampler": BatchSampler(loader.sampler, size, loader.drop_last)}
        )

    def lines(self) -> list[str]:
        return [
            f"DataLoader(..., batch_size={self.options.batch_size})  # for training",
            f"Trainer(..., accumulate_grad_batches={self.options.accumulate_grad_batches})"
            "  # limits and intervals that count batches shrink alike",
        ]


def _has_plain_batches(loader: Any) -> bool:
    return is_data_loader(loader) and bool(loader.batch_size) and type(loader.batch_sampler) is BatchSampler


def _has_whole_updates(loader: DataLoader[Any], together: int) -> bool:
    try:
        return not len(loader.sampler) % ((loader.batch_size or 1) * together)  # type: ignore[arg-type]
    except TypeError:  # a stream
        return False
