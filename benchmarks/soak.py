"""Memory in the number of steps, disk for each step, and the time to the report, on a real trivial fit.

python soak.py ours:SimpleProfiler --steps 1000000
"""

import argparse
import tempfile
import time
from pathlib import Path

import jobs
import psutil
import pytorch_lightning as pl


def private_bytes():
    """Without the libraries' pages, which the system may drop at any time."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profiler", help=jobs.profiler.__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--job", choices=jobs.JOBS, default="trivial")
    arguments = parser.parse_args()
    jobs.quiet()
    model, rss, ended = jobs.JOBS[arguments.job](), {}, []
    marks = {
        arguments.steps // 50,
        arguments.steps // 10,
        arguments.steps // 5,
        arguments.steps // 2,
        arguments.steps - 1,
    }
    model.each_step = lambda index: index in marks and rss.setdefault(index, private_bytes())
    model.on_train_end = lambda: ended.append(time.perf_counter())
    with tempfile.TemporaryDirectory() as folder:
        profiler = jobs.profiler(arguments.profiler)
        pl.Trainer(max_steps=arguments.steps, profiler=profiler, default_root_dir=folder, **jobs.QUIET).fit(model)
        report_s = time.perf_counter() - ended[0]
        disk = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
    growth = ", ".join(f"{(size - min(rss.items())[1]) / 1e6:+.1f} MB at {step:,}" for step, size in rss.items())
    print(f"{arguments.profiler}: {growth}; {disk / arguments.steps:.0f} bytes a step; reports in {report_s:.2f} s")


if __name__ == "__main__":
    main()
