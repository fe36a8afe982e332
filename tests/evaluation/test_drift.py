from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from fairray.data.groups import Groups
from fairray.evaluation.drift import Observed, _largest_shift, reference_of, shifts_from


def cohort(random, subjects, most_rows=3, shift=0.0):
    """A subject's rows are nearly the same. `shift` moves the small group alone."""
    owners = np.repeat(np.arange(subjects), random.integers(1, most_rows + 1, subjects))
    groups = (random.random(subjects) < 0.15)[owners]
    places = random.standard_normal((subjects, 8))[owners] + 0.1 * random.standard_normal((len(owners), 8))
    places[groups, 0] += shift
    scores = expit(2 * places[:, :1] - 2)
    attributes = {"size": Groups(groups * 1, ["large", "small"])}
    return Observed(places, places[:, 1] > 2.3, scores, scores > 0.3, ["ill"], attributes, owners)


def alarms(reference, new):
    return {(of.group, of.measure) for of in shifts_from(reference, new) if of.alarm}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study", "month", "named"), [(2000, 300, True), (100, 500, True), (2000, 300, False)]
)
def test_the_same_population_seldom_raises_an_alarm(study, month, named):
    random, raised = np.random.default_rng(0), 0
    for _ in range(100):
        reference, new = reference_of(cohort(random, study), held_out=True), cohort(random, month)
        raised += bool(alarms(reference, new if named else replace(new, subjects=None)))
    assert raised <= 5


def test_a_shift_in_a_small_group_is_found_there_and_not_in_the_other():
    random = np.random.default_rng(0)
    study, new = cohort(random, 2000), cohort(random, 400, shift=1)
    found = alarms(reference_of(study, held_out=True), new)
    assert {("small", "embedding"), ("small", "score"), ("small", "selection_rate")} <= found
    assert "large" not in {group for group, _ in found}
    assert {measure for _, measure in alarms(reference_of(study, held_out=False), new)} == {"embedding"}


def test_a_group_that_the_study_lacks_is_shown_and_not_judged():
    random = np.random.default_rng(0)
    reference, new = reference_of(cohort(random, 30), held_out=True), cohort(random, 400, shift=5)
    assert [of.group for of in reference.groups] == ["", "large"]
    small = [of for of in shifts_from(reference, new) if of.group == "small"]
    assert small and all(of.study is None and of.chance is None and not of.alarm for of in small)


def test_the_limit_of_a_shift_is_a_chi_squares_where_variances_are_equal():
    assert _largest_shift(np.full(8, 0.01), 0.001) == pytest.approx(
        (0.01 * stats.chi2.isf(0.001, 8) / 8) ** 0.5
    )
