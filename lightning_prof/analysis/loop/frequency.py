"""How much less often to do something."""

from __future__ import annotations

import math

from lightning_prof.analysis.job import Job


def rarer(job: Job, seconds: float, goal: float, times: int) -> int:
    """By what factor to do something less often, to meet the goal and still do it once."""
    factor = math.ceil(seconds / (goal * max(job.working_s - seconds, 1e-9)))
    return max(2, min(factor, times))


def rounded(count: float) -> int:
    """Up to two significant digits, as someone would type it."""
    unit = 10 ** max(0, len(str(int(count))) - 2)
    return int(math.ceil(count / unit) * unit)


def validates_within_epochs(job: Job) -> bool:
    every = job.settings.val_check_batch or None
    epoch = job.settings.batches_per_epoch or None
    return bool(every and (epoch is None or every < epoch))
