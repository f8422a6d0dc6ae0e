"""Under torchrun one store serves all starts of a job, and each node counts the restarts for itself."""

import time

import pytest
import torch.distributed

from lightning_prof.stage import agreement


@pytest.fixture
def agree_as(monkeypatch):
    store = torch.distributed.HashStore()
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_get_default_store", lambda: store)
    monkeypatch.setattr(agreement, "WAIT_FOR_RANK_ZERO_S", 0)

    def agree(rank, start, offer):
        with monkeypatch.context() as process:
            process.setattr(agreement.socket, "gethostname", lambda: f"node-{rank}-start-{start}")
            process.setenv("TORCHELASTIC_RESTART_COUNT", str(start * rank))  # only the second node saw the failure
            return agreement.agree(rank, "run", offer.encode()).decode()

    return agree


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_ranks_agree_anew_after_a_restart(agree_as, order):
    assert [agree_as(0, 0, "old"), agree_as(1, 0, "other"), agree_as(0, 0, "only rank 0 got here")][1] == "old"
    for stage in ("fit", "test"):
        assert [agree_as(rank, 1, f"{stage} of {rank}") for rank in order] == [f"{stage} of {order[0]}"] * 2


def test_a_rank_that_never_arrived_before_the_restart(agree_as, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time", lambda: 1.0)
        agree_as(0, 0, "old")
    assert [agree_as(1, 1, "new"), agree_as(0, 1, "other")] == ["new", "new"]
