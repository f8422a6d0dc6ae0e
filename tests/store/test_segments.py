import fsspec
import pytest
from synthetic import Script

from lightning_prof import load
from lightning_prof.store import segments
from lightning_prof.store.folder import Folder
from lightning_prof.store.writer import RankWriter


def write_in_flushes(url, flushes):
    script, writer = Script(), RankWriter(Folder.at(url), 0)
    for _ in range(flushes):
        script.train(2).flush(writer)
    return Folder.at(url) / "rank-00000"


def test_an_object_store_gets_few_files(monkeypatch, tmp_path):
    monkeypatch.setattr(segments, "_FAN_IN", 4)
    part = write_in_flushes(url := f"memory://{tmp_path.name}", 2 * 16 + 4 + 3)
    assert sum(name.startswith("steps") for name in part.entries()) == 2 + 1 + 3
    assert load(url).table("steps")["step"].to_pylist() == list(range(78))


@pytest.mark.parametrize("protocol", ["memory", "file"])
def test_a_kill_in_the_middle_of_a_merge_doubles_no_row(protocol, monkeypatch, tmp_path):
    monkeypatch.setattr(segments, "_FAN_IN", 4)
    monkeypatch.setattr(type(fsspec.filesystem(protocol)), "rm_file", lambda self, path: None)
    write_in_flushes(url := f"{protocol}://{tmp_path}", 40)
    assert load(url).table("steps")["step"].to_pylist() == list(range(80))


@pytest.mark.parametrize("protocol", ["memory", "file"])
def test_slow_steps_do_not_pay_for_each_flush(protocol, monkeypatch, tmp_path):
    monkeypatch.setattr(segments, "_FAN_IN", 8)
    part = write_in_flushes(url := f"{protocol}://{tmp_path}/merged", 128)
    assert sum(len(part.read(name)) for name in part.entries() if name.startswith("steps")) < 40 * 256
    monkeypatch.setattr(segments, "_FAN_IN", 1000)
    write_in_flushes("as flushed", 128)
    assert load(url).table("steps") == load("as flushed").table("steps")
