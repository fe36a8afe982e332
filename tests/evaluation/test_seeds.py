import numpy as np
import pytest
from scipy import stats

from fairray.evaluation.bootstrap import OverSeeds

VALUES = np.array([0.10, 0.14, 0.07, 0.12, 0.16])


def test_without_subject_noise_the_interval_is_students():
    interval = OverSeeds(VALUES, np.tile(VALUES[:, None], 100)).interval(seed=0)
    assert interval == pytest.approx(list(stats.ttest_1samp(VALUES, 0).confidence_interval()), abs=0.002)


def test_identical_seeds_do_not_shrink_the_subjects_part():
    draws = np.random.default_rng(0).normal(0.1, 0.02, 20_000)
    interval = OverSeeds(np.full(5, 0.1), np.tile(draws, (5, 1))).interval(seed=0)
    assert interval == pytest.approx(stats.norm.interval(0.95, 0.1, 0.02), abs=0.002)


def test_there_is_no_interval_when_many_resamples_lose_the_figure():
    draws = np.where(np.arange(100) < 10, np.nan, 0.1)
    assert OverSeeds(np.array([0.1]), draws[None]).interval(seed=0) is None
