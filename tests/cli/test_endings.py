"""A plain loop under `run` ends as it does by itself, and its report says how."""

import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from toys import environment, python

from lightning_prof import load

RUN = ("-m", "lightning_prof", "run")
LOOP = """
import multiprocessing, os, signal, sys, time, torch
def train(ending):
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.randn(400, 8), batch_size=4)):
        model(batch).pow(2).mean().backward()
        optimizer.step()
        if step == 20:
            ending()
def fail():
    raise ValueError("diverged")
"""
AS_HYDRA = "try:\n    train(fail)\nexcept Exception:\n    sys.exit(1)"
IN_A_CHILD = "child = multiprocessing.get_context('fork').Process(target=train, args=[fail])\nchild.start()"


@pytest.mark.parametrize(
    ("code", "exit_status", "status", "error"),
    [
        ("train(lambda: sys.exit('diverged'))", 1, "failed", "SystemExit: diverged"),
        ("train(int)\nraise SystemExit(3)", 3, "failed", "SystemExit: 3"),
        (AS_HYDRA, 1, "failed", "ValueError: diverged"),
        (IN_A_CHILD, 0, "failed", "SystemExit: 1"),
        ("train(sys.exit)", 0, "finished", None),
        ("try:\n    train(lambda: sys.exit(1))\nexcept SystemExit as error:\n    error.code", 0, "finished", None),
        (
            "signal.signal(15, lambda *_: sys.exit(0))\ntrain(lambda: signal.raise_signal(15))",
            0,
            "interrupted",
            "SystemExit: 0",
        ),
    ],
    ids=["exit", "raise", "Hydra", "child", "regular", "caught", "handler"],
)
def test_the_status_follows_the_exit(code, exit_status, status, error):
    Path("train.py").write_text(LOOP + code)
    python(*RUN, "train.py", status=exit_status)
    report = load(".").to_dict()
    assert (report["status"], report["error"]) == (status, error)


def terminated(ending, before=""):
    """It gets SIGTERM once it has printed a line."""
    body = textwrap.indent(textwrap.dedent(ending), "    ")
    Path("train.py").write_text(f"{LOOP}{before}\ndef ending():\n{body}\ntrain(ending)\nprint('trained on')")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *RUN, "train.py"], env=environment(), **pipes) as job:
        try:
            first = job.stdout.readline()
            job.terminate()
            rest, said = job.communicate(timeout=60)
        finally:
            job.kill()
    return job.returncode, first + rest, said


@pytest.mark.parametrize("before", ["", "signal.signal(15, signal.signal(15, signal.SIG_IGN)); "])
def test_sigterm_gives_the_report_and_all_steps(before):
    status, printed, said = terminated(before + "print(repr(signal.getsignal(15)), flush=True); time.sleep(60)")
    assert (status, printed) == (-signal.SIGTERM, "<Handlers.SIG_DFL: 0>\n")
    assert "Profiler Report" in said
    report = load(".").to_dict()
    assert (report["status"], report["error"], report["steps"]["train"]["count"]) == ("interrupted", "SIGTERM", 20)


def test_a_script_that_ends_just_after_sigterm_still_dies_of_it():
    Path("train.py").write_text(f"{LOOP}train(int)\nos.kill(os.getpid(), 15)")
    python(*RUN, "train.py", status=-signal.SIGTERM)


def test_sigterm_ends_a_job_that_keeps_the_interpreter_lock():
    ending = "import ctypes; ctypes.PyDLL(None).system(b'echo stuck; exec sleep 30 >&- 2>&-')"
    assert terminated(ending)[:2] == (-signal.SIGTERM, "stuck\n")


@pytest.mark.parametrize("is_late", [False, True])
def test_the_jobs_own_handler_stays(is_late):
    install = "signal.signal(15, lambda *_: calls.append(1))"
    ending = f"{install * is_late}\nprint('waiting', flush=True)\nwhile not calls: time.sleep(0.01)"
    assert terminated(ending, f"calls = []\n{install * (not is_late)}")[:2] == (0, "waiting\ntrained on\n")
    assert load(".").complete


def test_a_child_that_is_terminated_at_once_does_not_end_the_job():
    code = """
def spawn():
    for _ in range(30):
        if not (child := os.fork()):
            time.sleep(60)
        os.kill(child, 15)
        assert os.waitpid(child, 0)[1] == 15
train(spawn)
"""
    Path("train.py").write_text(LOOP + code)
    python(*RUN, "train.py")
    assert load(".").complete


def test_sigterm_reads_no_running_stack_and_finds_its_way_past_open_files():
    busy = """
import threading
files = [open(os.devnull) for _ in range(40)]
def deep(depth):
    return sum(map(deep, [depth - 1])) if depth else 0
def spin():
    while True:
        sorted([1, 2], key=deep)
"""
    ending = "threading.Thread(target=spin, daemon=True).start(); print(flush=True); time.sleep(60)"
    assert terminated(ending, busy)[0] == -signal.SIGTERM
    assert load(".").to_dict()["error"] == "SIGTERM"


def test_sigterm_writes_to_no_file_of_the_job():
    takes_ours = "os.dup2(os.open('mine', os.O_WRONLY | os.O_CREAT), 15)"
    assert terminated("print(flush=True); time.sleep(60)", takes_ours)[0] == -signal.SIGTERM
    assert Path("mine").read_bytes() == b""
