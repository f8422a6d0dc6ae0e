import pytest
from synthetic import FORWARD, Script

from lightning_prof.action_names import GC


@pytest.mark.parametrize(
    ("inner", "inner_s", "later_s", "sampled_in"),
    [(GC, 0.3, 0.0001, GC), (GC, 0.3, 0.02, FORWARD), (GC, 0.00005, 0.0001, FORWARD), ("other", 0.3, 0.0001, FORWARD)],
)
def test_a_sample_that_a_garbage_collection_has_delayed_belongs_to_it(inner, inner_s, later_s, sampled_in):
    script = Script()
    timestamps = script.session.recorder.timestamps
    with script.inside(FORWARD):
        script.spend(inner, inner_s)
        script.clock.wait(later_s)
        timestamps.pending.append(script.clock())
        script.clock.wait(0.1)
    nodes = script.rank_data().nodes
    assert [nodes[index].name for index in timestamps.nodes] == [sampled_in]
