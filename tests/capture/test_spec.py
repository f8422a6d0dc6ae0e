import pickle

import pytest

from lightning_prof import Capture, SimpleProfiler


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tool": "troch"}, "Did you mean 'torch'"),
        ({"interval_s": 0.01}, "write options={'interval_s'"),
        ({"stpes": 3}, "Did you mean 'steps'"),
        ({"loop": "validation"}, "Did you mean 'validate'"),
        ({"when": "slwo"}, "Did you mean 'slow'"),
        ({"options": {"profile_memroy": True}}, "Did you mean 'profile_memory'"),
        ({"options": {"with_stack": "yes"}}, "true or false"),
        ({"tool": "python", "options": {"clock": "offcpu"}}, "Did you mean 'off_cpu'"),
        ({"steps": 0}, "1 or more"),
        ({"start": -1}, "0 or more"),
        ({"start": 1.5}, "whole number"),
        ({"steps": True}, "whole number"),
        ({"after_s": float("nan")}, "finite"),
        ({"start": 0, "after_s": 0}, "both start and after_s"),
        ({"steps": 5, "every": 3}, "overlap"),
        ({"ranks": []}, "empty"),
        ({"stop_after": True, "ranks": [0]}, "would hang"),
        ({"stop_after": True, "after_s": 5}, "would hang"),
    ],
)
def test_a_wrong_field_raises_with_its_cause(fields, message):
    with pytest.raises(ValueError, match=message):
        Capture(**{"tool": "torch", **fields})


def test_it_is_plain_data():
    capture = Capture("torch", start=5, ranks=(1, 0), options={"with_stack": True})
    assert pickle.loads(pickle.dumps(capture)) == capture == SimpleProfiler(captures=[vars(capture)]).captures[0]
    assert repr(capture) == "Capture('torch', start=5, ranks=[0, 1], options={'with_stack': True})"
    assert len({capture, pickle.loads(pickle.dumps(capture))}) == 1
