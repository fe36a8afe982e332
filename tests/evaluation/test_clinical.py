"""Thresholds at a stated rate, predictive values, average precision, counts and calibration."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import equalized_odds_difference
from scipy.special import expit
from sklearn import metrics
from sklearn.calibration import calibration_curve

import fairray
from fairray.data.groups import Groups
from fairray.evaluation.comparison import compare
from fairray.evaluation.metrics import Tally
from fairray.evaluation.rules import Threshold
from tests.evaluation.tables import at, audit_at, random_table, table


def exactly(value):
    return pytest.approx(value, abs=1e-9, rel=0)


def rates(labels, selected):
    return {
        "sensitivity": metrics.recall_score(labels, selected),
        "specificity": metrics.recall_score(labels, selected, pos_label=0),
    }


@pytest.mark.parametrize("digits", [1, 2, 12])
@pytest.mark.parametrize("level", [0.05, 0.8, 0.9, 1])
@pytest.mark.parametrize("names", [("sensitivity", "specificity"), ("specificity", "sensitivity")])
def test_a_target_takes_the_best_point_of_the_roc_curve_that_reaches_it(digits, level, names):
    rows, (stated, other) = random_table(digits, digits=digits), names
    false_positives, true_positives, _ = metrics.roc_curve(rows.labels, rows.scores, drop_intermediate=False)
    curve = {"sensitivity": true_positives, "specificity": 1 - false_positives}
    best = max(pair for pair in zip(curve[other], curve[stated], strict=True) if pair[1] >= level - 1e-12)
    reached = rates(rows.labels, rows.task.fit_rule(rows, f"{stated}={level}").decide(rows.scores))
    assert (reached[other], reached[stated]) == exactly(best)


def test_a_target_that_is_met_exactly_costs_nothing_more():
    scores = np.arange(20) / 20
    assert Threshold.fit(scores, np.arange(20) % 2, "sensitivity=0.9").threshold == pytest.approx(0.125)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("digits", [1, 12])
def test_predictive_values_precision_and_counts_match_scikit_learn(classes, digits):
    rows = random_table(3, classes=classes, digits=digits)
    rows.labels[:9] = -1
    result, codes = audit_at(rows, 0.5, resamples=0), rows.attributes["a"].codes
    groups = zip(result.attributes["a"].groups.values(), codes == np.arange(3)[:, None], strict=True)
    for record, kept in [(result, True), *groups]:
        kept = kept & (rows.labels >= 0)
        each = list(record.by_class.values()) if classes > 2 else [record]
        for of, target, scores in zip(each, rows.task.targets, rows.scores.reshape(300, -1).T, strict=True):
            truth, said = rows.labels[kept] == target, at(rows, 0.5).decisions[kept] == target
            assert of.ppv == exactly(metrics.precision_score(truth, said))
            assert of.npv == exactly(metrics.precision_score(~truth, ~said))
            assert of.average_precision == exactly(metrics.average_precision_score(truth, scores[kept]))
            names = ("true_negatives", "false_positives", "false_negatives", "true_positives")
            assert of.confusion == dict(zip(names, metrics.confusion_matrix(truth, said).flat, strict=True))
        assert record.ppv == exactly(np.mean([of.ppv for of in each]))


def test_a_resamples_average_precision_is_that_of_its_weighted_rows_within_each_fold():
    rows = random_table(4, digits=1, subjects=np.arange(300) // 2, folds=np.arange(300) // 100)
    rows, groups = replace(rows, fold_rules=[Threshold(0.5)] * 3), rows.attributes["a"]
    weights = np.random.default_rng(0).poisson(size=(150, 1)).astype(float)
    found, by_row = Tally(rows, groups)(weights)["average_precision"][:, 0], weights[rows.subjects, 0]
    for code in range(3):
        folds = [(groups.codes == code) & (rows.folds == fold) for fold in range(3)]
        each = [
            metrics.average_precision_score(rows.labels[kept], rows.scores[kept], sample_weight=by_row[kept])
            for kept in folds
        ]
        assert found[code] == exactly(np.average(each, weights=[by_row[f] @ rows.labels[f] for f in folds]))


def test_what_would_be_perfect_for_lack_of_rows_is_not_estimable():
    rows = table([1, 1, 0, 1], [0.6, 0.9, 0.1, 0.2], [0, 0, 1, 1])
    ill, unselected = audit_at(rows, 0.5, resamples=0).attributes["a"].groups.values()
    assert ill.average_precision is None and "labelled 'no'" in ill.average_precision_reason
    assert ill.npv is None and "every row is selected" in ill.npv_reason
    assert unselected.ppv is None and "no row is selected" in unselected.ppv_reason


def test_a_groups_calibration_curve_is_scikit_learns():
    rows = random_table(1, digits=2)
    kept = rows.attributes["a"].codes == 2
    curve = audit_at(rows, 0.5, resamples=20).attributes["a"].groups["g2"].calibration_curve
    observed, stated = calibration_curve(rows.labels[kept], rows.scores[kept], n_bins=10)
    assert [of.frequency for of in curve] == exactly(observed) and [of.score for of in curve] == exactly(
        stated
    )
    assert sum(of.count for of in curve) == kept.sum()


def test_a_gap_that_moved_to_another_attribute_is_stated_and_its_groups_are_guarded():
    random = np.random.default_rng(0)
    labels, age, sex = random.integers(2, size=(3, 1500))
    attributes = {"age": Groups(age, ["young", "old"]), "sex": Groups(sex, ["F", "M"])}
    logits = random.normal(size=1500) + 1.5 * labels - 1.25
    arms = [
        [at(replace(table(labels, expit(logits + of), age), attributes=attributes), 0.5)] for of in (age, sex)
    ]
    shown = compare(*arms, attribute="age", resamples=200, crossed=True)
    assert any(caveat.startswith("The error-rate gap by sex rose from") for caveat in shown.caveats)
    assert shown.verdict == "levelled down" and {"sex: F", "sex: M"} & set(shown.harmed)
    by_sex, by_both = shown.other_attributes
    assert by_sex.change == compare(*arms, attribute="sex", resamples=200).change
    decisions, both = arms[1][0].decisions, 2 * age + sex
    assert by_both.attribute == "age & sex" and by_both.counts["old & F"] == (both == 2).sum()
    assert by_both.candidate.gap == exactly(
        equalized_odds_difference(labels, decisions, sensitive_features=both)
    )
    assert by_sex.candidate.groups["M"].confusion["false_positives"] == (sex & decisions & ~labels).sum()


@pytest.fixture
def scored(tmp_path):
    rows = random_table(5, rows=400)
    frame = pd.DataFrame({"id": range(400), "ill": rows.labels, "risk": rows.scores})
    frame = frame.assign(sex=rows.attributes["a"].codes, split=np.repeat(["Val", "testing"], 200))
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.assign(risk=frame.risk * 30 - 9).to_csv(tmp_path / "b.csv", index=False)
    return frame


READ = ("--label", "ill", "--score", "risk", "--attribute", "sex", "--json")


def test_a_tables_target_is_fitted_on_its_validation_rows_and_judged_on_its_test_rows(scored, command):
    result = json.loads(command("audit", "a.csv", *READ, "--threshold", "sensitivity=0.9", "--resamples", 0))
    validation, test = scored[:200], scored[200:]
    reached = rates(validation.ill, validation.risk > result["threshold"])["sensitivity"]
    assert 0.9 <= reached < 0.95 and result["count"] == 200
    assert result["sensitivity"] == exactly(rates(test.ill, test.risk > result["threshold"])["sensitivity"])
    both = json.loads(
        command("compare", "a.csv", "b.csv", "--key", "id", *READ, "--threshold", "sensitivity=0.9")
    )
    assert both["candidate"]["thresholds"] == pytest.approx([result["threshold"] * 30 - 9])
    assert both["control"]["sensitivity"] == both["candidate"]["sensitivity"] == result["sensitivity"]


def test_a_target_is_never_fitted_on_the_rows_that_judge_it(scored, command):
    scored.drop(columns="split").to_csv("whole.csv", index=False)
    assert "no validation rows" in command(
        "audit", "whole.csv", *READ, "--threshold", "sensitivity=0.9", status=2
    )
    assert "as in sensitivity=0.9" in command(
        "audit", "a.csv", *READ, "--threshold", "sensitivity=90", status=2
    )
    two = ("--threshold", "sensitivity=0.9", "--threshold", "0.5")
    assert "one rule" in command("compare", "a.csv", "b.csv", "--key", "id", *READ, *two, status=2)


BY_TARGET = {"label": "ill", "score": "risk", "threshold": "sensitivity=0.9", "resamples": 100}


def test_a_dataframes_target_is_fitted_as_its_files_is(scored, tmp_path):
    frame = scored.astype({"split": "category"}).set_index("id").sample(frac=1, random_state=0)
    found, of_file = (
        fairray.audit(of, attributes=["sex"], **BY_TARGET) for of in (frame, tmp_path / "a.csv")
    )
    assert (found.threshold, found.confusion) == (exactly(of_file.threshold), of_file.confusion)
    # Whatever the test rows' scores are, the threshold stays.
    other = frame.assign(risk=frame.risk.where(frame.split == "Val", 1 - frame.risk))
    both = fairray.compare_tables(frame, other, key="id", attribute="sex", **BY_TARGET)
    assert both.control.thresholds == both.candidate.thresholds == [found.threshold] and both.count == 200
    assert both.control.sensitivity == found.sensitivity != both.candidate.sensitivity


@pytest.mark.parametrize(
    ("options", "warnings"),
    [
        ({"subject": "id"}, []),
        ({"where": {"split": "val"}}, ["their own figures flatter it."]),
        ({"subject": "patient"}, ["the figures may flatter it (rows 398-399)."]),
    ],
)
def test_judging_the_rows_or_subjects_that_gave_the_threshold_is_warned_of(scored, caplog, options, warnings):
    fairray.audit(scored.assign(patient=scored.id % 398), attributes=["sex"], **BY_TARGET, **options)
    assert [text.rpartition(", so ")[2] for text in caplog.messages if "flatter" in text] == warnings


def test_a_job_spells_its_target_in_one_way_and_needs_two_classes_for_it(make_job):
    assert make_job("evaluation.threshold=specificity .90").evaluation.threshold == "specificity=0.9"
    assert make_job("evaluation.threshold=0.3").evaluation.threshold == 0.3
    for wrong in ("sensitivity=0", "sensitivity=1.1", "ppv=0.9", "1.5"):
        with pytest.raises(fairray.UserError, match=r"as in sensitivity=0\.9"):
            make_job(f"evaluation.threshold={wrong}")
    with pytest.raises(fairray.UserError, match="two classes"):
        make_job("data.label=null", "data.prompts={}", "evaluation.threshold=sensitivity=0.9")


def test_each_finding_of_a_table_has_a_threshold_or_a_target_of_its_own(scored, command):
    columns = {f"{kind}_{name}": scored[kind] for kind in ("ill", "risk") for name in "abc"}
    scored[["sex", "split"]].assign(**columns).to_csv("wide.csv", index=False)
    findings = ("--finding", "a=specificity=0.9", "--finding", "b=0.2", "--finding", "c")
    found = json.loads(command("audit", "wide.csv", *READ, *findings, "--resamples", 0))["threshold"]
    reached = rates(scored.ill[:200], scored.risk[:200] > found["a"])["specificity"]
    assert 0.9 <= reached < 0.95 and (found["b"], found["c"]) == (0.2, 0.5)
