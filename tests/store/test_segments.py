import fsspec
import pytest
from synthetic import Script
from toys import fit

from lightning_prof import Capture, SimpleProfiler, load
from lightning_prof.store import segments
from lightning_prof.store.folder import Folder
from lightning_prof.store.writer import PartWriter


def write_in_flushes(url, flushes):
    script, writer = Script(), PartWriter(Folder.at(url), 0)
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


def test_a_real_s3_server(monkeypatch):
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "test", "secret": "test"})
        fsspec.filesystem("s3").mkdir("bucket")
        fit(profiler := SimpleProfiler("s3://bucket/job", "report", captures=[Capture("torch", start=2)]))
        assert load("s3://bucket/job").summary() == profiler.summary()
        assert profiler.run.to_dict()["notes"] == []
        assert b"Capture: torch" in Folder.at("s3://bucket/job").read("fit-report.txt")
        assert len(write_in_flushes("s3://bucket/long", 35).entries()) == 5
        assert len(load("s3://bucket/long").table("steps")) == 70
    finally:
        server.stop()
