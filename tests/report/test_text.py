import json

import pytest
from synthetic import FORWARD, Script, together

from lightning_prof import SimpleProfiler


def test_steady_state_is_apart_from_warm_up():
    data = Script().train(100, {FORWARD: lambda step: {0: 0.9865, 1: 0.0865}.get(step, 0.0065)}).run().to_dict()
    figures = [data["steps"]["train"][key] for key in ("count", "median_s", "p99_s", "warm_up_steps", "warm_up_s")]
    assert figures == pytest.approx([100, 0.02, 0.02, 2, 1.1])
    assert (data["steps"]["train"]["steps_per_s"], data["steps"]["train"]["samples_per_s"]) == pytest.approx((50, 1600))
    assert json.loads(json.dumps(data, allow_nan=False)) == data


def test_small_actions_are_folded_but_the_standard_ones_stay():
    text = Script().train(100, {"[Callback]Tiny.on_train_batch_end": 5e-5, FORWARD: 1e-6}).run().summary()
    assert "Tiny" not in text
    assert all(line in text for line in ("training_step", "(1 more)", "█"))
    assert text.index("Nothing stands out") < text.index("Where the time went") < text.index("Actions")


def test_names_stay_text_within_100_columns():
    names = ["x" * 500, "\x1b[31mred\nline", "[bold]a[/bold]", "漢字" * 60]
    script = Script()
    text = script.train(100, {("[Callback]C.on_train_batch_end", name): 0.02 for name in names}).run().summary()
    assert max(len(line) for line in text.splitlines()) <= 100
    assert "\x1b" not in text
    assert "[bold]a[/bold]" in text


def test_many_ranks_fit_one_screen():
    assert len(together(*(Script(rank, 40).train(20) for rank in range(40))).summary().splitlines()) < 45


def test_an_empty_run_says_so():
    assert "Nothing was recorded" in SimpleProfiler().summary()
    assert SimpleProfiler().run.to_dict()["steps"]["train"] == {"count": 0, "median_s": None, "p99_s": None}
    assert "<html" in SimpleProfiler().run.to_html()


def test_on_other_devices_the_report_says_that_times_are_the_hosts():
    assert "On mps these are host times" in Script(device="mps").train(5).run().summary()
