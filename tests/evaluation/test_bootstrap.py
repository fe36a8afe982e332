import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import recall_score, roc_auc_score

from fairray.evaluation import bootstrap
from fairray.evaluation.metrics import Tally
from tests.evaluation.tables import at, audit_at, random_table, table


def test_a_weighted_draw_equals_scikit_learn_on_the_resampled_subjects():
    subjects = np.arange(300) // 3
    predictions = random_table(0, digits=1, subjects=subjects)
    groups = predictions.attributes["a"]
    weights = np.random.default_rng(0).multinomial(100, [0.01] * 100, size=3).T
    figures = Tally(at(predictions, 0.5), groups)(weights.astype(float))
    for code, draw in np.ndindex(3, 3):
        rows = np.repeat(np.arange(300), weights[subjects, draw] * (groups.codes == code))
        labels, scores = predictions.labels[rows], predictions.scores[rows]
        assert figures["auc"][code, draw] == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)
        assert figures["sensitivity"][code, draw] == pytest.approx(recall_score(labels, scores > 0.5))


def test_a_rates_interval_is_close_to_the_binomial_one():
    result = audit_at(random_table(1, rows=2000), 0.5, resamples=2000)
    reference = stats.binomtest(round(result.accuracy * 2000), 2000).proportion_ci(method="wilson")
    assert result.accuracy_interval == pytest.approx(list(reference), abs=0.002)


def test_repeating_each_subjects_rows_adds_no_certainty():
    once = random_table(2)
    rows = np.repeat(np.arange(300), 4)
    repeated = table(once.labels[rows], once.scores[rows], once.attributes["a"].codes[rows], subjects=rows)
    first, second = audit_at(once, 0.5, resamples=200), audit_at(repeated, 0.5, resamples=200)
    assert second.auc_interval == pytest.approx(first.auc_interval)
    for key in ("eodds_interval", "eodds_floor", "dpd_floor", "auc_gap_floor"):
        assert getattr(second.attributes["a"], key) == pytest.approx(getattr(first.attributes["a"], key))


def test_a_perfect_rate_gets_the_exact_interval_and_not_certainty():
    result = audit_at(table([1] * 8 + [0] * 3, [0.9] * 8 + [0.1, 0.2, 0.8], [0] * 11), 0.5, resamples=100)
    assert result.sensitivity_interval == pytest.approx(list(stats.binomtest(8, 8).proportion_ci()))
    assert result.specificity_interval is None


def test_a_gaps_interval_reaches_zero_for_equal_groups_but_not_for_unequal_ones():
    base = random_table(3, rows=200)
    labels, scores, codes = np.tile(base.labels, 3), np.tile(base.scores, 3), np.repeat([0, 1, 2], 200)
    equal = audit_at(table(labels, scores, codes), 0.5, resamples=200).attributes["a"]
    unequal = audit_at(table(labels, scores + 0.15 * codes, codes), 0.5, resamples=200).attributes["a"]
    assert equal.eodds_interval[0] == 0 < equal.eodds_interval[1]
    assert 0 < unequal.eodds_interval[0] < unequal.eodds < unequal.eodds_interval[1]


def test_the_seed_decides_the_intervals_and_the_batch_size_does_not(monkeypatch):
    predictions = random_table(4)
    first = audit_at(predictions, 0.5, resamples=50).auc_interval
    assert audit_at(predictions, 0.5, resamples=50, seed=1).auc_interval != first
    monkeypatch.setattr(bootstrap, "BATCH_CELLS", 2100)
    assert audit_at(predictions, 0.5, resamples=50).auc_interval == first
