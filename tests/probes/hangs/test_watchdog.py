import mmap
import threading
from pathlib import Path

import pytest
import pytorch_lightning as pl
from toys import doing, eventually, fit

from lightning_prof import SimpleProfiler, load


def findings(run):
    return run.to_dict()["findings"]


def blocked_until(check):
    """Wait on the training thread, on a known line, until another thread has seen something."""
    seen = []
    thread = threading.Thread(target=lambda: seen.append(eventually(check)))
    thread.start()
    thread.join()  # the line that blocks
    return seen[0]


LINE = Path(__file__).read_text().splitlines().index("    thread.join()  # the line that blocks") + 1


def test_a_stall_names_its_file_and_line():
    def work(loop, index):
        if index == 20:
            blocked_until(lambda: any(each.duration_ns > 1.5e9 for each in profiler.run.lead.state.stalls))

    fit(profiler := SimpleProfiler(), doing(work), batches=40)
    (finding,) = findings(profiler.run)
    assert (finding["kind"], finding["culprit"]) == ("stall", "Toy.training_step")
    assert f"test_watchdog.py:{LINE}" in finding["evidence"]
    assert "step 20" in finding["evidence"]


def test_a_hang_is_on_disk_while_it_lasts_and_then_becomes_a_stall(caplog):
    during = []

    def work(loop, index):
        if index == 3:
            during.extend(blocked_until(lambda: findings(load("."))))

    fit(profiler := SimpleProfiler(hang_after_s=1.5), doing(work))
    assert during[0]["kind"] == "hang"
    assert all(fact in during[0]["evidence"] for fact in ("train step 3", "training_step", f"test_watchdog.py:{LINE}"))
    assert "blocked_until" in Path(profiler.run.path, "rank-00000", "hang-1.txt").read_text()
    assert caplog.text.count("It may hang") == 1
    assert [finding["kind"] for finding in findings(profiler.run)] == ["stall"]


def test_a_hang_that_ends_in_an_error_stays_a_hang():
    def work(loop, index):
        if index == 3:
            blocked_until(lambda: profiler.run.lead.state.hang)
            raise TimeoutError("the collective timed out")

    with pytest.raises(TimeoutError):
        fit(profiler := SimpleProfiler(hang_after_s=1.5, save=False), doing(work))
    assert findings(profiler.run)[0]["kind"] == "hang"


def test_a_leak_is_found_with_its_action():
    class Hoarder(pl.Callback):
        kept = ()

        def on_train_batch_end(self, *_):
            self.kept += (mmap.mmap(-1, 2_000_000),)  # fresh pages, whatever earlier tests left in the heap
            self.kept[-1].write(b"x" * 2_000_000)
            if len(self.kept) % 10 == 0:  # wait for a sample, however fast the machine is
                rows = profiler.run.lead.state.rows["system"]
                eventually(lambda: profiler.run.lead.state.rows["system"] > rows)

    fit(profiler := SimpleProfiler(), batches=150, callbacks=[Hoarder()])
    finding = findings(profiler.run)[0]
    assert (finding["kind"], finding["culprit"]) == ("memory_leak", "Hoarder.on_train_batch_end")
