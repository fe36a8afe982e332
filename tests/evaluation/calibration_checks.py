"""The verdict's error rates in simulated studies. They take minutes, so pytest runs them only by name.

pytest tests/evaluation/calibration_checks.py
"""

import pytest

from tests.evaluation.arm_calibration import any_improved
from tests.evaluation.calibration import SCENARIOS, coverage
from tests.evaluation.simulation import Method


@pytest.mark.parametrize(
    "name",
    [
        "no change, erratic seeds",
        "no change, one erratic seed",
        "folds, no change, one erratic seed",
        "gap halved by lowering the best groups' sensitivity",
        "same gap, five of 7 groups move to the middle",
    ],
)
def test_improved_in_at_most_16_of_200_without_a_true_change(name):
    assert SCENARIOS[name].good_verdicts(200) <= 16


def test_improved_in_most_with_a_large_true_change():
    assert SCENARIOS["gap removed, 7 groups"].good_verdicts(60) > 30


def test_improved_in_four_of_five_studies_with_folds_when_the_gap_is_halved():
    assert SCENARIOS["folds, gap halved"].good_verdicts(40) >= 32


def test_of_five_arms_without_a_true_change_any_is_improved_in_at_most_16_of_200_studies():
    found = any_improved("no change, one seed", seeds=1, count=200)
    assert found["allowed"] <= min(16, found["alone"])


def test_equal_groups_are_covered_by_the_intervals_and_seldom_exceed_the_floor():
    counts = coverage(Method(seed_noise=0))
    # Three standard errors from the nominal 190 and 10 of 200.
    for name, count in counts.items():
        assert 1 <= count <= 19 if name.endswith("floor") else count >= 181, counts
