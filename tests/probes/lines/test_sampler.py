import gc
import random
import sys
import threading
import time
import weakref

import pytest
from toys import eventually

from lightning_prof.probes.lines import snapshot
from lightning_prof.probes.lines.line_counter import LineCounter
from lightning_prof.probes.lines.sampler import Sampler


class Keeping(Sampler):
    def __init__(self):
        super().__init__()
        self.taken = []
        self.errors = []

    def interval_s(self):
        return 0.004

    def take(self, stack, weight_s):
        self.taken.append(([code.co_name for code, _, _ in snapshot.frames_in(stack)], weight_s))

    def fail(self, error):
        self.errors.append(error)


@pytest.fixture
def sampler():
    before = sys.getswitchinterval()
    running = Keeping()
    running.start()
    yield running
    running.stop()
    sys.setswitchinterval(before)


def test_it_sees_python_that_never_gives_up_the_lock(sampler):
    """Each stretch is shorter than the interpreter's own wait, so a plain sampling thread sees only the sleep."""

    def spin():
        until = time.perf_counter() + 0.002
        while time.perf_counter() < until:
            pass

    def seen_in_200_samples():
        sampler.taken.clear()
        while len(sampler.taken) < 200:
            spin()
            time.sleep(0.0005)
        return sum(names[-1] == "spin" for names, _ in sampler.taken)

    assert any(seen_in_200_samples() > 40 for _ in range(10))  # it sees fewer while others have both cores


def test_it_leaves_the_interpreter_and_the_random_state_as_they_were(sampler):
    state = random.getstate()
    eventually(lambda: len(sampler.taken) > 20)
    sampler.stop()
    eventually(lambda: not sampler._thread.is_alive())
    assert (sys.getswitchinterval(), random.getstate(), gc.isenabled()) == (pytest.approx(0.005), state, True)


def test_a_switch_interval_that_the_user_sets_stays(sampler):
    sys.setswitchinterval(0.02)
    seen = len(sampler.taken)
    eventually(lambda: len(sampler.taken) > seen + 5)
    sampler.stop()
    eventually(lambda: not sampler._thread.is_alive())
    assert sys.getswitchinterval() == pytest.approx(0.02)


def test_a_collector_that_is_off_stays_off():
    gc.disable()
    try:
        assert snapshot.take(threading.get_ident())
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_sample_keeps_no_local_alive():
    def step():
        local = threading.Event()
        return weakref.ref(local), snapshot.take(threading.get_ident())

    reference, stack = step()
    assert "step" in [code.co_name for code, _, _ in snapshot.frames_in(stack)]
    assert reference() is None


def test_it_ends_with_its_thread():
    made = []

    def briefly():
        made.append(Keeping())
        made[0].start()

    thread = threading.Thread(target=briefly)
    thread.start()
    thread.join()
    eventually(lambda: not made[0]._thread.is_alive())
    assert made[0].errors == []


def test_lines_are_counted_while_greenlets_switch():
    gevent = pytest.importorskip("gevent")

    def work(rounds):
        for _ in range(rounds):
            gevent.sleep(0)

    earlier = gevent.spawn(work, 50)
    gevent.sleep(0)
    for _ in range(2):  # each time one begins before the count, and one goes on after it
        counter = LineCounter([work.__code__])
        counter.start()
        later = gevent.spawn(work, 50)
        gevent.joinall([gevent.spawn(work, 10), gevent.spawn(work, 10)], raise_error=True)
        counter.stop()
    gevent.joinall([earlier, later], raise_error=True)
    assert sys.gettrace() is None
    assert max(line.runs for line in counter.result("train", 0)) >= 20
