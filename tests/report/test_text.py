import json
import pickle
import re
import time
from pathlib import Path

import msgspec
import pytest
from made_traces import training
from synthetic import FORWARD, Script, together
from toys import doing, fit

from lightning_prof import Capture, SimpleProfiler, compare, load, load_trace, record
from lightning_prof.cli.main import main


def test_steady_state_is_apart_from_warm_up():
    data = Script().train(100, {FORWARD: lambda step: {0: 0.9865, 1: 0.0865}.get(step, 0.0065)}).run().to_dict()
    figures = [data["steps"]["train"][key] for key in ("count", "median_s", "p99_s", "warm_up_steps", "warm_up_s")]
    assert figures == pytest.approx([100, 0.02, 0.02, 2, 1.1])
    assert (data["steps"]["train"]["steps_per_s"], data["steps"]["train"]["samples_per_s"]) == pytest.approx((50, 1600))
    assert json.loads(json.dumps(data, allow_nan=False)) == data


def test_small_actions_are_folded_but_the_standard_ones_stay():
    text = Script().train(100, {"[Callback]Tiny.on_train_batch_end": 5e-5, FORWARD: 1e-6}).run().summary()
    assert "Tiny" not in text
    assert all(line in text for line in ("training_step", "█"))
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


def test_lightnings_plumbing_is_in_the_file_and_behind_a_flag(capsys):
    def work(loop, index):
        with record("mine"):
            pass

    fit(profiler := SimpleProfiler(filename="report"), doing(work))
    assert ("run_training_batch" in profiler.summary(), "mine" in profiler.summary()) == (False, True)
    assert "run_training_batch" in next(Path().rglob("fit-report*.txt")).read_text()
    assert main(["report", ".", "--all-actions"]) == 0
    assert "run_training_batch" in capsys.readouterr().out


def test_the_time_of_plumbing_stays_with_its_loop():
    text = Script().train(100, {"run_training_batch": 0.01}).run().summary()
    assert re.search(r"train loop +1 +3.00s +1.00s", text)


def test_a_summary_shows_as_text_and_is_stored_as_a_string():
    summary = Script().train().run().summary()
    assert repr(summary) == summary
    assert b"lightning_prof.report" not in pickle.dumps(summary)


def test_there_are_tables_of_operators_and_lines():
    def work(loop, index):
        time.sleep(0.05)

    fit(profiler := SimpleProfiler(captures=[Capture("torch", start=1, steps=2, every=3)]), doing(work), batches=12)
    linear = [row for row in profiler.run.table("operators").to_pylist() if row["name"] == "aten::linear"]
    assert [(row["start"], row["steps"], row["count"]) for row in linear[:2]] == [(1, 2, 4), (4, 2, 4)]
    assert "time.sleep(0.05)" in profiler.run.table("lines")["source"].to_pylist()
    assert len(Script().train().run().table("operators")) == 0


def test_runs_and_traces_are_compared_from_python():
    slow = Script().train(100, {FORWARD: 0.0165})
    quick = Script().train(100)
    result = compare(quick.run(), [slow.save("slow")], fail_above=0.1)
    assert (result.verdict, result.regression) == ("slower", True)
    assert result.to_dict()["per_step"]["change"] == pytest.approx(0.5)
    assert ("B is slower" in repr(result.summary()), "<iframe" in result._repr_html_()) == (True, True)
    traces = [load_trace(training(kernel_us=length).save(f"{length}.json")) for length in (2000, 1000)]
    assert compare(*traces).verdict == "faster"
    with pytest.raises(ValueError, match="runs with runs"):
        compare(quick.run(), traces[0])
    with pytest.raises(TypeError, match="A side is"):
        compare(quick.run(), SimpleProfiler())


def test_a_capture_on_a_gpu_has_the_findings_of_its_trace():
    fit(profiler := SimpleProfiler(captures=[Capture("torch", start=1, steps=2)]))
    (entry,) = profiler.run.lead.captures
    run = load(profiler.run.path)
    figures = load_trace(training().save())._files[0].figures
    result = msgspec.structs.replace(run.lead.result(entry), figures=figures)
    run.lead.result = lambda entry: result
    assert "1. Products of matrices in float32" in run.summary()
    assert "Products of matrices in float32" in run.to_html()
    assert run.to_dict()["traces"][0]["findings"][0]["kind"] == "setting"


def test_an_action_within_steps_and_between_them_is_one_line():
    script = Script()
    script.train(10, {"save_checkpoint": 0.1}, after_epoch=lambda: script.spend("save_checkpoint", 0.5))
    assert re.findall(r"^ +save_checkpoint +(\d+) +(\S+)", script.run().summary(), re.MULTILINE) == [("11", "1.50s")]
