"""Real gloo processes on 127.0.0.1."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toys import actions, environment, free_port, python, script

from lightning_prof import load

LATE = """
class Late(Toy):
    def work(self, loop, index):
        time.sleep(0.1 * self.global_rank)
        self.log("synced", 1.0, sync_dist=loop != "train")
"""


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_two_ranks_make_one_run_and_the_late_one_is_named(strategy):
    body = f"""
        profiler = SimpleProfiler(filename="report", captures=[Capture("torch", start=2, steps=1, ranks=[1])])
        model = fit(profiler, Late(), batches=40, val=2, strategy="{strategy}", devices=2)
        if model.global_rank == 0:
            print(json.dumps(profiler.run.to_dict()))
    """
    data = json.loads(python(script(body, LATE)).stdout.splitlines()[-1])
    assert data == load(".").to_dict()
    assert (data["complete"], data["world_size"], data["notes"]) == (True, 2, [])
    assert [(each["kind"], each["rank"], each["culprit"]) for each in data["findings"]] == [
        ("straggler", 1, "Late.training_step")
    ]
    assert data["phases"]["communication"] > 1.5 > data["phases"]["backward"]
    assert {"[Communication]gradient_sync", "[Communication]reduce", "[Communication]barrier"} <= actions(
        load(".")
    ).keys()
    assert [each["rank"] for each in data["captures"]] == [1]
    assert "gloo:all_reduce" in load(".").summary()
    assert "Rank 1 on" in Path("fit-report-0.txt").read_text()
    assert "rank 1 of 2" in Path("fit-report-1.txt").read_text()


def test_gradients_and_a_users_comm_hook_are_untouched():
    preamble = """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        def doubling(state, bucket):
            bucket.buffer().mul_(2)
            return allreduce_hook(state, bucket)

        class Hooked(Toy):
            def on_train_start(self):
                self.trainer.strategy.model.register_comm_hook(None, doubling)

        def net():
            torch.manual_seed(0)
            return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    """
    body = """
        options = {"strategy": "ddp", "devices": 2, "accumulate_grad_batches": 2, "batches": 8}
        profiled, plain = (fit(profiler, Hooked(net()), **options) for profiler in (SimpleProfiler(), None))
        unhooked = fit(None, Toy(net()), **options)
        assert weights(profiled) == weights(plain) != weights(unhooked)
    """
    python(script(body, preamble))
    assert "[Communication]buffer_sync" in actions(load("."))


def test_the_parent_has_the_run_when_a_spawned_child_raises():
    preamble = """
        class Failing(Toy):
            def work(self, loop, index):
                assert (self.global_rank, index) != (1, 3), "planted"
    """
    body = """
        try:
            fit(profiler := SimpleProfiler(), Failing(), batches=20, strategy="ddp_spawn", devices=2)
        except Exception:
            print(profiler.summary())
    """
    assert "Ranks" in python(script(body, preamble)).stdout
    assert "planted" in load(".").ranks[1].state.error


def test_a_profiler_on_one_rank_hangs_nothing_and_the_other_is_named():
    body = """
        callbacks = [] if os.environ.get("LOCAL_RANK") == "1" else [ProfilerCallback()]
        fit(None, strategy="ddp", devices=2, callbacks=callbacks)
    """
    assert "Missing: rank 1 of 2" in python(script(body)).stderr


def test_a_hang_names_the_rank_that_never_arrived_and_survives_a_kill():
    preamble = """
        class Stuck(Toy):
            def work(self, loop, index):
                if (self.global_rank, index) == (1, 3):
                    eventually(lambda: all(part.state.hang and part.state.hang.step == 3 for part in load(".").ranks))
                    os.killpg(0, 9)
    """
    name = script('fit(SimpleProfiler(hang_after_s=2), Stuck(), batches=20, strategy="ddp", devices=2)', preamble)
    assert (
        subprocess.run([sys.executable, name], env=environment(), start_new_session=True, timeout=200).returncode == -9
    )
    finding = load(".").to_dict()["findings"][0]
    assert (finding["kind"], finding["rank"], finding["culprit"]) == ("hang", 1, "Stuck.training_step")


def test_two_nodes_under_torchrun_with_a_restart_and_no_shared_disk():
    body = """
        job = trainer(SimpleProfiler(f"disk{os.environ['GROUP_RANK']}"), strategy="ddp", num_nodes=2)
        job.fit(Toy(), loader(8))
        job.test(Toy(), loader(4))
    """
    name = script(body)
    for launch in (1, 2):
        options = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        command = [sys.executable, "-m", "torch.distributed.run", *options]
        nodes = [subprocess.Popen([*command, f"--node-rank={node}", name], env=environment()) for node in (0, 1)]
        assert [node.wait(300) for node in nodes] == [0, 0]
        shutil.copytree("disk1", "disk0", dirs_exist_ok=True)
        assert [load(run).complete for run in Path("disk0/profile").iterdir()] == [True] * 2 * launch


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch shards only on a GPU")
def test_fsdp_as_far_as_it_runs_on_a_cpu():
    body = """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("gloo")
        net = fully_shard(Toy().net, mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        with SimpleProfiler() as profiler:
            for batch in profiler.iterate(loader(5)):
                net(batch).sum().backward()
                optimizer.step()
        torch.distributed.destroy_process_group()
    """
    python(
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        script(body),
    )
    assert load(".").complete
    assert actions(load("."))["[Communication]gradient_sync"]["count"] == 5
