"""Real hangs of two ranks. The backend's time-out ends each, long before `hang_after_s`."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
import torch
from toys import environment, eventually, script

from lightning_prof import load

JOB = """
    import datetime, threading

    class Shard(torch.utils.data.IterableDataset):
        def __init__(self, lengths, stuck_at=None):
            self.rank = int(os.environ.get("LOCAL_RANK", 0))
            self.length, self.stuck_at = lengths[self.rank], stuck_at

        def __iter__(self):
            for index in range(self.length):
                if (self.rank, index) == self.stuck_at:
                    threading.Event().wait()  # the line
                yield torch.ones(4, 8)

    class Impatient(pl.strategies.DDPStrategy):
        def setup_distributed(self):  # the time-out holds for this too, and the second rank starts seconds later
            open(f"{self.local_rank}.ready", "w").close()
            eventually(lambda: os.path.exists(f"{1 - self.local_rank}.ready"))
            super().setup_distributed()

    def train(work=lambda model, loop, index: None, train=Shard([8, 8]), workers=0, val=Shard([3, 3]), **options):
        model = Toy()
        model.work = lambda loop, index: work(model, loop, index)
        strategy = Impatient(timeout=datetime.timedelta(seconds=10))
        job = trainer(SimpleProfiler(), strategy=strategy, devices=2, **options)
        job.fit(model, DataLoader(train, None, num_workers=workers), DataLoader(val, None))
"""
HAS_RECORDER = hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json") and torch.__version__ >= "2.10"


def finding_of(body, is_ready=lambda finding: True):
    job = subprocess.Popen([sys.executable, script(body, JOB)], env=environment(), start_new_session=True)
    try:
        job.wait(200)
        return eventually(lambda: next(filter(is_ready, load(".").to_dict()["findings"]), None), 20)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)


def test_uneven_batches_when_one_rank_has_finished():
    finding = finding_of("train(train=Shard([8, 11]), max_epochs=2, limit_val_batches=0)")
    assert (finding["kind"], finding["culprit"]) == ("hang", "Shard")
    assert "a train pass of rank 0 had 8, and rank 1 has more batches (11)" in finding["evidence"]
    assert "Rank 1 waits in train step 16 (epoch 1, 17 train batches seen)" in finding["evidence"]
    assert "limit_train_batches=8" in finding["advice"]
    assert "distributed_c10d" not in str(finding)


def test_a_metric_on_one_rank():
    body = """
        def work(model, loop, index):
            if (model.global_rank, loop, index) == (0, "train", 5):
                model.log("rare", 1.0, sync_dist=True)  # the line

        train(work)
    """
    finding = finding_of(body)
    assert (finding["culprit"], finding["rank"], finding["stack"][0]["source"][-8:]) == ("rare", 0, "the line")
    assert [each["kind"] for each in load(".").to_dict()["findings"]] == ["hang"]  # its wait is no cost of talking
    assert "in Toy.training_step, at job.py:" in finding["evidence"]
    assert not HAS_RECORDER or all(words in finding["evidence"] for words in ("for barrier #", "for all_reduce #"))


def test_a_checkpoint_on_one_rank_among_harmless_differences():
    body = """
        class Saving(pl.Callback):
            def on_train_epoch_end(self, job, model):
                if job.is_global_zero:
                    job.save_checkpoint("a.ckpt")  # the line

        def work(model, loop, index):
            if model.global_rank == 0:
                model.log("lr", 0.1, rank_zero_only=True, sync_dist=True)

        train(work, val=Shard([3, 4]), callbacks=[Saving()], max_epochs=2)
    """
    finding = finding_of(body)
    assert "Only rank 0 saves a checkpoint" in finding["evidence"]
    assert finding["stack"][0]["source"].endswith("the line")


def test_a_stuck_worker_with_its_stack():
    finding = finding_of("train(train=Shard([8, 8], stuck_at=(1, 5)), workers=1)", lambda each: each["stack"])
    assert (finding["rank"], finding["stack"][0]["source"][-8:]) == (1, "the line")
    assert "DataLoader worker 0" in finding["evidence"]


@pytest.mark.parametrize(
    ("end", "words"), [("1 / 0", "failed first, with ZeroDivisionError"), ("os.kill(os.getpid(), 9)", "died")]
)
def test_a_rank_that_ends_alone(end, words):
    body = f"""
        def work(model, loop, index):
            if (model.global_rank, index) == (1, 5):
                eventually(lambda: len(load(".").ranks) == 2)
                {end}

        train(work)
    """
    finding = finding_of(body)
    assert (finding["kind"], finding["rank"], words in finding["evidence"]) == ("hang", 1, True)
