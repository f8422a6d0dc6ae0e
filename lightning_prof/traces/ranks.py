"""Hold the collectives of several ranks against each other.

A collective ends on all ranks at nearly the same moment. So the rank on which it was shortest came last, its time there
is the transfer, and the rest on the others is waiting. That needs no clock which the machines share.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np

from lightning_prof.store.trace_figures import AcrossRanks, RankWait
from lightning_prof.traces.collectives import Occurrence
from lightning_prof.traces.figures import Measured

_Key = tuple[int | None, bytes]  # a step and a group


def across_ranks(traces: Sequence[Measured]) -> AcrossRanks | None:
    """Of the files of one window."""
    by_rank = {each.figures.rank: each for each in traces if each.figures.rank is not None and each.collectives}
    if len(by_rank) < 2:
        return None
    ranks = sorted(by_rank)
    sequences = [_sequences(by_rank[rank].collectives) for rank in ranks]
    waiting_s = np.zeros(len(ranks))
    transfer_s = np.zeros(len(ranks))
    caused_s = np.zeros(len(ranks))
    last = np.zeros(len(ranks), int)
    matched = 0
    for key in dict.fromkeys(key for each in sequences for key in each):
        members = [row for row, each in enumerate(sequences) if key in each]
        if len(members) < 2 or len({tuple(each.name for each in sequences[row][key]) for row in members}) > 1:
            continue
        durations_s = np.array([[each.duration_s for each in sequences[row][key]] for row in members])
        waits_s = durations_s - durations_s.min(axis=0)
        latest = np.array(members)[durations_s.argmin(axis=0)]
        waiting_s[members] += waits_s.sum(axis=1)
        transfer_s[members] += durations_s.min(axis=0).sum()
        np.add.at(last, latest, 1)
        np.add.at(caused_s, latest, waits_s.sum(axis=0) / (len(members) - 1))
        matched += durations_s.size
    rows = zip(ranks, waiting_s.tolist(), transfer_s.tolist(), last.tolist(), caused_s.tolist(), strict=True)
    unmatched = sum(len(by_rank[rank].collectives) for rank in ranks) - matched
    return AcrossRanks(int(last.sum()), unmatched, [RankWait(*row) for row in rows])


def _sequences(occurrences: list[Occurrence]) -> dict[_Key, list[Occurrence]]:
    """Where steps are marked, one that was launched before the trace began belongs to none, and is left out."""
    has_steps = any(each.step is not None for each in occurrences)
    found = collections.defaultdict(list)
    for each in occurrences:
        if each.step is not None or not has_steps:
            found[each.step, each.group].append(each)
    return found
