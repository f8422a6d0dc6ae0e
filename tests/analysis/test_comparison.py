import random

import pytest
from synthetic import BACKWARD, FETCH, FORWARD, Script, together

from lightning_prof import RunError, Thresholds
from lightning_prof.analysis.comparison import compare

HOOK = "[Callback]Plots.on_train_batch_end"


def drifting(seed, extra=()):
    """Steps whose speed wanders, as a real machine's does, so that neighbours are alike."""
    chance, level = random.Random(seed), 0.0

    def backward(step):
        nonlocal level
        level = 0.9 * level + chance.gauss(0, 0.05)
        return 0.013 * (1 + level)

    return Script().train(300, {BACKWARD: backward, **dict(extra)}).run()


def versus(a, b, fail_above=0.1):
    return compare(a, b, Thresholds(), fail_above)


def test_the_interval_covers_the_truth_despite_correlation():
    results = [versus(drifting(seed), drifting(seed + 100))["per_step"] for seed in range(40)]
    assert sum(each["low"] <= 0 <= each["high"] for each in results) >= 37


def test_a_slowdown_fails_the_gate_and_is_named():
    result = versus(drifting(1), drifting(2, {HOOK: 0.006}))
    assert (result["verdict"], result["regression"], result["culprit"]) == ("slower", True, "Plots.on_train_batch_end")
    assert result["findings_new"] == [{"kind": "callback", "culprit": "Plots.on_train_batch_end"}]
    assert not versus(drifting(1), drifting(2, {HOOK: 0.006}), fail_above=0.3)["regression"]
    assert versus(drifting(2, {HOOK: 0.006}), drifting(1))["verdict"] == "faster"


def test_the_order_of_the_runs_does_not_change_the_method():
    def run(speed, extra=()):
        costs = {FETCH["train"]: 0.0002 * speed, FORWARD: 0.0065 * speed, BACKWARD: 0.013 * speed}
        return (
            Script().train(100, {**costs, HOOK: 0.0001 * speed, "optimizer_step": 0.0002 * speed, **dict(extra)}).run()
        )

    a, b = run(1.2, {HOOK: 0.05}), run(1)
    there, back = versus(a, b), versus(b, a)
    assert there["decided_by"] == back["decided_by"] == "at_equal_speed"
    assert there["machine_factor"] * back["machine_factor"] == pytest.approx(1)


def test_a_capture_on_another_rank_is_no_slowdown():
    def run(waits_s, captures):
        ranks = [Script(rank, 2) for rank in range(2)]
        ranks[0].train(40, {"[Communication]gradient_sync": lambda step: waits_s * (10 <= step <= 30)})
        ranks[1].train(40).session.sections["captures"] = captures.copy
        return together(*ranks)

    entry = {"tool": "sample", "loop": "train", "start": 10, "steps": 20, "rank": 1, "when": None, "path": None}
    assert versus(run(0, []), run(0.01, [entry]))["per_step"]["change"] == pytest.approx(0)


def test_warm_up_and_one_pause_do_not_count():
    paused = Script().train(100, {FORWARD: lambda step: 5 if step in (0, 50) else 0.0065})
    assert versus(Script().train(100).run(), paused.run())["per_step"]["change"] == pytest.approx(0)


def test_with_another_batch_size_time_per_sample_decides():
    larger = Script(loader={"batch_size": 128}).train(100, {FORWARD: 0.0265})
    result = versus(Script().train(100).run(), larger.run())
    assert (result["per_step"]["change"], result["per_sample"]["change"]) == pytest.approx((1, -0.5))
    assert (result["verdict"], result["regression"]) == ("faster", False)
    assert {"name": "loaders.train.batch_size", "a": 32, "b": 128} in result["differences"]


def test_a_slower_machine_is_no_regression():
    def on_machine(factor):
        costs = {FETCH["train"]: 0.0005, FORWARD: 0.0065, BACKWARD: 0.013, "run_training_batch": 0.0005}
        return Script().train(100, {name: seconds * factor for name, seconds in costs.items()}).run()

    result = versus(on_machine(1), on_machine(1.4))
    assert (result["verdict"], result["regression"]) == ("no clear difference", False)
    assert "40% slower" in result["warnings"][0]


def test_a_slowdown_is_found_on_a_machine_that_changes_speed():
    def on_machine(speed, planted_s):
        costs = {FETCH["train"]: 0.0005, FORWARD: 0.0065, BACKWARD: 0.013, HOOK: planted_s}
        return Script().train(100, {name: lambda step, s=s: s * speed(step) for name, s in costs.items()}).run()

    result = versus(on_machine(lambda step: 1.6 if step > 30 else 1, 0), on_machine(lambda step: 1, 0.006))
    assert result["per_step"]["change"] < 0
    assert result["at_equal_speed"]["change"] == pytest.approx(0.3, abs=0.02)
    assert (result["regression"], result["culprit"]) == (True, "Plots.on_train_batch_end")


def test_a_change_in_the_whole_model_is_not_taken_for_the_machine():
    def model(factor):
        return (
            Script()
            .train(100, {FORWARD: 0.0065 * factor, BACKWARD: 0.013 * factor, "run_training_batch": 0.0005})
            .run()
        )

    assert [versus(model(1), model(factor))["verdict"] for factor in (0.92, 1.3)] == ["faster", "slower"]


def test_runs_of_other_models_get_a_warning_and_short_ones_an_error():
    assert (
        "model is Net in A and Other in B"
        in versus(Script().train().run(), Script(model="Other").train().run())["warnings"][0]
    )
    with pytest.raises(RunError, match="Run B has 4 steady"):
        versus(Script().train().run(), Script().train(5).run())
