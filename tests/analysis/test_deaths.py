"""Ends that need a GPU, many ranks or a cgroup, from records as the probes would store them."""

import pytest
from synthetic import BACKWARD, FORWARD, Script, together

from lightning_prof.probes.hangs import flight_recorder
from lightning_prof.store.state import (
    Activations,
    BatchTensor,
    Collective,
    Footprint,
    MemoryLimit,
    ModelFacts,
    OptimizerFacts,
    OutOfMemoryEvent,
    SavedActivations,
    StackSnapshot,
    WorkerMemory,
)

GB = 10**9
SYNC = "[Communication]gradient_sync"


def standing(actions=(BACKWARD, SYNC), step=10, seconds=400, **more):
    fields = {"loop": "train", "in_step": True, "where": "?", "stack": [], "in_collective": False, **more}
    return StackSnapshot(step=step, actions=list(actions), duration_ns=seconds * 10**9, **fields)


def run_of(*fields, status="died", **settings):
    scripts = [Script(rank, len(fields), **settings).train(10) for rank in range(len(fields))]
    for script, its in zip(scripts, fields, strict=True):
        script.fields |= {"status": status, "updated_unix_ns": 10**18, **its}
    return together(*scripts)


def ended(*fields, **settings):
    return run_of(*fields, **settings).to_dict()["findings"]


def pending(name="all_reduce", number=90, timeout_s=600):
    return Collective(number, True, name, timeout_s=timeout_s)


def test_ranks_at_one_place_are_one_group_and_a_gpus_host_waits_anywhere():
    at_item = standing(["[Callback]TQDMProgressBar.on_train_batch_end"], collective=pending())
    stuck = standing([FORWARD], collective=Collective(89, False), own_frames=[("/a/net.py", 7, "forward")])
    (finding,) = ended(*[{"hang": stuck if rank == 37 else at_item} for rank in range(64)])
    assert (finding["rank"], finding["culprit"]) == (37, "Net.training_step")
    assert finding["points"] == [
        "Rank 37 stands in train step 10 (11 train batches seen), in Net.training_step, at net.py:7, "
        "after collective #89.",
        "Rank 0, 1, 2, 3, 4, 5 and 57 more waits in train step 10 (11 train batches seen), in "
        "TQDMProgressBar.on_train_batch_end, for all_reduce #90.",
    ]


@pytest.mark.parametrize(("seconds", "timeout_s", "is_a_hang"), [(8, 600, False), (8, 10, True), (40, 600, True)])
def test_a_job_that_was_ended_during_a_wait(seconds, timeout_s, is_a_hang):
    waiting = standing(seconds=seconds, collective=pending(timeout_s=timeout_s))
    findings = ended({"ongoing_stall": standing(["save_checkpoint"], seconds=seconds)}, {"ongoing_stall": waiting})
    assert [each["rank"] for each in findings] == [0] * is_a_hang


def test_a_running_job_that_waits_is_no_hang_before_its_time():
    run = run_of({}, {"ongoing_stall": standing(seconds=200)}, status="running")
    assert run.to_dict()["findings"] == []
    assert "Rank 1 has not moved for 200 s, in train step 10." in run.summary()
    assert "Nothing stands out" in run_of({}, {"ongoing_stall": standing(seconds=5)}, status="running").summary()


@pytest.mark.parametrize(("earlier_s", "ranks"), [(3, []), (9, [1])])
def test_a_rank_that_was_killed_before_the_others(earlier_s, ranks):
    findings = ended({"ongoing_stall": standing(seconds=6)}, {"updated_unix_ns": 10**18 - earlier_s * 10**9})
    assert [each["rank"] for each in findings] == ranks


def test_all_in_one_collective_is_the_network():
    assert "network" in ended(*[{"hang": standing(collective=pending())}] * 4)[0]["advice"]


def test_the_metric_that_only_some_have_is_named_and_not_the_one_at_which_they_wait():
    first = standing(metric="loss", synced_metrics=["f1_rare", "loss"])
    assert ended({"hang": first}, {"hang": standing(synced_metrics=["loss"])})[0]["culprit"] == "f1_rare"


@pytest.mark.parametrize(("edges", "is_uneven"), [([0, 10], True), ([0], False)])
def test_validation_within_an_epoch_is_no_end_of_its_batches(edges, is_uneven):
    behind = {"hang": standing(step=9, in_step=False), "pass_edges": {"train": edges}}
    (finding,) = ended(behind, {"hang": standing(), "pass_edges": {"train": [0]}})
    assert ("uneven" in finding["evidence"]) == is_uneven


def test_the_flight_recorders_first_open_entry_or_else_its_numbers():
    entry = {"is_p2p": False, "process_group": ["3", "tp"], "input_sizes": [[2, 3], [4]], "timeout_ms": 600_000}
    entries = [
        {**entry, "collective_seq_id": number, "retired": number < 8, "profiling_name": "nccl:all_gather"}
        for number in (7, 8, 9)
    ]
    assert flight_recorder.from_dump({"entries": entries}) == Collective(8, True, "all_gather", "3", 10, 600)
    status = {"last_enqueued_collective": "9", "last_completed_collective": "7"}
    assert flight_recorder.from_dump({"pg_status": {"0": status}}) == Collective(8, True)
    assert flight_recorder.from_dump({"pg_status": {}}) is None


def test_a_gpu_on_which_the_optimisers_state_does_not_fit():
    blocks = [SavedActivations(f"layers.{index}", GB // 2, GB // 20) for index in range(8)]
    measured = Footprint(20 * GB, 20 * GB, 20 * GB, 0, Activations(4 * GB, blocks, GB // 10, 32 * 512))
    oom_event = OutOfMemoryEvent(
        at=standing([], step=0),
        memory_limit=MemoryLimit("device", 80 * GB, 79 * GB, 68 * GB, 68 * GB),
        has_failed=True,
        requested_bytes=GB,
        phase="optimizer",
        batch=[BatchTensor("ids", [32, 512], "int64")],
        held=Footprint(20 * GB, 20 * GB, 20 * GB, 28 * GB, Activations(0)),
        unused_bytes=9 * GB,
    )
    model = ModelFacts({"float32": 5 * GB}, 5 * GB, 9, [OptimizerFacts("AdamW", False, True, True)], ["bf16"])
    fields = {"oom_event": oom_event, "footprint": measured, "model": model}
    settings = {"device": "cuda", "strategy": "DDPStrategy", "precision": "32-true", "accumulate_grad_batches": 16}
    finding = ended(fields, fields, status="failed", **settings)[0]
    assert "parameters 20.0 GB, gradients 20.0 GB, optimiser state 28.0 GB" in finding["evidence"]
    assert "expandable_segments" in finding["evidence"]
    changes = [remedy["text"] for remedy in finding["remedies"]]
    assert "ZeroRedundancyOptimizer. It frees about 20.0 GB, which fits" in changes[0]
    assert "Adafactor" in changes[1]
    assert all("too little" in change for change in changes[2:])


@pytest.mark.parametrize(
    ("limit", "used_gb", "rising_gb", "is_memory"),
    [("cgroup", 15, 0, True), ("cgroup", 13, 0, False), ("cgroup", 13, 4, True), ("machine", 15, 0, False)],
)
def test_a_kill_is_put_down_to_memory_only_near_the_limit(limit, used_gb, rising_gb, is_memory):
    memory_limit = MemoryLimit(limit, 16 * GB, used_gb * GB, 2 * GB, 2 * GB, rising_gb * GB)
    fields = {
        "memory_limit": memory_limit,
        "oom_event": OutOfMemoryEvent(standing(since_ns=0), memory_limit),
        "worker_memory": WorkerMemory(8, 11 * GB, 0, 0, 0),
    }
    findings = ended(fields, loader={"num_workers": 8})
    assert ["Set num_workers=4 (it is 8)" in each["advice"] for each in findings] == [True] * is_memory
    assert ended(fields, status="finished") == []


def test_a_worker_that_the_kernel_killed():
    error = "RuntimeError: DataLoader worker (pid 9) is killed by signal: Killed."
    fields = {"error": error, "failure": standing([])}
    memory_limits = [MemoryLimit("cgroup", 16 * GB, 3 * GB, GB, GB, kills=kills) for kills in (0, 1)]
    kinds = [
        [each["kind"] for each in ended({**fields, "memory_limit": memory_limit}, status="failed")]
        for memory_limit in memory_limits
    ]
    assert kinds == [[], ["out_of_memory"]]


@pytest.mark.parametrize(("workers", "kinds"), [(1, []), (2, ["memory_leak"])])
def test_a_lone_worker_that_is_left_with_the_old_weights_copies_nothing(workers, kinds):
    script = Script().train(10)
    script.fields["footprint"] = Footprint(parameters_bytes=GB, trained_bytes=GB)
    script.fields["worker_memory"] = WorkerMemory(workers, GB, GB, GB, GB)
    assert [each["kind"] for each in script.findings()] == kinds


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (
            {"host": "transformers", "batches_per_step": 4},
            "per_device_train_batch_size=16 (it is 32) and gradient_accumulation_steps=8 (it is 4)",
        ),
        ({"host": "loop"}, "batch_size=16 (it is 32) in the DataLoader, and add up the gradients of 2 times as many"),
        (
            {"strategy": "S", "accumulate_grad_batches": 4},
            "batch_size=16 (it is 32) in the DataLoader, and set accumulate_grad_batches=8",
        ),
        (
            {"strategy": "S", "loader": {"batch_size": 15}},
            "batch_size=5 (it is 15) in the DataLoader, and set accumulate_grad_batches=3",
        ),
    ],
)
def test_a_smaller_batch_keeps_the_effective_batch(settings, advice):
    measured = Footprint(GB, GB, GB, GB, Activations(70 * GB, [], GB // 10, 32 * 512))
    memory_limit = MemoryLimit("device", 80 * GB, 79 * GB, 78 * GB, 78 * GB)
    batch = [BatchTensor("ids", [32, 512], "int64")]
    oom_event = OutOfMemoryEvent(standing([], step=5), memory_limit, True, 4 * GB, "backward", batch, measured)
    finding = ended({"oom_event": oom_event, "footprint": measured}, status="failed", device="cuda", **settings)[0]
    assert f"Set {advice}" in finding["advice"]
