"""The end of a stage: the user's handlers go first, the wait is bounded, and a finished run reads as finished."""

import collections
import os
import signal
import threading
from pathlib import Path

import fsspec
import pytest
import pytorch_lightning as pl
from fsspec.implementations.memory import MemoryFileSystem
from msgspec.structs import replace
from synthetic import FORWARD, Script
from toys import capture_file, doing, eventually, fit, our_warnings, traced, windows

from lightning_prof import Capture, Run, SimpleProfiler, load
from lightning_prof.capture.tools.trace import Trace
from lightning_prof.stage import deadline, peers, placement
from lightning_prof.store.folder import Folder
from lightning_prof.store.writer import RankWriter

WAIT = "[Communication]gradient_sync"


@pytest.fixture
def store(tmp_path):
    """An object store that calls `store.before(operation, path)` for each request."""

    class Store(MemoryFileSystem):
        protocol = "watched"
        url = f"watched://{tmp_path.name}"
        release = threading.Event()

        @staticmethod
        def before(operation, path):
            pass

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("watched://"))

    def watched(name):
        def request(self, *args, **kwargs):
            Store.before(name, args[name == "put_file"])
            return getattr(MemoryFileSystem, name)(self, *args, **kwargs)

        return request

    for name in ("cat_file", "pipe_file", "put_file", "ls"):
        setattr(Store, name, watched(name))
    fsspec.register_implementation("watched", Store, clobber=True)
    yield Store
    Store.release.set()


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("fail", [sigterm, lambda: 1 / 0])
@pytest.mark.parametrize(("loop", "steps"), [("train", 9), ("train", 3), ("validate", 9), ("validate", 3)])
def test_on_exception_runs_before_any_of_our_work(fail, loop, steps, monkeypatch):
    order = []

    def noting(method):
        return lambda *args: order.append("ours") or method(*args)

    class Rescue(pl.Callback):
        def on_exception(self, job, *_):
            order.append("theirs")
            job.save_checkpoint("emergency.ckpt")

    def work(in_loop, index):
        if (in_loop, index) == (loop, 2):
            fail()

    for name in ("stop", "finish"):
        monkeypatch.setattr(Trace, name, noting(getattr(Trace, name)))
    with pytest.raises((SystemExit, ZeroDivisionError)):
        fit(
            SimpleProfiler(captures=[Capture("torch", steps=steps, loop=loop)]),
            doing(work),
            val=5,
            callbacks=[Rescue()],
        )
    assert order == ["theirs", "ours", "ours"]
    assert windows(load(".")) == [(loop, 0, 3)]
    assert load(".").lead.status in ("interrupted", "failed")


def test_the_run_is_written_when_the_users_on_exception_raises_too():
    class Broken(pl.Callback):
        def on_exception(self, *_):
            raise OSError("theirs")

    with pytest.raises(OSError, match="theirs"):
        fit(SimpleProfiler(), doing(lambda *_: 1 / 0), callbacks=[Broken()])
    assert "ZeroDivisionError" in load(".").to_dict()["error"]


def test_a_job_that_trains_again_inside_an_except_has_its_windows_on_time():
    try:
        raise MemoryError
    except MemoryError:
        seen = []
        profiler = SimpleProfiler(captures=[Capture("torch", start=1, steps=2)])
        fit(profiler, doing(lambda *_: seen.append(windows(profiler.run))))
    assert seen[3] == [("train", 1, 2)]


def test_a_last_write_that_fails_is_tried_again(store, recwarn):
    failures = []

    def fail_twice(operation, path):
        if operation == "pipe_file" and len(failures) < 2:
            failures.append(path)
            raise ConnectionError("planted")

    class Last(pl.Callback):
        def teardown(self, *_, **__):
            eventually(lambda: load(store.url))
            store.before = fail_twice

    fit(SimpleProfiler(store.url), callbacks=[Last()])
    assert (len(failures), load(store.url).complete, len(load(store.url).table("steps"))) == (2, True, 6)


def test_a_slow_upload_holds_up_neither_the_state_nor_the_job(store, monkeypatch, recwarn):
    monkeypatch.setattr(deadline, "LIMIT_S", 3)
    store.before = lambda operation, path: operation == "put_file" and store.release.wait()
    fit(SimpleProfiler(store.url, captures=[Capture("torch", start=1)]))
    run = load(store.url)
    assert (run.complete, "Capture: torch" in run.summary(), run.to_dict()["notes"]) == (True, True, [])
    (warning,) = our_warnings(recwarn)
    assert list(Path(warning.partition("its files are in ")[2][:-1]).glob("*.trace.json"))
    store.release.set()
    assert eventually(lambda: store().exists(str(capture_file(run)).replace("watched:", "")))


def test_rows_that_block_do_not_make_a_finished_run_read_as_died(store, monkeypatch):
    monkeypatch.setattr(deadline, "LIMIT_S", 2)
    store.before = lambda operation, path: operation == "pipe_file" and "arrows" in path and store.release.wait()
    with pytest.warns(UserWarning, match="has not answered in time"):
        fit(SimpleProfiler(store.url))
    assert (load(store.url).complete, load(store.url).lead.count("train")) == (True, 6)


def many_ranks(folder, count, slow):
    """Each has written its rows in three files. Returns rank 0."""
    saved = {}
    for is_slow in (False, True):
        script = Script(0, count)
        pieces = []
        for piece in range(3):
            script.train(20, {FORWARD: 0.0065 + 0.04 * is_slow, WAIT: 0.041 - 0.04 * is_slow})
            script.session.status = "finished" if piece == 2 else "running"
            pieces.append(script.session.take_unsaved())
        saved[is_slow] = (script, pieces)
    for rank in range(1, count):
        script, pieces = saved[rank == slow]
        writer = RankWriter(folder, rank)
        for state, tables in pieces:
            samples = [script.session.rows.samples["steps"]] if state.status == "finished" else []
            writer.submit(script.manifest(), replace(state, rank=rank), tables, samples)
            writer.flush()
    return saved[False][0]


def report_of_rank_zero(lead, others):
    with deadline.shared_deadline() as limit:
        parts, notes = others.read(limit)
        return Run(lead.manifest(), [lead.rank_data(), *parts], None, notes).to_dict()


def test_the_last_report_takes_about_one_request_a_rank_and_names_the_straggler(store):
    lead = many_ranks(Folder.at(store.url), 200, slow=137)
    requests = collections.Counter()
    store.before = lambda operation, path: requests.update([operation])
    data = report_of_rank_zero(lead, peers.Peers(Folder.at(store.url), 200))
    assert requests == {"cat_file": 199 + peers.MAX_SAMPLED_RANKS}
    assert (data["complete"], [(each["kind"], each["rank"]) for each in data["findings"]]) == (
        True,
        [("straggler", 137)],
    )
    assert "has the totals and not the single steps" in data["notes"][0]


def test_ranks_that_the_store_does_not_give_are_not_waited_for(store, monkeypatch):
    lead = many_ranks(Folder.at(store.url), 4, slow=1)
    monkeypatch.setattr(deadline, "LIMIT_S", 1)
    store.before = lambda operation, path: "rank-00002" in path and store.release.wait()
    data = report_of_rank_zero(lead, peers.Peers(Folder.at(store.url), 4))
    assert (data["missing_ranks"], data["notes"][0]) == ([2], "The file system did not give all ranks' parts in time.")


def test_a_rank_that_seemed_dead_is_read_again():
    script, writer = Script(1, 2).train(3), RankWriter(Folder.at("run"), 1)
    state, tables = script.session.take_unsaved()
    others = peers.Peers(Folder.at("run"), 2)
    seen = []
    for changes in ({"host": "elsewhere", "updated_unix_ns": 0}, {"status": "finished"}):
        writer.submit(script.manifest(), replace(state, **changes), tables)
        writer.flush()
        seen.append(others.read(deadline.Deadline())[0][0].status)
    assert seen == ["died", "finished"]


def test_summary_has_every_windows_modules_as_the_folder_does():
    captures = [
        Capture("torch", steps=1, every=2, options={"export_to_chrome": False}),
        Capture("sample", start=1, steps=1, every=2),
    ]
    fit(profiler := SimpleProfiler(captures=captures), batches=44)
    assert profiler.run.to_dict() == load(".").to_dict()
    assert profiler.summary() == load(".").summary()
    assert {(row["steps"], row["calls"]) for row in profiler.run.to_dict()["modules"]} == {(22, 22)}


@pytest.mark.filterwarnings("ignore:.*opened no window")
def test_no_trace_is_read_or_begun_in_a_validation_between_sigterm_and_on_exception(monkeypatch):
    order = []

    def noting(name):
        method = getattr(Trace, name)
        return lambda *args: order.append(name) or method(*args)

    class Rescue(pl.Callback):
        def on_exception(self, *_):
            order.append("theirs")

    for name in ("start", "_save_segment"):
        monkeypatch.setattr(Trace, name, noting(name))
    profiler = SimpleProfiler(captures=[Capture("torch", steps=9), Capture("torch", loop="validate")])
    model = doing(lambda *at: at == ("train", 2) and sigterm())
    with pytest.raises(SystemExit):
        fit(profiler, model, batches=3, val=2, callbacks=[Rescue()], max_epochs=2)
    assert order == ["start", "theirs", "_save_segment"]
    assert traced(capture_file(load("."))) == [0, 1, 2]


def test_a_store_that_never_connects_does_not_keep_training_from_starting(store, monkeypatch, recwarn):
    monkeypatch.setattr(store, "__init__", lambda *_, **__: store.release.wait())
    monkeypatch.setattr(placement, "_CONNECT_S", 0.1)
    assert fit(SimpleProfiler(store.url)).seen["train"] == 6
    assert ["its store has not answered" in each for each in our_warnings(recwarn)] == [True]
