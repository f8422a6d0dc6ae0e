import gzip
import json
from pathlib import Path

import pytest
import pytorch_lightning as pl
from synthetic import FORWARD, Script
from toys import fit

from lightning_prof import Capture, ProfilerCallback, SimpleProfiler, load
from lightning_prof.cli.main import main


def timeline(path, *options):
    assert main(["report", path, "--timeline", "out.json.gz", *options]) == 0
    return json.loads(gzip.decompress(Path("out.json.gz").read_bytes()))["traceEvents"]


def test_the_timeline_has_a_process_for_each_rank_and_can_be_narrowed():
    for rank in range(3):
        Script(rank, 3).train(50).memory(lambda share: 500).save("run")
    events = timeline("run")
    assert len({event["pid"] for event in events}) == 3
    assert {"X", "M", "C"} == {event["ph"] for event in events}
    assert next(event["dur"] for event in events if event["name"] == FORWARD) == 6500
    steps = [event for event in timeline("run", "--ranks", "1", "--steps", "10-12") if event["name"] == "train step"]
    assert [(event["pid"], event["args"]["step"]) for event in steps] == [(2, 10), (2, 11), (2, 12)]
    assert main(["report", "run", "--timeline", "none.json", "--steps", "90-99"]) == 2
    assert not list(Path().glob("none*"))


def test_torch_captures_are_on_the_same_clock_and_keep_their_arrows():
    fit(profiler := SimpleProfiler(captures=[Capture("torch", start=2, steps=2, every=4)]), batches=8)
    events = timeline(profiler.run.path)
    step = next(event for event in events if event["name"] == "train step" and event["args"]["step"] == 7)
    mark = next(event for event in events if event["name"] == "seen/train/7")
    assert mark["pid"] == step["pid"]
    assert step["ts"] < mark["ts"] < step["ts"] + step["dur"]
    starts, ends = ([event["id"] for event in events if event["ph"] == edge] for edge in "sf")
    assert len(starts) == len(set(starts)) > 10
    assert set(starts) == set(ends)


def read_back(folder):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator").EventAccumulator(folder)
    return reader.Reload()


def test_tensorboard_reads_the_scalars_and_the_verdict():
    pytest.importorskip("tensorboard")
    Script().train(100, {"[Callback]Plots.on_train_batch_end": 0.02}).memory(lambda share: 500).save("run")
    assert main(["report", "run", "--tensorboard", "board"]) == 0
    events = read_back("board")
    assert [each.step for each in events.Scalars("profile/step_s")] == list(range(100))
    last = [events.Scalars(f"profile/{tag}")[-1].value for tag in ("phase/callbacks_s", "samples_per_s", "rss_bytes")]
    assert last == pytest.approx([0.02, 800, 5e8])
    assert b"Plots.on_train_batch_end" in events.Tensors("profile/verdict")[0].tensor_proto.string_val[0]


def test_the_callback_logs_the_same_scalars_at_the_trainers_interval():
    pytest.importorskip("tensorboard")
    logger = pl.loggers.TensorBoardLogger("logs")
    fit(None, batches=12, logger=logger, log_every_n_steps=5, callbacks=[ProfilerCallback(log=True)])
    main(["report", "logs", "--tensorboard", "board"])
    live = read_back(logger.log_dir)
    assert [each.step for each in live.Scalars("profile/phase/forward_s")] == [4, 9]
    assert set(read_back("board").Tags()["scalars"]) <= set(live.Tags()["scalars"])


def test_tables_are_arrow():
    run = load(Script().train(10).memory(lambda share: 500).save("run"))
    assert run.table("steps")["forward_s"].to_pylist() == [0.0065] * 10
    assert run.table("system")["gpu_percent"].null_count == 50
    assert FORWARD in run.table("actions")["name"].to_pylist()
    assert len(run.table("cuda")) == len(run.table("modules")) == 0
    with pytest.raises(ValueError, match="Choose from"):
        run.table("step")
