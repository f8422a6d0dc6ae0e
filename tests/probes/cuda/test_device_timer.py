"""The timer's logic, against a simulated asynchronous device with known answers."""

import gc
import os

import pytest
from simulated_gpu import Simulated, on_gpu
from synthetic import BACKWARD, FETCH, FORWARD, Script

from lightning_prof.probes.cuda import device_timer
from lightning_prof.probes.cuda.device_timer import DeviceTimer
from lightning_prof.probes.cuda.probe import Gauges

LOGGER = "[Callback]LossPrinter.on_train_batch_end"


def train(forward_s, backward_s, data_s=0.0005, syncs=False, steps=200, drift=0.0, each_step=lambda device, step: None):
    """The host launches forward in 2 ms and backward in 3 ms, and is never more than 60 ms ahead."""
    script = Script(device="cuda")
    device, timer = on_gpu(script, drift)

    def launching(device_s, host_s):
        def cost(step):
            if host_s == 0.002:
                each_step(device, step)
            with script.inside(FORWARD if host_s == 0.002 else BACKWARD):
                device.launch(device_s)
                script.clock.wait(max(host_s, device.remaining_s() - 0.06))

        return cost

    costs = {FETCH["train"]: data_s, FORWARD: launching(forward_s, 0.002), BACKWARD: launching(backward_s, 0.003)}
    script.train(steps, costs | {LOGGER: lambda step: syncs and device.remaining_s() + 1e-5})
    script.clock.wait(device.remaining_s())
    timer.close()
    return script.run(), device


def per_step(run, phase, key):
    device = run.to_dict()["cuda"]
    return device["phases"][phase][key] / device["timed_steps"]


def kinds(run):
    return [(finding["kind"], finding["culprit"]) for finding in run.to_dict()["findings"]]


@pytest.mark.parametrize("drift", [0, 5e-5, -5e-5])
def test_device_time_is_by_phase_while_the_host_runs_ahead(drift):
    run, _ = train(0.010, 0.020, drift=drift)
    assert per_step(run, "forward", "device_s") == pytest.approx(0.010, rel=1e-3)
    assert per_step(run, "backward", "device_s") == pytest.approx(0.020, rel=1e-3)
    assert per_step(run, "data", "idle_s") < 1e-5
    assert kinds(run) == []
    assert "A step on Simulated GPU" in run.summary()


def test_device_spans_lie_on_the_hosts_clock():
    run, _ = train(0.010, 0.020, steps=3)
    spans = [(start / 1e6, ns / 1e6) for name, start, ns in run.lead.state.cuda.spans if name == BACKWARD]
    assert spans[0] == (10.5, 20)
    assert spans[-1] == (70.5, 20)


def test_a_wait_for_kernels_is_not_blamed_on_the_callback():
    run, _ = train(0.010, 0.020, syncs=True)
    assert run.to_dict()["phases"]["callbacks"] > 0.7 * run.lead.wall_s
    assert per_step(run, "callbacks", "waited_s") == pytest.approx(0.025, rel=0.02)
    assert kinds(run) == []


def test_a_sync_that_exposes_the_loader_is_a_host_sync():
    run, _ = train(0.020, 0.040, data_s=0.005, syncs=True)
    assert kinds(run) == [("host_sync", "LossPrinter.on_train_batch_end")]
    assert run.to_dict()["findings"][0]["saving_s"] == pytest.approx(200 * 0.005, rel=0.02)


def test_loading_that_hides_behind_the_queue_is_no_finding():
    assert kinds(train(0.010, 0.020, data_s=0.015)[0]) == []


def test_loading_that_starves_the_device_is_one_finding_for_the_idle_time():
    run, _ = train(0.010, 0.020, data_s=0.045)
    assert kinds(run) == [("data", "Crops.__getitem__")]
    assert per_step(run, "data", "idle_s") == pytest.approx(0.020, rel=0.02)
    assert run.to_dict()["findings"][0]["saving_s"] == pytest.approx(200 * 0.020, rel=0.05)


def test_tiny_kernels_mean_small_batches():
    (finding,) = train(0.0002, 0.0004, steps=400)[0].to_dict()["findings"]
    assert finding["kind"] == "device_idle"
    assert "batch_size=64 (it is 32)" in finding["advice"]


def test_the_pool_is_bounded_and_skipped_steps_are_disclosed():
    script = Script()
    device = Simulated(script.clock)
    script.session.recorder.attach(timer := DeviceTimer(script.session, device, fitting=True))
    script.session.contributors.append(timer)
    device.launch(1000)
    figures = script.train(500).run().to_dict()["cuda"]
    assert 400 < device.events_made <= device_timer.POOL_SIZE
    assert (figures["timed_steps"], figures["skipped_steps"]) == (0, 500)


def test_it_stays_out_of_graph_capture():
    run, _ = train(
        0.001, 0.001, 0.02, steps=20, each_step=lambda device, step: setattr(device, "capturing", step in (5, 6))
    )
    assert run.to_dict()["notes"] == []
    assert run.to_dict()["cuda"]["skipped_steps"] == 3


def test_device_memory_that_grows_is_a_leak():
    run, _ = train(0.010, 0.020, each_step=lambda device, step: setattr(device, "allocated", step * 2 * 10**6))
    (finding,) = run.to_dict()["findings"]
    assert "GPU memory grows by 2.00 MB a batch" in finding["evidence"]


def test_gauges_without_a_driver_are_unmeasured():
    gauges = Gauges("00000000-0000-0000-0000-000000000000")
    assert gauges.read() == (-1, -1, -1)
    gauges.close()


def test_no_event_outlives_the_stage():
    script = Script(device="cuda")
    device, timer = on_gpu(script)
    script.train(20)
    device.launch(1000)
    script.train(5)
    assert len(device.events) > 20
    timer.close()
    assert not device.events


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_worker_destroys_no_event():
    script = Script(device="cuda")
    device = on_gpu(script)[0]
    script.train(20)
    if (worker := os.fork()) == 0:
        script.session.recorder.forked()
        del script
        gc.collect()
        os._exit(len(device.events) != device.events_made)
    assert os.waitpid(worker, 0)[1] == 0


def test_a_step_that_compiles_is_not_the_devices_time():
    script = Script(device="cuda")
    device, timer = on_gpu(script)

    def forward(step):
        with script.inside(FORWARD):
            if step == 0:
                timer.leave_out_step()
                script.spend("[Compiler]compile", 30)
            device.launch(0.01)
            script.clock.wait(0.01)

    script.train(50, {FORWARD: forward})
    timer.close()
    assert per_step(script.run(), "forward", "device_s") == pytest.approx(0.01)


def test_a_step_with_many_collectives_is_still_timed():
    script = Script(device="cuda")
    _, timer = on_gpu(script)

    def reduce_metrics(step):
        for _ in range(80):
            script.spend("[Communication]reduce", 1e-4)

    script.train(20, {FETCH["train"]: reduce_metrics})
    timer.close()
    assert script.run().to_dict()["cuda"]["timed_steps"] == 20
