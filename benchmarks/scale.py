"""The reading commands on a small run, on a million steps, and on 1,024 ranks of 10,000 steps."""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from msgspec.structs import replace
from synthetic import BACKWARD, FORWARD, Script

from lightning_prof.store.folder import Folder
from lightning_prof.store.writer import RankWriter

WAIT = "[Communication]gradient_sync"


def jittery(seconds):
    return lambda step: seconds * random.uniform(0.9, 1.1)


def long_run(path, steps):
    """Flushed as a job with steps of 20 ms would be, with one stall."""
    script, writer = Script(), RankWriter(Folder.at(path), 0)
    costs = {f"[Callback]C{number}.on_train_batch_end": jittery(1e-4) for number in range(8)}
    costs |= {BACKWARD: jittery(0.013), FORWARD: lambda step: 900 if step == steps * 2 // 3 else 0.0065}
    script.session.status = "finished"
    for _ in range(steps // 200):
        script.train(200, costs).flush(writer)


def many_ranks(path, ranks, steps, slow):
    """All ranks but one share their rows, since recording ten million steps would take minutes."""
    parts = {}
    for late in (False, True):
        script = Script(0, ranks).train(
            steps, {FORWARD: jittery(0.0065 + 0.02 * late), WAIT: jittery(0.021 - 0.02 * late)}
        )
        script.memory(lambda share: 500).session.status = "finished"
        parts[late] = script.session.take_unsaved()
    for rank in range(ranks):
        (state, tables), writer = parts[rank == slow], RankWriter(Folder.at(path), rank)
        writer.submit(script.manifest(), replace(state, rank=rank, host=f"node{rank // 8}"), tables)
        writer.flush()


def command(label, *arguments):
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "lightning_prof", *arguments], stdout=subprocess.PIPE, text=True)
    peak = 0
    with process.stdout:
        os.set_blocking(process.stdout.fileno(), False)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, int(status.partition("VmHWM:")[2].partition("kB")[0] or 0))
            time.sleep(0.02)
        lines = process.stdout.read().splitlines()
    print(f"{label:34}{time.perf_counter() - started:6.2f} s {peak / 1e3:6.0f} MB {len(lines):4} lines  {lines[2:3]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        long_run("small", 200)
        command("a small run", "report", "small")
        long_run("long", 1_000_000)
        command("a million steps", "report", "long")
        command("a million steps, as HTML", "report", "long", "--html", "long.html")
        print(f"its page has {os.path.getsize('long.html') / 1e6:.2f} MB")
        many_ranks("wide", 1024, 10_000, slow=777)
        command("1,024 ranks of 10,000 steps", "report", "wide")
