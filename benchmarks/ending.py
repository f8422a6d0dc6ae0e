"""How long rank 0's last report takes at several world sizes, on a local S3 server and on a store that is slow."""

import logging
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

import fsspec
from fsspec.implementations.memory import MemoryFileSystem
from msgspec.structs import replace
from synthetic import FORWARD, Script

from lightning_prof import Run
from lightning_prof.stage import deadline, peers
from lightning_prof.store.folder import Folder
from lightning_prof.store.writer import RankWriter

WAIT = "[Communication]gradient_sync"


class Slow(MemoryFileSystem):
    latency_s = 0.0

    def cat_file(self, *args, **kwargs):
        time.sleep(self.latency_s)
        return super().cat_file(*args, **kwargs)


def write_ranks(folder, count):
    """Each has 10,000 steps, and one is late. Returns rank 0."""
    scripts = [
        Script(0, count).train(10_000, {FORWARD: 0.0065 + 0.02 * late, WAIT: 0.021 - 0.02 * late}) for late in (0, 1)
    ]
    for script in scripts:
        script.session.status = "finished"
    snapshots = [script.session.snapshot() for script in scripts]
    for rank in range(1, count):
        state, samples = snapshots[rank == count // 2]
        writer = RankWriter(folder, rank)
        writer.submit(scripts[0].manifest(), replace(state, rank=rank), [], [samples["steps"]])
        writer.flush()
    return scripts[0]


def last_report(label, folder, lead, count):
    started = time.perf_counter()
    with deadline.shared_deadline() as limit:
        others = peers.Peers(folder, count)
        others.wait(peers.WAIT_S)
        parts, notes = others.read(limit)
        run = Run(lead.manifest(), [lead.rank_data(), *parts], None, notes)
        verdict = run.summary().splitlines()[2]
    print(
        f"{label:22}{count:6,} ranks {time.perf_counter() - started:5.1f} s, {len(run.ranks):5,} read  {verdict[:40]}"
    )


def on_s3():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            time.sleep(5)
            fsspec.config.conf["s3"] = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test", "secret": "test"}
            fsspec.filesystem("s3").mkdir("bucket")
            for count in (8, 1024):
                folder = Folder.at(f"s3://bucket/{count}")
                last_report("local S3 server", folder, write_ranks(folder, count), count)
        finally:
            server.terminate()


if __name__ == "__main__":
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    logging.disable(logging.INFO)
    folder = Folder(Slow(), "/run")
    lead = write_ranks(folder, 1024)
    for Slow.latency_s in (0.05, 1, 600):
        last_report(f"{Slow.latency_s} s a request", folder, lead, 1024)
    on_s3()
