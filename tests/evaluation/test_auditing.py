import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from fairlearn.metrics import demographic_parity_difference, equalized_odds_difference, selection_rate
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.calibration import calibration_curve

from fairray.data.groups import Groups
from fairray.evaluation.metrics import equity_scaled
from fairray.evaluation.predictions import Predictions
from tests.evaluation.tables import audit_at, random_table, table


def exactly(value):
    return pytest.approx(value, abs=1e-9, rel=0)


def records(result):
    attribute = result["attributes"]["a"]
    return [result, attribute, *attribute["groups"].values()]


def parts(predictions, result):
    """(record, rows) for the whole split and for each group."""
    groups, codes = result.attributes["a"].groups.values(), predictions.attributes["a"].codes
    return [(result, codes >= -1), *((group, codes == code) for code, group in enumerate(groups))]


@pytest.mark.parametrize("digits", [1, 2, 12])
def test_binary_figures_match_fairlearn_and_scikit_learn(digits):
    predictions = random_table(digits, digits=digits)
    labels, scores, codes = predictions.labels, predictions.scores, predictions.attributes["a"].codes
    result, selected = audit_at(predictions, 0.5, resamples=0), (scores > 0.5).astype(int)
    for record, rows in parts(predictions, result):
        truth, said = labels[rows], selected[rows]
        assert record.count == rows.sum()
        assert record.auc == exactly(metrics.roc_auc_score(truth, scores[rows]))
        assert record.sensitivity == exactly(metrics.recall_score(truth, said))
        assert record.specificity == exactly(metrics.recall_score(truth, said, pos_label=0))
        assert record.selection_rate == exactly(selection_rate(truth, said))
        assert record.accuracy == exactly(metrics.accuracy_score(truth, said))
        assert record.balanced_accuracy == exactly(metrics.balanced_accuracy_score(truth, said))
        assert record.brier == exactly(metrics.brier_score_loss(truth, scores[rows]))
    attribute = result.attributes["a"]
    assert attribute.dpd == exactly(demographic_parity_difference(labels, selected, sensitive_features=codes))
    assert attribute.eodds == exactly(equalized_odds_difference(labels, selected, sensitive_features=codes))
    areas = np.array([group.auc for group in attribute.groups.values()])
    accuracies = np.array([group.accuracy for group in attribute.groups.values()])
    assert (attribute.worst_auc, attribute.auc_gap) == exactly((areas.min(), np.ptp(areas)))
    assert attribute.es_auc == exactly(result.auc / (1 + abs(areas - result.auc).sum()))
    assert attribute.es_accuracy == exactly(result.accuracy / (1 + abs(accuracies - result.accuracy).sum()))


@pytest.mark.parametrize("digits", [1, 12])
def test_multiclass_is_one_against_the_rest_with_mean_auc_and_largest_gap(digits):
    predictions = random_table(0, classes=4, digits=digits)
    labels, scores, codes = predictions.labels, predictions.scores, predictions.attributes["a"].codes
    result, said = audit_at(predictions, None, resamples=0), scores.argmax(axis=1)
    for record, rows in parts(predictions, result):
        areas = metrics.roc_auc_score(np.eye(4)[labels[rows]], scores[rows], average=None)
        assert [of.auc for of in record.by_class.values()] == exactly(areas)
        assert record.auc == exactly(areas.mean())
        assert record.balanced_accuracy == exactly(metrics.balanced_accuracy_score(labels[rows], said[rows]))
    for name, reference in ("eodds", equalized_odds_difference), ("dpd", demographic_parity_difference):
        gaps = [reference(labels == code, said == code, sensitive_features=codes) for code in range(4)]
        assert result.metric(name, "a") == exactly(max(gaps))


def test_es_auc_matches_the_published_example():
    scaled = equity_scaled(np.array([0.6902]), np.array([[0.7242], [0.7078], [0.6741]]))
    assert scaled[0] == pytest.approx(0.6464, abs=5e-5)


def test_calibration_error_weighs_scikit_learns_bins():
    predictions = random_table(1)
    observed, stated = calibration_curve(predictions.labels, predictions.scores, n_bins=10)
    sizes = np.histogram(predictions.scores, 10, (0, 1))[0]
    expected = np.average(abs(observed - stated), weights=sizes[sizes > 0])
    assert audit_at(predictions, 0.5, resamples=0).calibration_error == exactly(expected)


def test_scores_that_are_not_probabilities_have_all_but_calibration():
    predictions = random_table(2)
    plain = audit_at(predictions, 0.5, resamples=0)
    stretched = audit_at(replace(predictions, scores=1e6 * (predictions.scores - 0.5)), 0, resamples=0)
    assert (stretched.auc, stretched.accuracy) == (plain.auc, plain.accuracy)
    assert stretched.calibration_error is None
    assert "not probabilities" in stretched.calibration_error_reason


def test_recall_matches_top_k_accuracy_without_a_label():
    random = np.random.default_rng(0)
    similarity, own, codes = random.normal(size=(200, 30)), random.integers(30, size=200), np.arange(200) % 2
    rank = (similarity >= similarity[np.arange(200), own][:, None]).sum(axis=1)
    predictions = Predictions(subjects=np.arange(200), attributes={"a": Groups(codes, ["x", "y"])}, rank=rank)
    result, means = audit_at(predictions, None, resamples=0), []
    for record, rows in parts(predictions, result):
        recalls = [
            metrics.top_k_accuracy_score(own[rows], similarity[rows], k=k, labels=range(30))
            for k in (1, 5, 10)
        ]
        assert [record.estimate(f"recall_at_{k}").value for k in (1, 5, 10)] == exactly(recalls)
        means.append(np.mean(recalls))
    assert result.attributes["a"].recall_gap == exactly(abs(means[1] - means[2]))
    assert result.auc is None


def test_groups_of_one_class_or_one_row_are_not_estimable_and_the_rest_survives():
    labels = [0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1]
    scores = [0.1, 0.2, 0.8, 0.9, 0.1, 0.3, 0.4, 0.9, 0.2, 0.3, 0.1]
    names = ["full", "half", "one class", "one row", "empty"]
    attribute = audit_at(table(labels, scores, [0] * 4 + [1] * 4 + [2, 2, 3], names=names), 0.5).attributes[
        "a"
    ]
    one_class, one_row = attribute.groups["one class"], attribute.groups["one row"]
    assert (one_class.auc, one_class.sensitivity, one_class.specificity) == (None, None, 1)
    assert one_class.auc_reason == "not estimable: none of 2 rows is labelled 'yes'"
    assert (one_row.count, one_row.sensitivity, one_row.selection_rate) == (1, None, None)
    assert (attribute.eodds, attribute.eodds_left_out) == (0.5, names[2:])
    assert (attribute.dpd, attribute.dpd_left_out) == (0.5, names[3:])


def test_a_gap_with_positives_in_one_group_only_is_not_zero():
    result = audit_at(table([0, 1, 0, 1, 0, 0], [0.1, 0.9, 0.2, 0.8, 0.1, 0.2], [0, 0, 0, 0, 1, 1]), 0.5)
    assert [result.metric(name, "a") for name in ("eodds", "auc_gap", "es_auc")] == [None] * 3


def test_a_class_absent_from_the_split_leaves_the_mean_over_the_others():
    predictions = random_table(3, classes=4)
    predictions = replace(predictions, labels=predictions.labels % 3)
    result = audit_at(predictions, None, resamples=0)
    assert result.auc == exactly(
        metrics.roc_auc_score(np.eye(3)[predictions.labels], predictions.scores[:, :3])
    )
    assert result.by_class["c3"].auc is None


def test_missing_values_are_counted_and_the_counts_add_up():
    full = random_table(4)
    labels, codes = full.labels.copy(), full.attributes["a"].codes.copy()
    labels[:20], codes[10:40] = -1, -1
    result = audit_at(table(labels, full.scores, codes), 0.5, resamples=0)
    attribute = result.attributes["a"]
    assert (result.count, result.missing_labels, attribute.missing) == (300, 20, 30)
    assert sum(group.count for group in attribute.groups.values()) == 270
    assert result.auc == exactly(metrics.roc_auc_score(labels[20:], full.scores[20:]))
    expected = equalized_odds_difference(labels[40:], full.scores[40:] > 0.5, sensitive_features=codes[40:])
    assert attribute.eodds == exactly(expected)


@pytest.mark.parametrize("wobble", [0, 1e-8])
def test_constant_scores_are_a_collapse_and_not_a_gap_of_zero(wobble):
    predictions = random_table(5)
    result = audit_at(
        replace(predictions, scores=0.5 + wobble * (predictions.scores - 0.5)), 0.5, resamples=20
    )
    attribute = result.attributes["a"]
    assert result.collapsed
    for name in ("eodds", "dpd", "auc_gap"):
        assert attribute.estimate(name).value is None and "collapsed" in attribute.estimate(name).reason
    assert attribute.groups["g0"].score_distance is None


def test_one_decision_for_all_voids_the_decision_gaps_only():
    result = audit_at(random_table(6), 1.0, resamples=0)
    assert result.collapsed and result.attributes["a"].eodds is None
    assert result.attributes["a"].auc_gap > 0


def test_without_a_threshold_only_the_decisions_are_unknown():
    result = audit_at(random_table(7), None, resamples=20)
    assert result.auc > 0.5 and not result.collapsed
    assert "no threshold" in result.attributes["a"].eodds_reason


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.data(), st.sampled_from([2, 3]), st.integers(1, 14))
def test_any_table_gives_strict_json_with_a_reason_beside_each_null(data, classes, rows):
    def column(low, high, size=rows):
        return np.array(data.draw(st.lists(st.integers(low, high), min_size=size, max_size=size)))

    scores = column(0, 4) / 4 if classes == 2 else column(0, 4, 3 * rows).reshape(rows, 3) / 4
    predictions = table(column(-1, classes - 1), scores, column(-1, 2), column(0, 9), rank=column(1, 12))
    result = audit_at(predictions, 0.5, resamples=10)
    result = result.to_dict()
    json.dumps(result, allow_nan=False)
    for record in records(result):
        assert all(record.get(f"{name}_reason") for name, value in record.items() if value is None), record
    attribute = result["attributes"]["a"]
    assert attribute["missing"] + sum(group["count"] for group in attribute["groups"].values()) == rows


def test_to_import_the_audit_and_the_verdict_loads_no_heavy_package():
    program = "import sys, fairray.evaluation.auditing, fairray.evaluation.comparison; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert {"numpy", "fairray.evaluation.verdict"} <= loaded
    assert not {"pandas", "scipy", "sklearn", "torch", "matplotlib"} & loaded
