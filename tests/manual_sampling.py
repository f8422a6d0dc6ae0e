"""Line samples that a test takes by hand, so that it knows their number, their line and their weight.

Only the schedule and the sampler's clock are replaced. The sampler's real thread reads the real stack.
"""

import os
import queue
import threading

import pytest

from lightning_prof.probes.lines.sampler import Sampler

DEADLINE_S = 120
_POLL_S = 0.01
_samplers = {}  # by process and sampled thread
_now_s = 0


def install(monkeypatch=None):
    """From now on, samplers take a sample only at `sample()`. A script needs no `monkeypatch`."""
    monkeypatch = monkeypatch or pytest.MonkeyPatch()
    start = Sampler.start

    def start_and_register(sampler):
        sampler.requests = queue.SimpleQueue()
        _samplers[os.getpid(), sampler._target] = sampler
        start(sampler)

    monkeypatch.setattr(Sampler, "start", start_and_register)
    monkeypatch.setattr(Sampler, "_samples", _requested_samples)
    monkeypatch.setattr(Sampler, "_clock", staticmethod(lambda: _now_s))
    # No garbage collection delays these samples, so none may claim one that comes just after it.
    monkeypatch.setattr("lightning_prof.recording.timestamps._MAX_GIL_HANDOVER_NS", 0)


def sample(weight_s=1):
    """Have the calling line sampled once, and move the sampler's clock on by `weight_s`.

    Returns whether a sampler took it. A worker sends a message every second, so by default after each sample.
    """
    sampler = _samplers.get((os.getpid(), threading.get_ident()))
    if sampler is None:
        return False
    taken = threading.Event()
    sampler.requests.put((weight_s, taken))
    for _ in range(round(DEADLINE_S / _POLL_S)):
        if taken.wait(_POLL_S) or not sampler._thread.is_alive():
            return taken.is_set()
    raise TimeoutError("the sampler did not take the sample")


def _requested_samples(sampler):
    global _now_s
    while sampler._running.locked():
        try:
            weight_s, taken = sampler.requests.get(timeout=_POLL_S)
        except queue.Empty:
            continue
        _now_s += weight_s
        yield _without_this_module(sampler._read_stack()), weight_s
        taken.set()


def _without_this_module(stack):
    outermost = max(index for index, field in enumerate(stack) if field is globals())
    return stack[outermost + 1 :]


class SampledWhenCopied:
    """Gives a sample inside a library: in `copy.deepcopy`."""

    def __deepcopy__(self, memo):
        sample()
        return self


class SampledWhenUnpickled(int):
    """As a dataset's index, it gives a sample of a worker that is still reading its queue of work."""

    def __reduce__(self):
        return _sample_and_return, (int(self),)


def _sample_and_return(value):
    sample()
    return value


def manual_ticks(monkeypatch, probe_type):
    """The probe skips the monitor thread's ticks. The function that is returned lets one through, and waits for it."""
    tick = probe_type.tick
    requests = []

    def tick_if_requested(probe):
        if requests:
            tick(probe)
            requests.pop().set()

    def tick_once():
        done = threading.Event()
        requests.append(done)
        assert done.wait(DEADLINE_S)

    monkeypatch.setattr(probe_type, "tick", tick_if_requested)
    return tick_once
