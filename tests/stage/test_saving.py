"""Whatever happens to the file system, training goes on."""

import os
import shutil
import threading
import warnings
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from synthetic import Script
from toys import doing, eventually, fit, our_warnings, python, script, weights

from lightning_prof import SimpleProfiler, load
from lightning_prof.stage import deadline
from lightning_prof.store import writer
from lightning_prof.store.folder import Folder


def test_a_folder_that_cannot_be_made_costs_one_warning(recwarn):
    Path("taken").write_text("a file")
    model = fit(profiler := SimpleProfiler("taken/logs", "report"))
    assert len(our_warnings(recwarn)) == 1
    assert weights(model) == weights(fit(None))
    assert "Cannot write" in profiler.summary()
    assert profiler.run.to_dict()["steps"]["train"]["count"] == 6


def test_warnings_as_errors_do_not_end_training():
    Path("taken").write_text("a file")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "lightning_prof")
        assert fit(SimpleProfiler("taken/logs", "report")).seen["train"] == 6


def test_a_full_disk_costs_one_warning_and_the_run_resumes_when_there_is_room():
    body = """
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

        def work(loop, index):
            if index in (3, 6):
                resource.setrlimit(resource.RLIMIT_FSIZE, (100 if index == 3 else -1, -1))
                profiler._current.save_soon()
                eventually(lambda: "Cannot write" in profiler.summary())

        fit(profiler := SimpleProfiler(), doing(work), batches=9)
    """
    assert python(script(body)).stderr.count("lightning_prof: Cannot write") == 1
    assert load(".").table("steps")["step"].to_pylist() == list(range(9))


def test_a_folder_made_read_only_in_mid_run_costs_one_warning_and_keeps_what_it_had():
    body = """
        if os.geteuid() == 0 and len(sys.argv) == 1:  # root may write anywhere, until it gives that up
            import ctypes
            ctypes.CDLL(None).prctl(24, 1, 0, 0, 0)  # PR_CAPBSET_DROP of CAP_DAC_OVERRIDE
            os.execv(sys.executable, [sys.executable, __file__, "without it"])

        def work(loop, index):
            if index == 3:
                profiler._current.save_soon()
                eventually(lambda: load(".").lead.count("train") == 3)
                for path in Path("profile").rglob("*"):
                    path.chmod(0o555)

        model = fit(profiler := SimpleProfiler(), doing(work))
        run = profiler.run
        print(weights(model) == weights(fit(None)), run.lead.count("train"), "Permission denied" in run.summary())
    """
    done = python(script(body))
    assert (done.stdout.split(), done.stderr.count("lightning_prof: Cannot write")) == (["True", "6", "True"], 1)
    assert (load(".").lead.count("train"), load(".").complete) == (3, False)


def test_a_folder_deleted_in_mid_run_is_made_again_and_the_loss_disclosed(recwarn):
    def work(loop, index):
        if index == 3:
            profiler._current.save_soon()
            eventually(lambda: load(".").lead.count("train") == 3)
            shutil.rmtree("profile")

    fit(profiler := SimpleProfiler(), doing(work))
    assert len(our_warnings(recwarn)) <= 1
    assert profiler.run.to_dict()["steps"]["train"]["count"] == load(".").lead.count("train") == 6
    assert "3 of 6 rows of the steps table" in " ".join(load(".").to_dict()["notes"])


def test_a_file_system_that_blocks_holds_up_nothing(monkeypatch, recwarn):
    release = threading.Event()

    class Stuck(MemoryFileSystem):
        def makedirs(self, *args, **kwargs):
            release.wait()

    fsspec.register_implementation("stuck", Stuck, clobber=True)
    monkeypatch.setattr(deadline, "LIMIT_S", 0.5)
    try:
        assert fit(profiler := SimpleProfiler("stuck://logs", "report")).seen["train"] == 6
        assert "has not answered" in profiler.run.to_dict()["notes"][0]
        assert len(our_warnings(recwarn)) == 1
    finally:
        release.set()


def test_rows_that_cannot_be_written_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(writer, "BACKLOG_BYTES", 5000)
    job, part = Script(), writer.RankWriter(Folder.at("run"), 0)
    for _ in range(40):
        part.submit(job.train(10).manifest(), *job.session.take_unsaved())
    part.flush()
    data = load("run").to_dict()
    assert os.path.getsize(next(Path("run").rglob("steps-*"))) < 6000
    assert data["steps"]["train"]["count"] == 400
    assert "of 400 rows of the steps table" in data["notes"][0]


def test_save_false_leaves_no_file():
    fit(profiler := SimpleProfiler(save=False))
    assert (os.listdir(), profiler.run.path, profiler.run.complete) == ([], None, True)


@pytest.mark.parametrize("url", ["memory://runs/a", "file://{}/a", "a::b [1]"])
def test_any_fsspec_path_works(url, tmp_path):
    fit(profiler := SimpleProfiler(url.format(tmp_path), "report"))
    assert load(url.format(tmp_path)).summary() == profiler.summary()
