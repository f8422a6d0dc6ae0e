"""A probe is a small class, its record, and a line in the list."""

from toys import doing, eventually, fit, our_warnings

from lightning_prof import SimpleProfiler, load, native
from lightning_prof.probes import registry
from lightning_prof.probes.probe import Probe


def test_a_probes_callbacks_run_in_order_and_on_the_right_threads(monkeypatch):
    calls = []

    class Listening(Probe):
        def start(self):
            self.listen()

    for name in ("use_device", "enter_loop", "begin_step", "stop", "unhook", "tick"):
        setattr(
            Listening, name, lambda *_, name=name, **__: calls.append((name, native.running.get(native.get_ident())))
        )
    monkeypatch.setattr(registry, "PROBES", [*registry.PROBES, Listening])
    fit(SimpleProfiler(), doing(lambda *_: eventually(lambda: ("tick", "monitor") in calls)), batches=2)
    here = [name for name, thread in calls if thread is None]
    assert here == ["use_device", "enter_loop", "begin_step", "begin_step", "stop", "unhook"]


def test_a_probe_that_cannot_be_made_costs_one_warning(monkeypatch, recwarn):
    broken = type("Broken", (Probe,), {"name": "Counting", "__init__": lambda *_: 1 / 0})
    monkeypatch.setattr(registry, "PROBES", [broken, *registry.PROBES])
    fit(SimpleProfiler())
    assert ["Counting failed" in each for each in our_warnings(recwarn)] == [True]
    assert load(".").complete


def test_the_machine_is_measured():
    def work(loop, index):
        eventually(lambda: getattr(profiler.run.lead.state.machine, "reference_loop_ns", None))

    fit(profiler := SimpleProfiler(), doing(work), batches=1)
    machine = load(".").lead.state.machine
    assert 0 < machine.reference_loop_ns < machine.observed_ns
    assert 0 <= (machine.run_queue_wait_ns or 0) < machine.observed_ns
