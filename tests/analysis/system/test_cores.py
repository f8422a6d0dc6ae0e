import pytest
from synthetic import Script

from lightning_prof.analysis.job import Job
from lightning_prof.analysis.system import cores
from lightning_prof.analysis.thresholds import Thresholds


@pytest.mark.parametrize(("busy_cores", "samples", "is_idle"), [(1.03, 50, True), (1.8, 50, False), (1, 0, False)])
def test_torchs_threads_are_idle_if_only_the_training_thread_is_seen_to_work(busy_cores, samples, is_idle):
    run = Script(device="cpu", torch_threads=2).train().memory(lambda _: 100, samples, busy_cores).run()
    assert cores.leaves_threads_idle(Job(run, run.lead, Thresholds())) is is_idle
