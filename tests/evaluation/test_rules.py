import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_curve

from fairray.errors import UserError
from tests.evaluation.tables import audit_at, choose_threshold, random_table, table


@pytest.mark.parametrize("digits", [0, 1, 2, 12])
def test_the_threshold_reaches_the_best_balanced_accuracy_on_the_roc_curve(digits):
    predictions = random_table(digits, digits=digits)
    false_positives, true_positives, _ = roc_curve(predictions.labels, predictions.scores)
    reached = balanced_accuracy_score(predictions.labels, predictions.scores > choose_threshold(predictions))
    assert reached == pytest.approx((1 + (true_positives - false_positives).max()) / 2)


def test_the_threshold_lies_halfway_and_ignores_unlabelled_rows():
    assert choose_threshold(table([0, 1, -1], [0.2, 0.6, 0.5], [0, 0, 0])) == pytest.approx(0.4)


def test_the_threshold_separates_neighbouring_floats():
    low = np.nextafter(1.0, 0)
    assert low <= choose_threshold(table([0, 1], [low, 1.0], [0, 0])) < 1.0


def test_there_is_no_threshold_for_three_classes_or_for_one():
    assert choose_threshold(random_table(0, classes=3)) is None
    assert choose_threshold(table([1, 1], [0.2, 0.6], [0, 0])) is None


def test_a_score_at_the_threshold_is_not_selected():
    assert audit_at(table([0, 1], [0.5, 0.6], [0, 0]), 0.5, resamples=0).selection_rate == 0.5


def test_a_threshold_that_is_not_a_number_is_refused():
    with pytest.raises(UserError, match="finite"):
        audit_at(random_table(0), float("nan"), resamples=0)
