"""The sampler's thread and its schedule. benchmarks/sampling.py measures how accurate the sampled shares are."""

import gc
import itertools
import random
import sys
import threading
import time

import pytest
from manual_sampling import DEADLINE_S

from lightning_prof import native
from lightning_prof.probes.lines import snapshot
from lightning_prof.probes.lines.sampler import Sampler, Schedule


class Recording(Sampler):
    """Keeps the innermost function and the weight of its samples, and stops after `count` of them."""

    def __init__(self, count, interval_s=0.004):
        super().__init__()
        self.count = count
        self.slot_s = interval_s
        self.functions = []
        self.weights_s = []
        self.errors = []

    def interval_s(self):
        return self.slot_s

    def on_sample(self, stack, weight_s):
        self.functions.append([code.co_name for code, _, _ in snapshot.frames_in(stack)][-1])
        self.weights_s.append(weight_s)
        if len(self.weights_s) == self.count:
            self.request_stop()

    def on_error(self, error):
        self.errors.append(error)

    def join(self):
        self._thread.join(DEADLINE_S)
        assert not self._thread.is_alive()

    def run(self):
        self.start()
        self.join()
        return self


class OnFakeClock(Recording):
    """Samples are due in the middle of each slot. `delays_s` is how long each of the first has to wait for the GIL."""

    def __init__(self, count, interval_s=1, delays_s=()):
        super().__init__(count, interval_s)
        self.now_s = 0
        self.delays_s = list(delays_s)
        self.log = []
        self._uniform = lambda: 0.5

    def _clock(self):
        return self.now_s

    def _wait_for_stop(self, timeout_s):
        self.now_s += timeout_s
        self.note("waited")
        return False

    def _sleep(self, seconds):
        self.now_s += seconds + (self.delays_s.pop(0) if self.delays_s else 0)
        self.note("slept")

    def on_sample(self, stack, weight_s):
        self.note("sampled")
        super().on_sample(stack, weight_s)

    def note(self, event):
        self.log.append((event, round(self.now_s * 1e3), switch_interval_us()))


def switch_interval_us():
    return round(sys.getswitchinterval() * 1e6)


@pytest.fixture(autouse=True)
def default_switch_interval():
    sys.setswitchinterval(0.005)
    yield
    sys.setswitchinterval(0.005)


def test_each_slot_has_one_sample_at_its_random_point():
    schedule = Schedule(100, iter([4, 4, 8, 8]).__next__, iter([0.25, 0.75, 0.5, 0]).__next__)
    samples = [(schedule.due_s, schedule.advance(schedule.due_s)) for _ in range(3)]
    assert samples == [(101, 4), (107, 4), (112, 8)]


@pytest.mark.parametrize(("sampled_at_s", "weight_s", "next_s"), [(2.9, 2, 3), (3, 4, 5), (10, 10, 11)])
def test_a_late_sample_has_the_weight_of_all_that_were_due(sampled_at_s, weight_s, next_s):
    schedule = Schedule(0, lambda: 2, lambda: 0.5)
    assert (schedule.advance(sampled_at_s), schedule.due_s) == (weight_s, next_s)


def test_a_call_that_holds_the_gil_gets_the_time_for_which_the_sampler_waited():
    assert OnFakeClock(3, delays_s=[0, 3.25]).run().weights_s == [1, 4, 1]


def test_the_switch_interval_is_short_only_for_6_ms_before_each_sample():
    assert OnFakeClock(2).run().log == [
        ("waited", 494, 5000),
        ("slept", 500, 47),
        ("sampled", 500, 5000),
        ("waited", 1494, 5000),
        ("slept", 1500, 47),
        ("sampled", 1500, 5000),
    ]


def test_a_sample_that_is_due_within_6_ms_needs_no_early_wake_up():
    assert OnFakeClock(1, interval_s=0.004).run().log == [("slept", 2, 47), ("sampled", 2, 5000)]


def test_python_that_never_releases_the_gil_is_sampled():
    """With a switch interval longer than the deadline, only a sampler that shortens it gets the GIL in time."""
    asleep = threading.Event()
    alarm = native.Lock()
    alarm.acquire()

    class WokenByTest(OnFakeClock):
        def _sleep(self, seconds):
            asleep.set()
            alarm.acquire()

    def spin():
        deadline_s = time.monotonic() + DEADLINE_S
        alarm.release()
        while not sampler.functions and time.monotonic() < deadline_s:
            pass

    sys.setswitchinterval(2 * DEADLINE_S)
    sampler = WokenByTest(1)
    sampler.start()
    assert asleep.wait(DEADLINE_S)
    spin()
    sampler.join()
    assert sampler.functions == ["spin"]


def test_the_switch_interval_the_random_state_and_the_garbage_collector_are_left_as_they_were():
    state = random.getstate()
    sampler = Recording(20).run()
    assert (len(sampler.weights_s), sampler.errors) == (20, [])
    assert (switch_interval_us(), random.getstate(), gc.isenabled()) == (5000, state, True)


@pytest.mark.parametrize("during", ["waited", "slept", "sampled"])
def test_a_switch_interval_that_the_user_sets_stays(during):
    class UserSetsItOnce(OnFakeClock):
        def note(self, event):
            if event == during and not self.weights_s:
                sys.setswitchinterval(0.02)

    UserSetsItOnce(3).run()
    assert switch_interval_us() == 20_000


def test_an_error_ends_the_sampler_and_restores_the_switch_interval():
    class Failing(OnFakeClock):
        def calls_at_sample(self):
            return itertools.starmap(divmod, [(1, 0)])

    sampler = Failing(3).run()
    assert [type(error) for error in sampler.errors] == [ZeroDivisionError]
    assert (sampler.weights_s, switch_interval_us(), gc.isenabled()) == ([], 5000, True)


def test_stopping_does_not_wait_for_the_next_sample():
    waiting = threading.Event()

    class Seldom(Recording):
        def _wait_for_stop(self, timeout_s):
            waiting.set()
            return super()._wait_for_stop(timeout_s)

    sampler = Seldom(1, interval_s=100 * DEADLINE_S)
    sampler._uniform = lambda: 0.5
    sampler.start()
    assert waiting.wait(DEADLINE_S)
    sampler.stop()
    sampler.join()
    assert (sampler.weights_s, sampler.errors) == ([], [])


def test_the_sampler_ends_with_the_thread_that_it_samples():
    samplers = []

    def start_and_end():
        samplers.append(Recording(count=None))
        samplers[0].start()

    thread = threading.Thread(target=start_and_end)
    thread.start()
    thread.join()
    samplers[0].join()
    assert samplers[0].errors == []
