import math
import random

import pytest

from lightning_prof.analysis.comparison.speed_up import Prior, SpeedUp, difference_error, log_error


def test_students_interval_for_two_groups():
    assert difference_error([1, 2, 3], [5, 6, 7]) == pytest.approx(2.78 * math.sqrt(2 / 3))


def test_single_values_show_no_noise_unless_a_prior_or_other_groups_do():
    assert difference_error([1], [2]) == 0
    assert difference_error([1], [2], prior=Prior(0.5, 3)) == pytest.approx(3.18 * 0.5 * math.sqrt(2))
    assert difference_error([1], [2], others=[[4, 5, 6]]) == pytest.approx(4.30 * math.sqrt(2))


@pytest.mark.parametrize(
    ("b_s", "error", "verdict"),
    [(0.5, 0.1, "faster"), (2, 0.1, "slower"), (0.9, 0.2, "no clear difference"), (1.01, 0, "no clear difference")],
)
def test_the_verdict_needs_the_whole_interval_and_is_symmetric(b_s, error, verdict):
    opposite = {"faster": "slower", "slower": "faster"}.get(verdict, verdict)
    assert SpeedUp.between([1], [b_s], error).verdict == verdict
    assert SpeedUp.between([b_s], [1], error).verdict == opposite


def test_a_large_regression_does_not_hide_behind_a_wide_interval():
    assert SpeedUp.between([1], [1.3], 0.05).is_slower_by_over(0.1)
    assert not SpeedUp.between([1], [1.3], 0.5).is_slower_by_over(0.1)
    assert SpeedUp.between([1], [1.7], 0.5).is_slower_by_over(0.1)


def test_the_interval_holds_the_true_speed_up_95_times_in_100():
    draw = random.Random(0).lognormvariate
    held = 0
    for _ in range(1000):
        a_s, b_s = ([mean_s * draw(0, 0.1) for _ in range(3)] for mean_s in (3, 2))
        found = SpeedUp.between(a_s, b_s, log_error(a_s, b_s))
        held += found.low < 1.5 < found.high
    assert 930 < held < 970
