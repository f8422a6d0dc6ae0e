"""`report` and `compare` on traces, and their pages."""

import json
import shutil
from pathlib import Path

import pytest
from made_traces import training
from toys import python

from lightning_prof.cli.main import main

HOSTILE = "<img src=x onerror=alert(1)>[bold]\x1b[2J"


def test_the_report_needs_no_torch():
    code = "import sys; from lightning_prof.cli.main import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    text = python("-c", code, "report", training(kernel=HOSTILE).save("a.json.gz")).stdout
    assert text.startswith("Trace report: NVIDIA A100")
    assert text.endswith("False\n")
    assert "\x1b" not in text


def test_compare_names_what_changed(capsys):
    paths = [training().save("a.json"), training(loading_us=20_000).save("b.json")]
    assert main(["compare", *paths, "--json", "--fail-above", "10%"]) == 1
    comparison = json.loads(capsys.readouterr().out)
    assert (comparison["verdict"], comparison["bounds"]) == ("slower", ["compute", "input"])
    assert comparison["parts"][0]["name"] == "idle: loading"
    assert [each["b_s"] for each in comparison["classes"]] == pytest.approx(
        [each["a_s"] for each in comparison["classes"]]
    )
    assert main(["compare", paths[0], paths[0], "--fail-above", "10%"]) == 0
    assert "no clear difference" in capsys.readouterr().out.lower()


def test_compare_holds_training_against_training_in_folders_that_also_have_validation(capsys):
    for folder, train_us, validate_us in (("a", 1000, 9000), ("b", 2000, 1000)):
        training(kernel_us=train_us).save(f"{folder}/training_step.json")
        made = training(kernel_us=validate_us)
        made.events = [each for each in made.events if not each["name"].startswith("autograd")]
        made.save(f"{folder}/validation_step.json")
    assert main(["compare", "a", "b", "--json", "--fail-above", "10%"]) == 1
    assert json.loads(capsys.readouterr().out)["change"] == pytest.approx(1)


def test_bad_input_is_an_error_with_its_cause(capsys):
    Path("config.json").write_text("{}")
    assert main(["report", "config.json"]) == 2
    assert "no trace" in capsys.readouterr().err
    assert main(["report", training().save(), "--timeline", "t.json"]) == 2
    assert "are for runs" in capsys.readouterr().err


@pytest.mark.browser
def test_the_pages_show_names_as_text_and_fit_a_phone():
    from playwright.sync_api import sync_playwright

    for rank in (0, 1):
        training(kernel=HOSTILE, rank=rank, after_step=lambda made: made.all_reduce(9000)).save(f"ranks/{rank}.json")
    assert main(["report", "ranks", "--html", "report.html"]) == 0
    assert main(["compare", "ranks", training().save(), "--html", "compare.html"]) == 0
    errors = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.on("pageerror", lambda error: errors.append(error))
        for name in ("report.html", "compare.html"):
            page.goto(Path(name).resolve().as_uri())
            assert "<img src=x" in page.locator("body").text_content()
            assert page.locator("img").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert errors == []


def test_a_gate_passes_no_trace_that_is_incomplete(capsys):
    whole = Path(training().save("a.json"))
    Path("cut.json").write_bytes(whole.read_bytes()[: whole.stat().st_size * 2 // 3])
    for folder in ("two", "one", "broken"):
        Path(folder).mkdir()
        for rank in range(1 + (folder != "one")):
            trace = {"distributedInfo": {"rank": rank, "world_size": 2}}
            Path(folder, f"rank{rank}.json").write_text(json.dumps({**json.loads(whole.read_text()), **trace}))
    Path("broken/rank1.json").write_text('{"traceEvents": [')
    for pair, reason in {
        ("a.json", "cut.json"): "cut off",
        ("two", "one"): "and B of 1",
        ("two", "broken"): "",
    }.items():
        assert main(["compare", *pair, "--fail-above", "1000%"]) == 2
        assert reason in (said := capsys.readouterr().err) and "cannot be shown to be within the limit" in said
        assert main(["compare", *pair]) == 0
