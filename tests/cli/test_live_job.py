"""Against real training processes."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

from toys import ROOT, environment, eventually, python, script, traced, windows

from lightning_prof import load
from lightning_prof.cli.main import main

ENDLESS = "fit(SimpleProfiler(filename='report'), doing(lambda *_: time.sleep(0.02)), 50, max_epochs=-1, {})"
UNMODIFIED = """
import sys, pytorch_lightning as pl
from toys import Toy, loader, trainer

class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(8)

trainer(**({"strategy": "ddp", "devices": 2} if "--ddp" in sys.argv else {"profiler": "simple"})).fit(Toy(), Data())
print(__name__, sys.argv[1:])
sys.exit(0 if "--ddp" in sys.argv else 7)
"""


@contextlib.contextmanager
def running(*arguments, ranks=1):
    with subprocess.Popen(
        [sys.executable, *arguments], env=environment(CUDA_VISIBLE_DEVICES=""), start_new_session=True
    ) as job:
        try:
            eventually(lambda: sum(part.count("train") > 0 for part in load(".").ranks) == ranks, 200)
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def test_report_capture_and_watch_until_sigterm(capsys):
    with running(script(ENDLESS.format(""))) as job:
        main(["report", "."])
        assert "still running" in capsys.readouterr().out
        assert main(["capture", ".", "--tool", "torch", "--steps", "2", "--option", "with_flops=yes"]) == 0
        out = capsys.readouterr().out
        assert "FLOPs" in out
        assert len(traced(out.split("File: ")[1].strip())) == 2
        assert main(["capture", ".", "--tool", "nvtx"]) == 2
        assert "needs CUDA" in capsys.readouterr().err
        assert main(["capture", ".", "--ranks", "3"]) == main(["capture", ".", "--loop", "test", "--timeout", "1"]) == 2

        request = {"captures": [{"tool": "torch", "options": {"on_trace_ready": "os.abort"}}]}
        Path(load(".").path, "requests", "odd.json").write_text(json.dumps(request))
        assert "Unknown option" in eventually(lambda: getattr(load(".").lead.state.requests.get("odd"), "error", None))

        command = [sys.executable, "-m", "lightning_prof", "report", ".", "--watch"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as watch:
            assert "still running" in watch.stdout.readline()
            job.terminate()
            assert "interrupted (SIGTERMException" in watch.stdout.read()
        job.wait(60)
    assert len(windows(load("."))) == 1
    assert "interrupted" in Path("fit-report.txt").read_text()


def test_a_request_reaches_all_ranks_or_those_named():
    with running(script(ENDLESS.format("strategy='ddp', devices=2")), ranks=2):
        assert (
            main(["capture", ".", "--tool", "sample"])
            == main(["capture", ".", "--tool", "python", "--ranks", "1"])
            == 0
        )
    taken = [(each["tool"], each["rank"], each["steps"]) for each in load(".").to_dict()["captures"]]
    assert sorted(taken) == [("python", 1, 3), ("sample", 0, 3), ("sample", 1, 3)]


def test_a_run_opens_after_kill_9_at_50_random_moments():
    """The jobs are forked from one process, so that torch is imported once, and ten of them run at a time."""
    preamble = """
        import multiprocessing
        from lightning_prof.stage import saving
        from lightning_prof.stage import stage

        def job(number):
            if number >= 10:  # most save all the time, so that the kill falls inside a write
                saving.SAVE_EVERY_S = stage.SAVE_EVERY_S = 0.03
            fit(SimpleProfiler(f"job{number}"), doing(lambda *_: time.sleep(0.05)), 50, max_epochs=-1)
    """
    delays = [sorted(random.Random(group).uniform(0, 8 if group == 0 else 1) for _ in range(10)) for group in range(5)]
    body = f"""
        for group, delays in enumerate({delays}):
            fork = multiprocessing.get_context("fork").Process
            jobs = {{number: fork(target=job, args=[number]) for number in range(10 * group, 10 * group + 10)}}
            for process in jobs.values():
                process.start()
            eventually(lambda: all(list(Path(f"job{{n}}").rglob("state.json")) for n in jobs))
            began = time.time()
            for (number, process), delay in zip(jobs.items(), delays):
                time.sleep(max(0, began + delay - time.time()))
                print(number, time.time())
                process.kill()
                process.join()
    """
    kills = [line.split() for line in python(script(body, preamble)).stdout.splitlines()]
    assert len(kills) == 50
    for number, killed_at in kills:
        run = load(f"job{number}")
        data = run.to_dict()
        assert (data["status"], data["complete"]) == ("died", False)
        assert len(run.table("steps")) == data["steps"]["train"]["count"]
        assert float(killed_at) - run.lead.state.updated_unix_ns / 1e9 < 5


def test_run_profiles_an_unmodified_script_and_keeps_its_arguments_and_status():
    Path("train.py").write_text(UNMODIFIED)
    done = python("-m", "lightning_prof", "run", "--dir", "runs", "train.py", "--dir", "-m", "a b", status=7)
    assert done.stdout == "__main__ ['--dir', '-m', 'a b']\n"
    assert "Mean duration (s)" in done.stderr  # the script's own profiler
    assert "No training" not in done.stderr
    assert "[LightningDataModule]Data.setup" in [row["name"] for row in load("runs").to_dict()["actions"]]


def test_run_follows_a_module_into_its_ddp_children():
    Path("train.py").write_text(UNMODIFIED)
    Path("captures.yaml").write_text("captures: [{tool: sample, start: 1, steps: 1}]")
    python("-m", "lightning_prof", "run", "--config", "captures.yaml", "-m", "train", "--ddp")
    assert (load(".").complete, windows(load("."))) == (True, [("train", 1, 1)] * 2)


def test_run_keeps_signals_and_the_environments_own_sitecustomize():
    Path("sitecustomize.py").write_text("print('customised')")
    Path("ends.py").write_text("import os, sys; print('torch' in sys.modules, flush=True); os.kill(os.getpid(), 15)")
    done = python(
        "-u", "-m", "lightning_prof", "run", "ends.py", status=-15, PYTHONPATH=f"{os.getcwd()}{os.pathsep}{ROOT}"
    )
    assert done.stdout.split() == ["customised", "customised", "False"]


def test_without_run_the_package_does_nothing():
    Path("train.py").write_text(UNMODIFIED.replace("sys.exit(", "sys.exit('lightning_prof' in sys.modules or "))
    python("train.py", status=7)
    assert not Path("profile").exists()
