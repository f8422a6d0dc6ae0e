"""Real deaths for want of memory, under a limit of address space, and the advice on them."""

import re
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
from toys import doing, fit, our_warnings, python, script

from lightning_prof import SimpleProfiler, load
from lightning_prof.probes.memory import allocation, graphs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")

JOB = """
    import psutil, resource
    from torch.utils.checkpoint import checkpoint

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(8, 2048), nn.Linear(2048, 8)

        def forward(self, rows):
            return self.down(self.up(rows).sin().cos().sin())  # the line

    class Wide(Toy):
        def __init__(self, checkpoints=False):
            super().__init__(nn.ModuleList(Block() for _ in range(6)))
            self.checkpoints = checkpoints

        def training_step(self, rows, index):
            for block in self.net:
                rows = checkpoint(block, rows, use_reentrant=False) if self.checkpoints else block(rows)
            return rows.square().mean()

    class Limit(pl.Callback):
        def __init__(self, megabytes):
            self.more_bytes = megabytes << 20

        def on_train_start(self, *_):
            time.sleep(0.5)  # until all threads have their memory
            limit_bytes = psutil.Process().memory_info().vms + self.more_bytes
            resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, resource.RLIM_INFINITY))

    def train(model, lengths, megabytes=600, batch_size=16):
        samples = [torch.ones(length, 8) for length in lengths for _ in range(16)]
        fit(None)
        trainer(SimpleProfiler(), callbacks=[Limit(megabytes)]).fit(model, DataLoader(samples, batch_size))
"""
STEADY = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_ARENA_MAX": "1", "CUDA_VISIBLE_DEVICES": ""}


def died_of(body, status=1):
    done = python(script(body, JOB), status=status, **STEADY)
    assert "lightning_prof:" not in done.stderr
    finding = load(".").to_dict()["findings"][0]
    assert finding["kind"] == "out_of_memory"
    return finding, done.stderr


def test_a_large_batch_fails_and_the_advice_fits():
    finding, log = died_of("train(Wide(), [20, 20, 20, 20, 320, 20])")
    assert (finding["step"], finding["stack"][0]["source"][-10:]) == (4, "# the line")
    assert "An allocation of 41.9 MB failed in train step 4, in forward" in finding["evidence"]
    assert "unusually large, 16.0 times" in finding["evidence"]
    assert "In use: parameters 836 kB" in finding["evidence"]
    assert "An allocation of 41.9 MB" in log
    assert "no single change" not in finding["advice"]
    batch_size, fits = re.search(r"batch_size=(\d+) .*?frees about \d+ MB(, which fits)?", finding["advice"]).groups()
    if fits:
        python(script(f"train(Wide(), [20, 320, 20], batch_size={batch_size})", JOB), **STEADY)
    if graphs.can_peek():
        assert fits
        assert re.search(r"Call each block of net through [^%]*? frees about \d+ MB, which fits", finding["advice"])
        python(script("train(Wide(checkpoints=True), [20, 320, 20])", JOB), **STEADY)


def test_the_first_step_fails():
    finding, _ = died_of("train(Wide(), [640])")
    assert (finding["step"], "unusually" in finding["evidence"]) == (0, False)
    if graphs.can_peek():
        batch_size = re.search(r"batch_size=(\d+) .*?which fits", finding["advice"])[1]
        python(script(f"train(Wide(), [640], batch_size={batch_size})", JOB), **STEADY)


def test_the_report_is_written_when_not_a_byte_is_left():
    body = """
        def work(loop, index):
            model.kept = []
            for size in (1 << 20, 1 << 12) if index == 3 else ():
                try:
                    while True:
                        model.kept.append(bytes(size))
                except MemoryError:
                    if size == 1 << 12:
                        raise

        train(model := doing(work), [1] * 6, megabytes=200)
    """
    finding, log = died_of(body)
    assert (finding["step"], load(".").lead.status) == (3, "failed")
    assert finding["culprit"] == "Toy.kept"
    assert "An allocation failed in train step 3" in log


KILLED = """
    def work(loop, index):
        kept.append(torch.ones(10 << 20))
        room = psutil.Process().rlimit(psutil.RLIMIT_AS)[0] - psutil.Process().memory_info().vms
        if room < {left}:
            eventually(lambda: load(".").lead.state.memory_limit.own_bytes > 0.98 * psutil.Process().memory_info().rss)
            os.kill(os.getpid(), 9)

    kept = []
    train(doing(work), [1] * 100, megabytes={megabytes})
"""


def test_a_kill_near_the_limit():
    finding, _ = died_of(KILLED.format(left=100e6, megabytes=1000), status=-9)
    assert "The job was killed or crashed, perhaps for want of memory" in finding["evidence"]
    assert "address space" in finding["evidence"]
    assert finding["step"] > 15


def test_a_kill_far_from_it_is_not_put_down_to_memory():
    python(script(KILLED.format(left=1e12, megabytes=100_000), JOB), status=-9)
    assert "out_of_memory" not in [each["kind"] for each in load(".").to_dict()["findings"]]


@pytest.mark.parametrize(
    ("message", "size_bytes"),
    [
        ("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total capacity of 79.15 GiB", 3 << 29),
        ("HIP out of memory. Tried to allocate 20.00 MiB.", 20 << 20),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes. Error code 12", 4096),
        ("Unable to allocate 763. MiB for an array with shape (100000000,)", 763 << 20),
        ("CUDA error: out of memory", None),
    ],
)
def test_what_was_asked_for(message, size_bytes):
    assert allocation.requested_bytes(message) == size_bytes


def failing_with(error):
    def work(loop, index):
        if index == 2:
            raise error

    with pytest.raises(type(error)):
        fit(SimpleProfiler(), doing(work))
    return load(".")


def test_a_device_that_we_know_nothing_of(recwarn):
    (finding,) = failing_with(torch.OutOfMemoryError("XPU out of memory. Tried to allocate 2.00 GiB")).to_dict()[
        "findings"
    ]
    assert "An allocation of 2.15 GB on the device failed in train step 2" in finding["evidence"]
    assert our_warnings(recwarn) == []


def test_one_tensor_that_is_larger_than_the_machine():
    with pytest.raises(RuntimeError):
        fit(SimpleProfiler(), doing(lambda *_: torch.empty(1 << 50)))
    advice = load(".").to_dict()["findings"][0]["advice"]
    assert ("check its shape" in advice, "batch_size" in advice) == (True, False)


def test_shared_memory():
    error = RuntimeError("DataLoader worker (pid 7) is killed by signal: Bus error. It is possible that...")
    assert "--shm-size" in failing_with(error).to_dict()["findings"][0]["advice"]


def test_another_error_is_placed_and_not_given_the_all_clear():
    run = failing_with(KeyError("label"))
    line = Path(__file__).read_text().splitlines().index("            raise error") + 1
    assert f"The job failed in train step 2, at test_allocation.py:{line}" in run.summary()
    assert all("Nothing stands out" not in text for text in (run.summary(), run.to_html()))


def test_the_copy_of_a_tensors_capture_leaves_room_for_the_optimisers_state():
    body = """
        class Deep(Toy):
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        net = nn.Sequential(nn.Linear(8, 1024), *(nn.Linear(1024, 1024) for _ in range(25)), nn.Linear(1024, 1))
        fit(None, Deep())
        profiler = SimpleProfiler(captures=[Capture("tensors", start=0, steps=2)])
        fit(profiler, Deep(net), 3, callbacks=[Limit(375)])
    """
    python(script(body, JOB), **STEADY)
    assert load(".").complete


def test_a_plain_loop_can_free_what_it_had_after_an_error_that_it_catches():
    dataset = torch.utils.data.TensorDataset(torch.ones(8, 4))
    with pytest.raises(RuntimeError, match="allocate"), SimpleProfiler() as profiler:
        for (rows,) in profiler.iterate(torch.utils.data.DataLoader(dataset, 4)):
            activation = rows * 2
            torch.empty(1 << 50)
    held = [weakref.ref(each) for each in (dataset, rows, activation)]
    del dataset, rows, activation
    assert [each() for each in held] == [None] * 3
    assert "batch[0] [4, 4]" in load(".").to_dict()["findings"][0]["evidence"]


@pytest.mark.parametrize("error", ["RESOURCE_EXHAUSTED: Quota exceeded", "unexpected keyword argument 'timeout'"])
def test_words_in_an_error_make_it_neither_an_oom_nor_a_hang(error):
    def work(loop, index):
        if index == 3:
            time.sleep(2)
            raise RuntimeError(error)

    with pytest.raises(RuntimeError):
        fit(SimpleProfiler(), doing(work))
    assert not {"hang", "out_of_memory"} & {each["kind"] for each in load(".").to_dict()["findings"]}
