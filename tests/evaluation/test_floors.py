from itertools import combinations, product

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from fairray.evaluation.floors import _Errors, _Shuffler, noise_floors
from tests.evaluation.tables import at, random_table, table


def floors(predictions, gap, draws=10_000):
    return noise_floors(at(predictions, 0.5), predictions.attributes["a"], [gap], draws, seed=0)[gap]


@pytest.mark.parametrize("gap", ["dpd", "recall_gap"])
def test_the_floor_of_a_rate_follows_the_hypergeometric_law(gap):
    selected = np.arange(200) < 80
    codes = (np.arange(200) % 4 > 0).astype(int)
    predictions = table(np.arange(200) % 2, selected * 1.0, codes, rank=np.where(selected, 1, 11))
    counts = np.arange(51)
    chances, gaps = stats.hypergeom.pmf(counts, 200, 80, 50), abs(counts / 50 - (80 - counts) / 150)
    found = floors(predictions, gap)
    assert found.mean == pytest.approx(chances @ gaps, abs=0.002)
    assert found.p95 == pytest.approx(np.quantile(gaps, 0.95, weights=chances, method="inverted_cdf"))


def test_error_floors_equal_the_mean_over_every_permutation_within_labels():
    labels = np.array([0, 0, 0, 0, 0, 1, 1, 1, 1])
    scores = np.array([0.1, 0.4, 0.4, 0.6, 0.7, 0.4, 0.6, 0.8, 0.9])
    predictions, area_gaps, error_gaps = table(labels, scores, [0, 0, 0, 1, 1, 0, 1, 1, 1]), [], []
    for negatives, positives in product(combinations(range(5), 3), combinations(range(5, 9), 1)):
        first = np.isin(np.arange(9), negatives + positives)
        area_gaps.append(np.ptp([roc_auc_score(labels[rows], scores[rows]) for rows in (first, ~first)]))
        rates = [
            [(scores[rows & (labels == code)] > 0.5).mean() for code in (0, 1)] for rows in (first, ~first)
        ]
        error_gaps.append(np.ptp(rates, axis=0).max())
    assert floors(predictions, "auc_gap").mean == pytest.approx(np.mean(area_gaps), abs=0.01)
    assert floors(predictions, "eodds").mean == pytest.approx(np.mean(error_gaps), abs=0.01)


def test_permuted_multiclass_auc_matches_scikit_learn_with_ties():
    predictions = random_table(0, classes=3, digits=1)
    shuffler = _Shuffler(predictions, predictions.attributes["a"], True, predictions.labels)
    (codes,) = shuffler(2, seed=0)
    areas = _Errors(predictions, None, shuffler, with_auc=True)(codes)["auc"]
    for group, draw in np.ndindex(3, 2):
        rows = codes[draw] == group
        expected = roc_auc_score(np.eye(3)[predictions.labels[rows]], predictions.scores[rows])
        assert areas[group, draw] == pytest.approx(expected, abs=1e-12)
