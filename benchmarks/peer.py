"""TraceML under its own launcher, beside a plain fit on the same core. Linux only; `make bench-peer` sets it up.

Only the training process is measured, so the CPU time and memory of TraceML's aggregator are left out.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent))

SECONDS = 6
LOOPBACK = ["--master-addr=127.0.0.1", "--aggregator-host=127.0.0.1", "--aggregator-bind-host=127.0.0.1"]


def fit(job, side):
    import jobs
    import psutil
    import pytorch_lightning as pl

    jobs.quiet()
    model, warm_up, marks, callbacks = jobs.JOBS[job](), 200 if job == "trivial" else 6, {}, []

    def each_step(index):
        if index == 0:
            marks["first_step"] = time.time()
        elif index == warm_up:
            Path(f"{side}.ready").touch()
            while len(list(Path().glob("*.ready"))) < 2:
                time.sleep(0.01)
            marks.update(until=time.time() + SECONDS, cpu_s=time.process_time(), rss=psutil.Process().memory_info().rss)
        elif time.time() > marks.get("until", float("inf")) and not model.trainer.should_stop:
            marks["cpu_s"] = (time.process_time() - marks["cpu_s"]) / (index - warm_up)
            marks["rss"] = (psutil.Process().memory_info().rss - marks["rss"]) / (index - warm_up)
            Path(f"{side}.json").write_text(json.dumps(marks))
            model.trainer.should_stop = True

    if side == "traceml":
        from traceml_ai.integrations import lightning

        lightning.init()
        callbacks.append(lightning.TraceMLCallback())
    model.each_step = each_step
    pl.Trainer(max_epochs=1, callbacks=callbacks, **jobs.QUIET).fit(model)


def one_round(job):
    traceml = [str(Path(sys.executable).with_name("traceml")), "run", *LOOPBACK, __file__, "--args"]
    with tempfile.TemporaryDirectory() as folder:
        started, found = time.time(), {}
        commands = {"plain": [sys.executable, __file__], "traceml": traceml}
        options = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        fits = {side: subprocess.Popen([*command, job, side], **options) for side, command in commands.items()}
        for side, process in fits.items():
            process.wait(600)
            marks = json.loads(Path(folder, f"{side}.json").read_text())
            found[side] = {**marks, "launch_s": marks["first_step"] - started, "end_s": time.time() - marks["until"]}
    return found["plain"], found["traceml"]


def main(names):
    from jobs import spread

    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for job in names:
        rounds = [one_round(job) for _ in range(2)]
        for key, label in (("cpu_s", "a step"), ("launch_s", "launch"), ("end_s", "last step to exit")):
            print(f"{job:11}TraceML, {label:18}{spread([theirs[key] / plain[key] for plain, theirs in rounds])}")
        print(f"{job:11}TraceML, memory growth     {rounds[-1][1]['rss'] - rounds[-1][0]['rss']:+.0f} bytes a step")


if __name__ == "__main__":
    if sys.argv[-1] in ("plain", "traceml"):
        fit(*sys.argv[1:])
    else:
        main(sys.argv[1:] or ["trivial", "resnet18", "distilgpt2"])
