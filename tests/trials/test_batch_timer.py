import itertools
import math

import pytest

from lightning_prof.trials.batch_timer import Batch, BatchTimer


def timed(seconds, measure_s=3, workers=0, per_pass=math.inf, per_update=1):
    timer = BatchTimer(measure_s, workers, 2 * workers, per_pass)
    for index, each in enumerate(seconds):
        timer.add(Batch(each, index % per_pass == 0), (index + 1) % per_update == 0)
        if timer.has_enough:
            return timer
    raise AssertionError("it never had enough")


def test_the_first_update_and_a_second_compilation_are_left_out():
    timer = timed([40, 20, *[1] * 9])
    assert (len(timer.batches), timer.batch_s, timer.epoch_start_s) == (5, 1, None)


def test_whole_updates_are_timed():
    timer = timed(itertools.cycle([1, 1, 1, 5]), per_update=4)
    assert (len(timer.batches), timer.batch_s) == (16, 2)


def test_quick_steps_need_not_fill_the_time():
    assert len(timed([0.125] * 999, measure_s=30).batches) == 49


def test_batches_that_workers_made_during_the_warm_up_are_left_out():
    assert timed([9, *[0.1] * 8, *[0.1, 0.1, 0.1, 1.7] * 9], workers=4).batch_s == pytest.approx(0.5)


def test_a_short_pass_with_workers_is_timed_whole():
    timer = timed(itertools.cycle([4, 2, 2, 2, 1, 1, 1]), workers=2, per_pass=7)
    assert (len(timer.batches), timer.batch_s, timer.epoch_start_s) == (8, 1.5, 2.5)


def test_passes_of_one_batch():
    timer = timed([2] * 9, per_pass=1)
    assert (timer.batch_s, timer.epoch_start_s) == (2, 0)
