"""The files of a torch capture: one for each uninterrupted segment, which are then merged into one."""

from __future__ import annotations

import functools
import gzip
import json
import mmap
import os
from pathlib import Path
from typing import Any

from lightning_prof import masking
from lightning_prof.capture.tools.tool import Options
from lightning_prof.store.folder import Folder
from lightning_prof.store.results import TraceResult
from lightning_prof.traces import windows

TRACE = "window.pt.trace.json"
STACKS = "window.stack"


def keeps_trace_file(options: Options) -> bool:
    """Whether the trace file is kept. With an `on_trace_ready` handler, saving it is left to the handler."""
    return "on_trace_ready" not in options and bool(options.get("export_to_chrome", True))


def save(profile: Any, file: Path, options: Options) -> None:
    profile.export_chrome_trace(str(file))
    if "on_trace_ready" in options:  # torch saves a trace only once
        profile.export_chrome_trace = functools.partial(_save_again, file.read_bytes())


def _save_again(trace: bytes, path: str | os.PathLike[str], *_: Any, **__: Any) -> None:
    Path(path).write_bytes(gzip.compress(trace) if os.fspath(path).endswith(".gz") else trace)


def read(merged: Path | None, options: Options, table: str | None) -> TraceResult:
    """Parse a trace file into a result. It makes no call into torch, so any thread can do it."""
    if merged is not None and keeps_trace_file(options):
        _mask_header(merged)
    result = windows.result_of(None if merged is None else Folder.at(str(merged)), options)
    result.table = table
    if merged is not None and not keeps_trace_file(options):
        merged.unlink()
    return result


def _mask_header(file: Path) -> None:
    """Mask secrets in the metadata before and after the events, which can hold the environment and command line."""
    if not file.stat().st_size:
        return
    with open(file, "rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as trace:
        start = max(0, trace.find(b'"traceEvents"'))
        last_event = max(start, trace.rfind(b'"ph"'))
        around = [trace[:start], trace[last_event:]]
        masked = [masking.masked(each.decode("latin-1")).encode("latin-1") for each in around]
        events = trace[start:last_event] if masked != around else None
    if events is not None:
        file.write_bytes(events.join(masked))


def merge(segments: list[Path]) -> Path:
    target = segments[0].with_name(TRACE)
    if len(segments) == 1:
        return segments[0].rename(target)
    merged, *rest = (
        json.loads(segment.read_text(encoding="utf-8", errors="replace"), strict=False) for segment in segments
    )
    for number, trace in enumerate(rest, 1):
        for event in trace["traceEvents"]:
            if event.get("ph") in ("s", "f"):  # each segment numbers its flow arrows from 1
                event["id"] += number << 32
        merged["traceEvents"] += trace["traceEvents"]
    target.write_text(json.dumps(merged), encoding="utf-8")
    for segment in segments:
        segment.unlink()
    return target
