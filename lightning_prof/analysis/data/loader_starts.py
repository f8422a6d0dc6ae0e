"""Starting a loader, in each pass or only once."""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from lightning_prof.actions import Role
from lightning_prof.analysis.data import batch_making
from lightning_prof.analysis.data.batch_making import BatchMaking
from lightning_prof.analysis.job import Effect, Finding, Job
from lightning_prof.analysis.lines import sampled
from lightning_prof.analysis.units import duration
from lightning_prof.remedies import effects

_LEAST_START_S = 0.01


class _Restarts(NamedTuple):
    """The starts of one loop's loader after its first, which no setting avoids."""

    making: BatchMaking
    nodes: list[int]  # those that ran more than once
    total_s: float

    @property
    def times(self) -> int:
        return self.making.passes - 1


def _restarts(job: Job, making: BatchMaking) -> _Restarts:
    tree = job.tree
    tops = [index for index in making.starts if tree.nodes[index].action.role is Role.LOADER_START]
    longest_s = max((job.longest_s(tree.nodes[index].name) for index in tops), default=0)
    waits_s = making.start_waits_s * making.steps.weights
    total_s = max(0.0, tree.self_s(making.starts) - longest_s) + float(waits_s[1:].sum())
    return _Restarts(
        making, [index for index in making.starts + making.fetches if tree.nodes[index].calls > 1], total_s
    )


def loader_startup(job: Job) -> Iterator[Finding]:
    tree = job.tree
    found = [_restarts(job, making) for making in batch_making.of_each_loop(job) if making.passes > 1]
    found = [each for each in found if each.nodes and each.total_s >= each.times * _LEAST_START_S]
    saving_s = sum(each.total_s for each in found)
    if not found or not job.matters(saving_s):
        return
    worst = max(found, key=attrgetter("total_s"))
    making = worst.making
    loader = making.loader
    hooks = [index for index in worst.nodes if tree.nodes[index].action.hook.endswith("_dataloader")]
    is_built_anew = tree.self_s(hooks) >= worst.total_s / 2
    culprit = tree.own_name(tree.largest(hooks)) if is_built_anew else loader.dataset
    evidence = (
        f"Starting loaders again takes {job.share(saving_s)}: the {making.loop} loader ({culprit}) "
        f"started {making.passes:,} times, at {duration(worst.total_s / worst.times)} each."
    )
    stack = sampled.blame(job.stacks_in(index for index in worst.nodes if index in making.starts), worst.total_s)
    effect: Effect = "none"
    if (making.loop == "train" or is_built_anew) and (every := job.settings.reload_dataloaders_every_n_epochs):
        advice = f"reload_dataloaders_every_n_epochs={every} builds it anew: set that to 0 if the data stays the same."
        effect = "changed"  # nothing shows whether it does
    elif loader.num_workers and not loader.persistent_workers and not stack:
        loops = [each.making.loop for each in found if each.making.loader.persistent_workers is False]
        advice = f"Set persistent_workers=True on the {' and '.join(loops)} DataLoader{'s' if loops[1:] else ''}."
        effect, reason = effects.of_persistent_workers(job)
        advice += f" {reason}" * (effect == "changed")
    else:
        advice = f"Move what {culprit} or its sampler does at the start of a pass into setup(), or make passes longer."
    causes = job.causes(index for each in found for index in each.nodes)
    yield Finding("loader_startup", culprit, evidence, advice, saving_s, causes=causes, stack=stack, effect=effect)


def first_batch(job: Job) -> Iterator[Finding]:
    """A loader that starts only once. Like set-up, that matters only when it is long as well as a large share."""
    tree = job.tree
    for making in batch_making.of_each_loop(job):
        if making.passes > 1:
            continue
        starts = [index for index in making.starts if tree.nodes[index].phase == "data"]  # hooks inside are set-up
        seconds = tree.self_s(starts) + making.start_wait_s
        if seconds < max(job.limits.setup_s, job.limits.setup_share * job.wall_s):
            continue
        culprit = making.loader.dataset
        evidence = (
            f"Waiting for the first {making.loop} batch takes {job.share(seconds)}: {culprit}, {duration(seconds)}."
        )
        nodes = starts + making.fetches
        stack = sampled.blame(job.stacks_in(nodes), seconds)
        advice = (
            f"Cache on disk what {culprit} or its sampler works out before the first item, or fill a smaller buffer. "
        )
        if making.loader.num_workers and not stack:
            advice += (
                "Workers that are spawned also import your script and unpickle the dataset: "
                'keep slow work under if __name__ == "__main__", and open files inside the worker. '
            )
        advice += "It happens once for each pass, so it matters less in a longer one."
        yield Finding("loader_startup", culprit, evidence, advice, seconds, causes=job.causes(nodes), stack=stack)
