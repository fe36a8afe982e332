import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from fairray.errors import UserError
from fairray.evaluation.probe import linear_probe


def blobs(seed, rows, classes=2, width=10, distance=1.0):
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=rows)
    return random.normal(size=(rows, width)) + distance * np.eye(width)[labels], labels


def test_the_probe_nears_the_best_possible_auc():
    probe = linear_probe(*blobs(0, 2000), *blobs(1, 500), 2)
    features, labels = blobs(2, 20_000)
    assert roc_auc_score(labels, probe(features)[:, 1]) == pytest.approx(norm.cdf(1), abs=0.01)


def test_validation_chooses_strong_regularisation_for_noise():
    probe = linear_probe(*blobs(0, 100, width=80, distance=0), *blobs(1, 500, width=80, distance=0), 2)
    assert probe(blobs(2, 500, width=80)[0])[:, 1].std() < 0.1


def test_unlabelled_rows_are_ignored_and_an_unseen_class_scores_zero():
    (features, labels), validation = blobs(0, 300), blobs(1, 100, classes=3)
    padded = np.vstack([features, 50 + features]), np.concatenate([2 * labels, np.full(300, -1)])
    scores = linear_probe(*padded, *validation, 3)(features)
    assert np.array_equal(scores, linear_probe(features, 2 * labels, *validation, 3)(features))
    assert not scores[:, 1].any() and scores.sum(axis=1) == pytest.approx(1)


def test_a_single_training_class_is_refused():
    with pytest.raises(UserError, match="two classes"):
        linear_probe(*blobs(0, 20, classes=1), *blobs(1, 20), 2)
