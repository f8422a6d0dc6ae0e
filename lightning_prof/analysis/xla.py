"""A host that waits for an XLA device in each step."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from lightning_prof.actions import LOOPS
from lightning_prof.analysis.finding import Explained, Finding, Specificity
from lightning_prof.analysis.job import Job
from lightning_prof.analysis.units import listed, plural
from lightning_prof.remedies.records import Edit

_MIN_SYNCING_SHARE = 0.8
_MIN_STEPS = 5


def can_tell(job: Job) -> bool:
    return job.state.rows.get("xla", 0) > _MIN_STEPS


def host_sync(job: Job) -> Iterator[Finding]:
    steps = job.main_steps
    figures = job.state.xla
    rows, weights = job.rank_data.sample("xla")
    if steps is None or figures is None or job.run.main_loop == "predict":  # predictions are meant to come to the host
        return
    steady = (rows["loop"] == LOOPS.index(steps.loop)) & (rows["step"] >= max(2, steps.warm_up))
    rows = rows.where(steady)
    weights = weights[steady]
    if len(rows) < _MIN_STEPS or ((rows["transfers"] > 0) | (rows["fallbacks"] > 0)).mean() < _MIN_SYNCING_SHARE:
        return
    fallbacks = [name for name, _ in collections.Counter(figures.fallbacks).most_common()]
    transfers = figures.transfers
    place = job.tree.own_name_of(max(transfers, key=transfers.__getitem__)) if transfers else "The step"
    counts = " and ".join(plural(round(rows[f"{what}s"].mean()), what) for what in ("transfer", "execution"))
    evidence = f"{place} makes the host wait for the device in each step: {counts} a step"
    evidence += f", and {listed(fallbacks, 4)} ran on the host." if fallbacks else "."
    saving_s = float(rows["transfer_us"] @ weights) / 1e6
    stack = job.waiting_line(max(transfers, key=transfers.__getitem__), saving_s) if transfers else ()
    text = "Remove .item(), print and `if tensor:` from the step, or defer them with xm.add_step_closure."
    if others := [name for name in fallbacks if name != "aten::_local_scalar_dense"]:
        text = f"Replace {listed(others, 4)} with operators that XLA can lower, with fixed shapes. {text}"
    explains = Explained(saving_s, Specificity.MECHANISM).within(transfers, "waiting for the device")
    yield Finding("host_sync", place, evidence, [Edit(text, stack, saving_s=saving_s)], explains, stack=stack)
