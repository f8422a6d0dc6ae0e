"""A later Lightning may add arguments to its private methods, or drop them. The job must train all the same."""

import ast
import importlib
import re
import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
from toys import environment, fit, python, script, trainer

from lightning_prof import SimpleProfiler, load
from lightning_prof.hosts.lightning import private_names

BODY = """
    assert "changed" in pl.__file__

    def outcome(profiler):
        job, model = trainer(profiler, enable_checkpointing=True), Toy()
        job.fit(model, loader(4), loader(2))
        job.predict(model, loader(2))
        try:
            trainer(profiler).test(doing(lambda *_: 1 / 0), loader(2))
        except ZeroDivisionError:
            return weights(model)

    assert outcome(SimpleProfiler(captures=[Capture("torch", start=1)])) == outcome(None) is not None
"""
METHODS = ["_run_stage", "_interrupt", "_call_teardown_hook", "on_batch_start", "setup_data", "on_run_start", "advance"]
METHODS += ["_on_before_fetch", "_on_after_fetch", "_evaluation_step", "_predict_step", "on_run_end"]
ATTRIBUTES = ["_combined_loader", "_batches_that_stepped", "should_update_logs", "_checkpoint_io"]


def run_with(change):
    """On a copy of the installed Lightning, with its source changed."""
    copy = Path("changed/pytorch_lightning")
    shutil.copytree(Path(pl.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    for file in copy.rglob("*.py"):
        file.write_text(change(file.read_text(encoding="utf-8")), encoding="utf-8")
    done = python(script(BODY), PYTHONPATH=f"changed:{environment()['PYTHONPATH']}")
    runs = {run.stage: run for run in map(load, Path("profile").iterdir())}
    assert {stage: run.lead.status for stage, run in runs.items()} == {
        "fit": "finished",
        "predict": "finished",
        "test": "failed",
    }
    return re.findall("lightning_prof: (.*)", done.stderr), runs["fit"]


def with_new_argument(source):
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name in METHODS:
            node.args.kwonlyargs.append(ast.arg("new"))
            node.args.kw_defaults.append(ast.Constant(None))
        elif isinstance(node, ast.Call):
            name = getattr(node.func, "attr", getattr(node.func, "id", None))
            if name in (*METHODS, "_start_profiler", "_stop_profiler"):
                node.keywords.append(ast.keyword("new", ast.Constant(1)))
        elif isinstance(node, ast.Lambda) and not node.args.args:  # a fetcher's default for those two
            node.args.kwarg = node.args.kwarg or ast.arg("_")
    return ast.unparse(tree)


def test_with_new_arguments_the_account_is_whole():
    warned, run = run_with(with_new_argument)
    assert (warned, run.lead.count("train"), run.lead.count("validate")) == ([], 4, 2)
    assert run.to_dict()["steps"]["train"]["samples"] == 16


@pytest.mark.parametrize(
    ("gone", "steps"),
    [
        (["advance", "_evaluation_step", "_call_teardown_hook", *ATTRIBUTES], 0),
        (["_interrupt", "_on_before_fetch", "_on_after_fetch", "on_run_start", "on_run_end", "setup_data"], 4),
        (["_run_stage", "_predict_step"], 4),
    ],
)
def test_names_that_are_gone_cost_one_warning_and_only_what_rested_on_them(gone, steps):
    warned, run = run_with(lambda source: re.sub(rf"\b({'|'.join(gone)})\b", r"\1_v3", source))
    assert len(set(warned)) == 1
    assert "This Lightning has no" in warned[0]
    assert run.lead.count("train") == steps
    assert ("No step was measured" in run.summary()) == (not steps)


def test_the_installed_lightning_has_every_name_that_we_use():
    assert private_names.Internals(trainer()).missing() == []
    assert private_names.Internals(trainer(strategy="ddp_spawn")).has(private_names.SPAWNED_FUNCTION)
    assert hasattr(pl.utilities.exceptions, private_names.TUNER_EXIT)
    saver = pl.callbacks.ModelCheckpoint()
    assert all(hasattr(saver, value) for name, value in vars(private_names).items() if name.startswith("SAVES_EVERY"))


def test_a_name_of_the_compilers_that_is_gone_is_told_of(monkeypatch):
    monkeypatch.delattr(importlib.import_module("torch._dynamo.utils"), "guard_failures")
    with pytest.warns(UserWarning, match="This torch has no torch._dynamo.utils.guard_failures"):
        assert fit(SimpleProfiler()).seen["train"] == 6
