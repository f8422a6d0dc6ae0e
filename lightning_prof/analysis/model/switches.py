"""Switches of torch that slow every step."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_prof.analysis.job import Finding, Job
from lightning_prof.analysis.lines import sampled
from lightning_prof.analysis.model import model_time
from lightning_prof.analysis.model.model_time import MODEL
from lightning_prof.analysis.system import cores
from lightning_prof.analysis.units import plural

# Checking each gradient for NaN, and freeing the tracebacks, against the time that recording them takes.
_CHECKS_OF_TRACEBACKS = 0.3
_UNSAMPLED_SHARE = 0.2  # of the model's time, as a low guess for a run without lines


def anomaly_mode(job: Job) -> Iterator[Finding]:
    if not job.settings.detect_anomaly or job.run.main_loop != "train":
        return
    nodes = model_time.nodes_of(job, *MODEL)
    model_s = job.tree.self_s(nodes)
    recording = [stack for stack in job.stacks_in(nodes) if any("traceback" in call.module for call in stack.callees)]
    recording_s = sampled.total_s(recording)
    seconds = max(recording_s * (1 + _CHECKS_OF_TRACEBACKS), _UNSAMPLED_SHARE * model_s * (not recording))
    if not job.matters(seconds):
        return
    evidence = "Autograd's anomaly mode is on: it records a traceback for each operator, and checks each gradient."
    if recording:
        evidence += f" The tracebacks alone take {job.share(recording_s)}."
    advice = (
        "Set Trainer(detect_anomaly=False), and remove any torch.autograd.set_detect_anomaly(True). "
        "Turn it on only to find a NaN that you have seen."
    )
    yield Finding("setting", "detect_anomaly", evidence, advice, min(seconds, model_s), causes=job.causes(nodes))


def threads(job: Job) -> Iterator[Finding]:
    """Threads of one operator wait for each other, so each that has no core holds up all."""
    count = job.settings.torch_threads or 1
    has = cores.of_rank(job)
    machine = job.state.machine
    if count <= has or not job.settings.cores or machine is None or not machine.run_queue_wait_ns:
        return
    waited_s = machine.run_queue_wait_ns / 1e9
    computing_s = job.tree.self_s(job.tree.select(lambda node: node.phase in (*MODEL, "optimizer", "validation")))
    seconds = min(waited_s, computing_s * (1 - has / count))
    if not job.matters(seconds):
        return
    whose = "each rank" if (job.settings.processes_per_node or 1) > 1 else "the job"
    evidence = (
        f"torch runs {count} threads, and {whose} has {plural(has, 'core')}: "
        f"training waited for a core for {job.share(waited_s)}."
    )
    advice = f"Call torch.set_num_threads({has}) at the start of the script, or set OMP_NUM_THREADS={has}."
    yield Finding("setting", "torch.set_num_threads", evidence, advice, seconds, effect="rounding")
