"""`tune` and `run --apply` on real scripts, in real processes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from toys import environment, eventually, python, script

from lightning_prof import load
from lightning_prof.cli import launch
from lightning_prof.cli.main import main
from lightning_prof.tuning import options as settings_file
from lightning_prof.tuning.options import Options
from lightning_prof.tuning.processes import run_trial

SLOW_DISK = """
class SlowDisk(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.full((8,), index / 400)


class Writing(Toy):
    def on_train_start(self):
        assert isinstance(self.logger, pl.loggers.CSVLogger)
        self.logger.experiment.log_hparams({"from": "the model"})
        torch.save(self.state_dict(), "best.pt")
        self.trainer.save_checkpoint("first.ckpt")
        assert os.path.exists("first.ckpt")

    def configure_callbacks(self):
        return History()


class History(pl.Callback):
    def setup(self, trainer, pl_module, stage):
        Path("history.csv").write_text("")
"""
ORDINARY = """
checkpoints = pl.callbacks.ModelCheckpoint("checkpoints", every_n_train_steps=1)
its = trainer(logger=pl.loggers.CSVLogger("logs"), enable_checkpointing=True, callbacks=[checkpoints])
its.logger.log_hyperparams({"size": sys.argv[1]})
its.fit(Writing(), DataLoader(SlowDisk(), int(sys.argv[1]), shuffle=True))
Path("done").touch()
"""
# The settings of a trial decide how it ends.
FAILING = """
def work(loop, index):
    threads = torch.get_num_threads()
    if threads == 2:
        torch.empty(2**60, dtype=torch.uint8)
    if threads == 3:
        os.kill(os.getpid(), 9)
    if threads == 4:
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(900)"], start_new_session=True)
        os.system(f"echo {os.getpid()} {child.pid} > pids.new; mv pids.new pids")
        time.sleep(900)
    time.sleep(0.01)

try:
    trainer(detect_anomaly=True).fit(doing(work), loader(500))
finally:
    os.system("touch after")
"""


def trial(name, options=None, limit_s=300):
    hooked = environment(
        PYTHONPATH=os.pathsep.join([launch.hooked_environment()["PYTHONPATH"], environment()["PYTHONPATH"]])
    )
    return run_trial([name], hooked, 0.3, options or Options(), limit_s)


def files():
    return {str(each) for each in Path().rglob("*") if "__pycache__" not in each.parts}


def have_ended(pids):
    return not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE for pid in pids)


def test_it_finds_workers_touches_nothing_and_its_file_applies():
    name = script(ORDINARY, SLOW_DISK)
    Path("best.pt").write_text("mine")
    arguments = ["-m", "lightning_prof", "tune", "--json", "--effect", "none", "--budget", "10m", name, "4"]
    with subprocess.Popen(
        [sys.executable, *arguments], env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as tuning:
        said = []
        while not said or not said[-1].startswith("Run 4"):
            said.append(tuning.stderr.readline())
            assert said[-1], said
        tuning.send_signal(signal.SIGINT)
        result = json.loads(tuning.stdout.read())
    assert tuning.returncode in (0, 130)
    assert "own code before fit runs each time" in said[0]
    first = result["trials"][0]
    assert first["change"].startswith("num_workers=")
    assert (first["kept"], first["effect"], first["loss_difference"]) == (True, "none", 0)
    assert 1 < first["low"] < first["speed_up"] < first["high"]
    assert (result["batches"], result["baseline_runs"] > 1) == (100, True)
    assert files() == {name, "best.pt", "tuned.yaml"}
    assert Path("best.pt").read_text() == "mine"

    workers = settings_file.read("tuned.yaml").num_workers
    done = python("-m", "lightning_prof", "run", "--apply", "tuned.yaml", name, "4")
    assert f"Applying tuned.yaml to the fit: num_workers={workers}" in done.stderr
    assert load("logs").lead.settings.loaders["train"][0].num_workers == workers
    assert {"done", "first.ckpt", "checkpoints"} <= files()


@pytest.mark.parametrize(
    ("threads", "reason"), [(2, "out of memory: RuntimeError"), (3, "killed, most likely for lack of memory")]
)
def test_a_trial_that_dies_is_a_result(threads, reason):
    assert trial(script(FAILING), Options(threads=threads)).reason.startswith(reason)
    assert not Path("after").exists()


def test_a_trial_that_hangs_is_ended():
    outcome = run_trial(
        ["-c", "import time; print('waiting', flush=True); time.sleep(900)"], os.environ, 1, Options(), 1
    )
    assert outcome.is_timeout
    assert outcome.reason == "hung or far slower: no result after 1.00 s"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_command(number):
    name = script(FAILING, "torch.set_num_threads(4)")
    with subprocess.Popen([sys.executable, "-m", "lightning_prof", "tune", name], env=environment()) as tuning:
        eventually(Path("pids").exists)
        tuning.send_signal(number)
    pids = list(map(int, Path("pids").read_text().split()))
    assert eventually(lambda: have_ended(pids))
    assert files() == {name, "pids"}


@pytest.mark.parametrize("start", ["popen", "spawn"])
def test_a_trial_with_two_ranks(start):
    body = f"""
    strategy = pl.strategies.DDPStrategy(start_method="{start}", find_unused_parameters=True)
    its = trainer(devices=2, strategy=strategy, logger=True, max_epochs=10_000)
    its.fit(Checking(), loader(40), loader(8))
    """
    preamble = """
    class Checking(Toy):
        def on_train_start(self):
            assert self.trainer.model.gradient_as_bucket_view
            os.system(f"echo {os.getpid()} >> pids")
    """
    semaphores = set(Path("/dev/shm").glob("sem.mp-*"))
    outcome = trial(script(body, preamble), Options(threads=1, gradient_as_bucket_view=True))
    assert eventually(lambda: set(Path("/dev/shm").glob("sem.mp-*")) <= semaphores)
    assert outcome.batches == 200_000, outcome
    assert outcome.lines == (
        "torch.set_num_threads(1)  # in the model's setup()",
        "Trainer(..., strategy=DDPStrategy(..., gradient_as_bucket_view=True))",
    )
    assert Options(find_unused_parameters=False) in [each.options for each in outcome.proposals]
    pids = list(map(int, Path("pids").read_text().split()))
    assert len(pids) == 2
    assert have_ended(pids)
    assert files() == {"job.py", "pids"}


def test_a_search_of_lightnings_and_a_validation_before_the_fit_run_as_they_are():
    body = """
    model = Toy()
    model.lr = 0.1
    its = trainer(max_epochs=-1, max_steps=50_000, accumulate_grad_batches=2, logger=True)
    its.validate(model, loader(2))
    pl.tuner.Tuner(its).lr_find(model, loader(40), num_training=15)
    its.fit(model, loader(40))
    """
    outcome = trial(script(body))
    assert outcome.batches == 100_000, outcome
    assert Options(batch_size=8, accumulate_grad_batches=1) in [each.options for each in outcome.proposals]
    assert files() == {"job.py"}


def test_a_script_that_fails_or_fits_nothing_is_a_clear_error(capsys):
    Path("empty.py").write_text("print('no \\x1b[31mfit here')")
    assert main(["tune", "empty.py"]) == 2
    assert "the script ended without training. Its output ends:\nno \\x1b[31mfit here" in capsys.readouterr().err
    assert files() == {"empty.py"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune"], "Name a script, or a module with -m: lightning-prof tune"),
        (["tune", "--out", "job.py", "job.py"], "job.py was not written by tune, so it is not overwritten"),
        (["tune", "--out", "gone/tuned.yaml", "job.py"], "Cannot write gone/tuned.yaml"),
        (["run", "--apply", "job.py", "job.py"], "job.py, line 1: expected lines of the form"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(arguments, message, capsys):
    Path("job.py").write_text("open('ran', 'w')")
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert files() == {"job.py"}


def test_a_setting_that_does_not_fit_ends_only_a_job_that_has_not_trained():
    Path("tuned.yaml").write_text("batch_size: 8\naccumulate_grad_batches: 1\n")
    name = script("for together in sys.argv[1:]: print(fit(None, accumulate_grad_batches=int(together)).seen['train'])")
    apply = ["-m", "lightning_prof", "run", "--apply", "tuned.yaml", name]
    refused = python(*apply, "1", status=2)
    assert "does not fit this script, because the script's effective batch is 4" in refused.stderr.splitlines()[-1]
    assert not refused.stdout
    later = python(*apply, "2", "1")
    assert later.stdout.split() == ["3", "6"]
    assert "Training goes on without it." in later.stderr
