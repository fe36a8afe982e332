import numpy as np
import pytest
from scipy import stats

from fairray.evaluation.bootstrap import OverSeeds
from tests.evaluation.simulation import Cohort, Method


def test_the_allowance_is_bonferronis_for_subjects_and_for_seeds():
    draws = np.random.default_rng(0).normal(0.1, 0.02, (1, 50_000))
    normal = stats.norm.interval(1 - 0.05 / 4, 0.1, 0.02)
    assert OverSeeds(np.array([0.1]), draws).interval(0, 4) == pytest.approx(normal, abs=0.001)
    values = np.array([0.10, 0.14, 0.07, 0.12, 0.16])
    student = list(stats.ttest_1samp(values, 0).confidence_interval(1 - 0.05 / 4))
    assert OverSeeds(values, np.tile(values[:, None], 100)).interval(0, 4) == pytest.approx(
        student, abs=0.003
    )


def test_it_widens_what_must_be_shown_and_excuses_no_harm():
    alone, among = (
        Cohort(1).compare(Method(bias=1.5), Method(harm=0.5), comparisons=count) for count in (1, 20)
    )
    for name in ("gap", "auc", "balanced_accuracy"):
        assert np.ptp(among.change.estimate(name).interval) > 1.3 * np.ptp(
            alone.change.estimate(name).interval
        )
    assert among.change.groups == alone.change.groups and among.harmed == alone.harmed == ["group 0"]
    assert "20 arms are compared with one control" in " ".join(among.caveats)
