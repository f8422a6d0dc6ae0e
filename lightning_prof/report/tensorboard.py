"""Scalars and the verdict as a TensorBoard event file."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from lightning_prof import logs
from lightning_prof.analysis import captures, scalars
from lightning_prof.analysis.losses import tensors
from lightning_prof.store.format import RunError
from lightning_prof.store.results import TENSOR_COLUMNS
from lightning_prof.store.run_data import RunData


def write(run: RunData, verdict: str, folder: str) -> None:
    try:
        from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter
    except ImportError:
        raise RunError("--tensorboard needs TensorBoard. Install it with: pip install tensorboard") from None
    started_s = run.lead.state.started_unix_ns / 1e9
    writer = EventFileWriter(folder)
    try:
        # TensorBoard reads text as Markdown. As an indented block, users' names stay as they are.
        block = "\n".join(f"    {line}" for line in verdict.split("\n")).encode()
        text = summary_pb2.Summary.Value(
            tag="profile/verdict",
            metadata=summary_pb2.SummaryMetadata(
                plugin_data=summary_pb2.SummaryMetadata.PluginData(plugin_name="text")
            ),
            tensor=tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[block]),
        )
        writer.add_event(event_pb2.Event(wall_time=started_s, summary=summary_pb2.Summary(value=[text])))
        for step, time_s, values in itertools.chain(scalars.of_run(run.lead, run.main_loop), _tensor_scalars(run)):
            summary = summary_pb2.Summary(
                value=[summary_pb2.Summary.Value(tag=k, simple_value=v) for k, v in values.items()]
            )
            writer.add_event(event_pb2.Event(wall_time=started_s + time_s, step=step, summary=summary))
    finally:
        writer.close()


def _tensor_scalars(run: RunData) -> Iterator[tuple[int, float, dict[str, float]]]:
    """The tensor statistics as (step, time, values by tag).

    A window does not record the times of its steps, so all get the run's end time.
    """
    for window in tensors.windows(captures.first_with_captures(run, "tensors"), every_one=True):
        loop = "" if window.entry.loop == "train" else f"{window.entry.loop}_"
        tags = [logs.encodable(f"{loop}{each.kind}/{each.name}", "utf-8") for each in window.result.tensors]
        columns = window.columns
        for step in np.unique(columns["step"]).tolist():
            values = {
                f"profile/tensors/{tags[columns['tensor'][row]]}/{statistic}": float(columns[statistic][row])
                for row in np.flatnonzero(columns["step"] == step)
                for statistic in TENSOR_COLUMNS[2:]
            }
            yield step, run.lead.wall_s, values
