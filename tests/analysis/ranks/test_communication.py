"""Why ranks spend their time talking, on exact runs."""

import pytest
from synthetic import BACKWARD, FORWARD, Script, own, together

from lightning_prof.action_names import GRADIENT_SYNC, UPDATE, communication
from lightning_prof.store.state import Call, ModelFacts

SYNC = (BACKWARD, GRADIENT_SYNC)


class Rank(Script):
    """Its steps are inside a batch action, as a Trainer's are."""

    def spend(self, names, seconds):
        super().spend(("[Loop]train.batch", *([names] if isinstance(names, str) else names)), seconds)


def findings(costs, without_gradient=0, stacks=(), **settings):
    ranks = [Rank(rank, 2, device="cpu", **settings).train(200, {UPDATE: 0.0002, **costs}) for rank in range(2)]
    for rank in ranks:
        rank.fields["model"] = ModelFacts({"float32": 10**7}, 10**7, 20, without_gradient=without_gradient)
        rank.sampled(*stacks)
    return together(*ranks).to_dict()["findings"]


def test_some_waiting_is_usual():
    assert findings({SYNC: 0.005}) == []


def test_metrics_that_are_reduced_in_each_step():
    reduce = communication("reduce")
    (finding,) = findings({(FORWARD, reduce): 0.01}, stacks=[(reduce, 1, own(7, "self.log_dict(parts)"))])
    assert (finding["kind"], finding["culprit"], finding["effect"]) == ("communication", "sync_dist=True", "none")
    assert finding["saving_s"] == pytest.approx(2)
    assert finding["stack"][0]["line"] == 7


def test_gradients_that_are_synchronised_for_each_micro_batch():
    (finding,) = findings({SYNC: 0.01, UPDATE: lambda step: 0.0002 * (step % 4 == 3)}, manual_optimization=True)
    assert "only one in 4 is followed by an update" in finding["evidence"]
    assert "with self.trainer.model.no_sync():" in finding["advice"]
    assert finding["saving_s"] == pytest.approx(1.5, rel=0.01)


@pytest.mark.parametrize("without_gradient", [0, 2])
def test_the_search_for_unused_parameters(without_gradient):
    search = (FORWARD, 0.6, Call("torch.nn.parallel.distributed", "DistributedDataParallel._post_forward"))
    (finding,) = findings(
        {}, without_gradient, [search, (FORWARD, 0.4, own(7, "self.net(x)"))], find_unused_parameters=True
    )
    assert (finding["culprit"], finding["saving_s"]) == ("find_unused_parameters", pytest.approx(0.78))
    assert finding["advice"].startswith("Set find_unused_parameters=False in the Trainer's DDPStrategy.")
    assert ("First freeze" in finding["advice"]) == bool(without_gradient)


def test_a_model_that_is_large_for_its_step():
    (finding,) = findings({SYNC: 0.03})
    assert "large for its step: each update sends 40" in finding["evidence"]
    assert (finding["saving_s"], finding["effect"]) == (pytest.approx(4.5), "trade-off")


@pytest.mark.parametrize(("call", "culprit"), [("buffer_sync", "broadcast_buffers"), ("all_gather", "all_gather")])
def test_other_talk_is_named(call, culprit):
    (finding,) = findings({(FORWARD, communication(call)): 0.03})
    assert finding["kind"] == "communication"
    assert culprit in finding["culprit"]
