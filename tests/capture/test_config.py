import codecs
import os
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import doing, eventually, fit, has_news, python, script, windows

from lightning_prof import Capture, ProfilerCallback, SimpleProfiler
from lightning_prof.capture import config_watcher, parsing
from lightning_prof.capture.spec import CaptureError

CLEAN = "captures:\n  - tool: torch\n    start: 1000\n    ranks: [0, 1]\n    options:\n      with_stack: true\n"
JSON = '{\n\t"captures":[{"tool":"torch","start":1e3,"steps":null,"ranks":[0,1],"options":{"with_stack":true}}]\n}'


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        JSON.encode(),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.upper().encode(),
        CLEAN.replace("1000", '" 1000 "').replace("true", "'Yes'").replace("[0, 1]", "0, 1").encode(),
        CLEAN.replace("1000", "1e3\t# réglé\n    steps:\n    loop: ''").encode(),
        CLEAN.replace("1000", "1000.0").replace("with_stack", "with-stack").replace(": ", ":\t").encode(),
    ],
)
def test_files_as_people_save_them(data):
    assert parsing.parse(data, "a.yaml") == [Capture("torch", start=1000, ranks=[0, 1], options={"with_stack": True})]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("start", "strat"), "line 3: .*Did you mean 'start'"),
        (CLEAN.replace("1000", "1,000"), "line 3: start must be a plain number"),
        (CLEAN.replace("1000", "1.000"), "line 3: start must be a plain number"),
        (CLEAN.replace("1000", "-4"), "line 3: start must be 0 or more"),
        (CLEAN.replace("torch", "trch"), "line 2: .*Did you mean 'torch'"),
        (CLEAN + "    start: 5\n", "line 7: start is given twice"),
        (CLEAN.replace("with_stack", "on_trace_ready"), "line 6: Unknown option"),
        (CLEAN.replace("captures", "capture"), "line 1: .*Did you mean 'captures'"),
        (CLEAN.replace("[0, 1]", "[0, 1"), "not valid YAML"),
        ("captures: !!python/object/apply:os.mkdir [made]", "tag .* is not allowed"),
        ("captures: [{start: 1}]", "needs a tool"),
        ("captures: &a [*a]", "expected lines"),
        ("[" * 60_000, "nest"),
        ("[" * 9 + "]" * 9, "nested deeper"),
        ("#" * 70_000, "larger than the limit"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_bad_file_raises_at_construction_with_its_line(text, message):
    Path("bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"bad.yaml.*{message}"):
        SimpleProfiler(config="bad.yaml")
    assert os.listdir() == ["bad.yaml"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (f"# réglé\n{CLEAN}".encode("cp1252"), "a byte that is not UTF-8, at position 3. Save it as UTF-8"),
        (CLEAN.encode("utf-16-be"), "a control character, at position 0. Save it as UTF-8"),
        (CLEAN.encode() + b"\x1a", "a control character"),
        (CLEAN.replace("start: ", "start:\xa0").encode(), "Line 3 has a no-break space"),
        (CLEAN.replace("    start", "\tstart").encode(), "Line 3 is indented with a tab"),
        (f"```yaml\n{CLEAN}```".encode(), "Line 1 is a Markdown fence"),
        (("// what to trace\n" + JSON).encode(), "Line 1 is a // comment"),
        (JSON.replace("\n", "\n\t// here\n", 1).encode(), "Line 2 is a // comment"),
    ],
)
def test_a_file_that_is_not_yaml_gets_a_message_with_the_cause(data, message):
    with pytest.raises(CaptureError, match=f"^a.yaml.*{message}"):
        parsing.parse(data, "a.yaml")


@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 9),
    st.binary(max_size=6) | st.text("[]{}:-&*!?'\"\n\t 0e.", max_size=6).map(str.encode),
)
def test_any_edit_gives_captures_or_a_clear_error(at, cut, inserted):
    try:
        found = parsing.parse(CLEAN[:at].encode() + inserted + CLEAN[at + cut :].encode(), "a.yaml")
    except CaptureError as error:
        assert str(error).startswith("a.yaml")
    else:
        assert all(isinstance(capture, Capture) for capture in found or [])


def test_the_variable_and_the_callback_name_a_file(monkeypatch):
    Path("a.json").write_text('{"captures": [{"tool": "sample", "start": 1, "steps": 2}]}')
    fit(None, callbacks=[callback := ProfilerCallback(config="a.json")])
    monkeypatch.setenv("LIGHTNING_PROF_CONFIG", "a.json")
    fit(profiler := SimpleProfiler())
    assert windows(profiler.run) == windows(callback.profiler.run) == [("train", 1, 2)]
    monkeypatch.setenv("LIGHTNING_PROF_CONFIG", "absent.json")
    with pytest.raises(ValueError, match=r"absent\.json"):
        fit(SimpleProfiler())


@pytest.mark.parametrize("text", ["captures: [{tool: xla}, {tool: nvtx}]", "captures: ["])
def test_an_edit_never_ends_a_later_stage(text):
    Path("a.yaml").write_text("captures: []")
    fit(profiler := SimpleProfiler(config="a.yaml"))
    Path("a.yaml").write_text(text)
    with pytest.warns(UserWarning, match=r"a\.yaml"):
        assert fit(profiler).seen["train"] == 6


def test_changes_in_mid_run(monkeypatch, recwarn):
    monkeypatch.setattr(config_watcher, "POLL_S", 0.05)
    file = Path("live.yaml")
    first = "captures:\n- {tool: sample, start: 1, steps: 1}\n"
    second = first + "- {tool: python, start: 8, steps: 1}\n- {tool: python, steps: 1}\n"
    file.write_text(first + "- {tool: torch, start: 7}\n")

    def work(loop, index):
        if index in (3, 4, 5):
            file.write_text(text := {3: second, 4: "captures: [{tool: ", 5: ""}[index])
            eventually(lambda: profiler._config_files[0].content == text.encode() and (index > 3 or has_news(profiler)))
        elif index == 6:
            file.unlink()
            time.sleep(0.3)

    fit(profiler := SimpleProfiler(config=file), doing(work), batches=10)
    assert windows(profiler.run) == [("train", 1, 1), ("train", 4, 1), ("train", 8, 1)]
    assert ["live.yaml, line 1" in str(each.message) for each in recwarn if "lightning_prof:" in str(each.message)] == [
        True
    ]


@pytest.mark.parametrize("spoil", [lambda file: file.write_text("captures: [{tool: troch}]"), Path.unlink])
@pytest.mark.parametrize("way", ["argument", "callback", "variable"])
def test_a_typo_saved_before_the_next_trainer_costs_a_warning(spoil, way, monkeypatch):
    def run():
        if way == "callback":
            fit(None, callbacks=[callback := ProfilerCallback(config="a.yaml")])
            return callback.profiler.run
        fit(profiler := SimpleProfiler(config="a.yaml" if way == "argument" else None))
        return profiler.run

    if way == "variable":
        monkeypatch.setenv("LIGHTNING_PROF_CONFIG", "a.yaml")
    Path("a.yaml").write_text("captures: [{tool: sample, start: 1, steps: 1}]")
    run()
    spoil(Path("a.yaml"))
    with pytest.warns(UserWarning, match="The last good captures stay"):
        assert windows(run()) == [("train", 1, 1)]


def test_ranks_stop_together_whatever_happens_to_a_stop_in_the_file():
    """Each rank has a file of its own, which stands for seeing one file at different times."""
    body = """
        from lightning_prof.capture import config_watcher
        config_watcher.POLL_S = 0.2
        rank = int(os.environ.get("LOCAL_RANK", 0))
        file = Path(f"rank{rank}.yaml")
        file.write_text("captures: [{tool: sample, start: %d, steps: 2, stop_after: true}]" % (4 + 3 * rank))

        def work(loop, index):
            if (rank, index) == (0, 1):
                file.write_text("captures: []")
                eventually(lambda: has_news(profiler))

        model = fit(profiler := SimpleProfiler(config=file), doing(work), batches=40, strategy="ddp", devices=2)
        Path(f"steps{rank}").write_text(str(model.seen["train"]))
    """
    assert "stays in force" in python(script(body)).stderr
    assert [Path(f"steps{rank}").read_text() for rank in (0, 1)] == ["6", "6"]


def test_on_one_rank_a_stop_can_be_taken_out_and_another_still_holds(monkeypatch):
    monkeypatch.setattr(config_watcher, "POLL_S", 0.2)
    stops = [f"- {{tool: sample, start: {start}, steps: 1, stop_after: true}}\n" for start in (3, 6)]
    Path("a.yaml").write_text("".join(stops))

    def work(loop, index):
        if index == 1:
            Path("a.yaml").write_text(stops[1])
            eventually(lambda: has_news(profiler))

    profiler = SimpleProfiler(config="a.yaml")
    assert fit(profiler, doing(work), batches=20).seen["train"] == 7


def test_a_typo_ends_no_later_stage_of_a_job_whose_stages_run_in_forked_processes():
    body = """
        def spoil(loop, index):
            Path(name).write_text("captures: [{tool: troch}]")

        options = {"strategy": "ddp_fork", "devices": 2}
        for name in ("argument.yaml", "variable.yaml"):
            Path(name).write_text("captures: []")
            os.environ["LIGHTNING_PROF_CONFIG"] = name
            for _ in range(2):
                fit(SimpleProfiler(config=name if name == "argument.yaml" else None), doing(spoil), **options)
    """
    assert "The last good captures stay" in python(script(body)).stderr
