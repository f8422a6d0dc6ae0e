"""The files that Lightning's profilers write beside the run folder: their names, and the report."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable

from lightning_prof import signals
from lightning_prof.faults import Faults, describe
from lightning_prof.stage.deadline import run_within, shared_deadline
from lightning_prof.store.folder import Folder

_MAX_NAME_BYTES = 200  # file systems allow 255, and a suffix follows


def report_name(stage: str | None, filename: str | None, rank: int | None, action: str | None = None) -> str:
    """Lightning's name for a file, without its suffix."""
    whole = "-".join(str(part) for part in (stage, filename or None, rank, action) if part is not None)
    name = re.sub(r'[\\/:*?"<>|_\x00-\x1f\ud800-\udfff]+', "_", whole).strip() or "profile"
    if len(name.encode()) > _MAX_NAME_BYTES:
        return distinct(name.encode()[: _MAX_NAME_BYTES - 10].decode(errors="ignore"), whole)
    return name


def distinct(name: str, original: str) -> str:
    """Append a hash of `original` to `name`, to tell apart names that collide after being shortened or cleaned."""
    return f"{name}-{hashlib.sha256(original.encode(errors='replace')).hexdigest()[:8]}"


def write_report(dirpath: str | os.PathLike[str], name: str, report: str, faults: Faults) -> bool:
    return write_files(dirpath, lambda folder: folder.append(name, report.encode(errors="replace")), faults)


def write_files(dirpath: str | os.PathLike[str], write: Callable[[Folder], object], faults: Faults) -> bool:
    """Call `write` with the folder, and return whether it worked.

    There is a timeout, since a file system that blocks must not keep the job from ending.
    """

    def make_and_write() -> None:
        folder = Folder.at(dirpath)
        folder.make()
        write(folder)

    try:
        with shared_deadline() as deadline:
            if run_within(deadline.until(1.0), [make_and_write]):
                return True
        cause = "it has not answered in time"
    except Exception as error:  # object stores raise their own kinds
        signals.raise_if_from_a_handler(error)
        cause = describe(error)
    faults.warn(f"Cannot write to {os.fspath(dirpath)} ({cause}). summary() still works.", "writing")
    return False
