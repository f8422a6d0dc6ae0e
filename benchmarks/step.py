"""CPU time for each step, against no profiler. Linux only.

A profiled fit and a plain one run at once on one core, so that both meet the same noise. CPU time counts a
profiler's threads too. `none` as the profiler shows the method's own error.

    python step.py trivial ours:SimpleProfiler lightning:SimpleProfiler
"""

import argparse
import multiprocessing
import os
import tempfile
import time

import jobs
import pytorch_lightning as pl


def fit(job, name, seconds, barrier, results):
    jobs.quiet()
    model, warm_up, mark = jobs.JOBS[job](), 200 if job == "trivial" else 6, {}

    def each_step(index):
        if index == warm_up:
            barrier.wait(300)
            mark.update(until=time.monotonic() + seconds, cpu_s=time.process_time())
        elif mark and time.monotonic() > mark["until"] and not model.trainer.should_stop:
            results.put((time.process_time() - mark["cpu_s"]) / (index - warm_up))
            model.trainer.should_stop = True

    model.each_step = each_step
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        pl.Trainer(max_epochs=1, profiler=jobs.profiler(name), **jobs.QUIET).fit(model)


def one_round(context, job, name, seconds):
    barrier, queues = context.Barrier(2), [context.Queue(), context.Queue()]
    fits = [
        context.Process(target=fit, args=(job, each, seconds, barrier, q))
        for each, q in zip(("none", name), queues, strict=True)
    ]
    for process in fits:
        process.start()
    found = [queue.get(timeout=600) for queue in queues]
    for process in fits:
        process.join()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs.JOBS)
    parser.add_argument("profilers", nargs="+", help=jobs.profiler.__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    context = multiprocessing.get_context("spawn")
    for name in arguments.profilers:
        rounds = [one_round(context, arguments.job, name, arguments.seconds) for _ in range(arguments.rounds)]
        ratios = [profiled / plain for plain, profiled in rounds]
        print(f"{arguments.job:11}{name:28}step {rounds[0][0] * 1e3:7.2f} ms  {jobs.spread(ratios)}", flush=True)


if __name__ == "__main__":
    main()
