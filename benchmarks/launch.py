"""What `lightning-prof run` adds to a script that fits one step, from launch to that step."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import time, pytorch_lightning as pl, jobs
jobs.quiet()
model = jobs.trivial()
model.each_step = lambda index: print(time.time())
pl.Trainer(max_steps=1, **jobs.QUIET).fit(model)
"""


def to_first_step_s(launcher, folder):
    started = time.time()
    done = subprocess.run([sys.executable, *launcher, "job.py"], cwd=folder, capture_output=True, text=True, check=True)
    return float(done.stdout) - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(
            f"import sys; sys.path.append({str(Path(__file__).parent.resolve())!r})\n{SCRIPT}"
        )
        rounds = [
            (to_first_step_s([], folder), to_first_step_s(["-m", "lightning_prof", "run"], folder)) for _ in range(8)
        ]
    plain, profiled = zip(*rounds, strict=True)
    print(f"plain {min(plain):.2f} s, under run {min(profiled):.2f} s at best: {min(profiled) / min(plain):.2f}x")
    print(f"median of the differences {statistics.median(b - a for a, b in rounds):+.2f} s")
