"""Files as they really come: old, packed, cut off, not quite JSON, or no trace at all."""

import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_traces import training

from lightning_prof import RunError, load_trace
from lightning_prof.traces import decoding, events

TEXT = training().text()


def read(data, name="trace.json"):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return load_trace(name).to_dict()["traces"][0] | {"path": None}


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(TEXT.encode()),
        training().text(indent=2).replace("\n", "\r\n"),
        "\ufeff" + TEXT,
        training().text(of_2021=True),
        json.dumps(json.loads(TEXT), sort_keys=True),
        json.dumps(dict(reversed(json.loads(TEXT).items()))),
        TEXT.replace('"correlation"', '"memory bandwidth (GB/s)": inf, "path": "C:\\jobs", "correlation"'),
    ],
    ids=["gzip", "CRLF", "BOM", "2021", "sorted keys", "header last", "not quite JSON"],
)
@pytest.mark.parametrize("piece_bytes", [300, 1 << 20])
def test_each_form_gives_the_same(data, piece_bytes, monkeypatch):
    expected = read(TEXT)
    monkeypatch.setattr(decoding, "CHUNK_BYTES", piece_bytes)
    assert read(data) == expected


@given(st.integers(0, len(TEXT) - 3), st.booleans())
def test_a_file_that_is_cut_off_gives_what_it_holds_or_an_error(length, is_packed):
    data = gzip.compress(TEXT.encode(), 0)[: length + 15] if is_packed else TEXT[:length]
    whole_kernels = sum('"kernel"' in each for each in TEXT[:length].split("}}")[:-1])
    try:
        trace = read(data)
    except RunError as error:
        assert "trace.json" in str(error)
        assert TEXT[:length].count("}}") == 0
    else:
        assert (trace["kernels"], "cut off" in trace["notes"][0]) == (whole_kernels, True)


@pytest.mark.parametrize("data", ["", "{}", '{"loss": [1, 2]}', "[1, 2]", '{"traceEvents": []}', b"\x00\x01", "a,b\n"])
def test_what_is_no_trace(data):
    with pytest.raises(RunError, match=r"trace\.json"):
        read(data)


def test_a_folder_leaves_out_other_files_and_says_so():
    training().save("all/rank0.json")
    Path("all/config.json").write_text("{}")
    report = load_trace("all").to_dict()
    assert (len(report["traces"]), "config.json" in report["notes"][0]) == (1, True)
    with pytest.raises(RunError, match="does not exist"):
        load_trace("none")


def test_the_limits(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "MAX_EVENT_BYTES", 4 << 20)
        with pytest.raises(RunError, match="without the end of an event"):
            read(gzip.compress(b'{"traceEvents": [' + b" " * (20 << 20)))
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "MAX_BYTES", 1000)
        with pytest.raises(RunError, match="unpacks to over"):
            read(TEXT)
    monkeypatch.setattr(events, "MAX_EVENTS", 10)
    with pytest.raises(RunError, match="events"):
        read(TEXT)


def test_each_table_is_arrow():
    trace = load_trace(training().save())
    assert trace.table("steps").num_rows == 4
    for name, value in trace.to_dict()["traces"][0].items():
        if isinstance(value, list) and name != "notes":
            assert trace.table(name).num_rows == len(value)
    assert trace.table("traces")["bound"].to_pylist() == ["compute"]
    with pytest.raises(ValueError, match="by_kernel"):
        trace.table("kernel")
