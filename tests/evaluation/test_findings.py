import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn.metrics import demographic_parity_difference, equalized_odds_difference
from scipy.special import expit
from sklearn.metrics import balanced_accuracy_score, recall_score, roc_auc_score

import fairray
from fairray.data.groups import Groups
from fairray.errors import UserError
from fairray.evaluation.auditing import audit
from fairray.evaluation.comparison import compare
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.tasks import Findings

NAMES = ["Edema", "No Finding", "Mass"]
THRESHOLDS = dict(zip(NAMES, (0.4, 0.5, 0.6), strict=True))


def model(bias=(1, 1, 1), skill=(2, 2, 2), judged=None, rows=3000, harm=(0, 0, 0), seed=0):
    """Every model finds the same rows hard. `harm` takes skill from the first group."""
    random, task = np.random.default_rng(seed), Findings(NAMES, judged)
    subjects = np.arange(rows) // 2
    codes, labels = random.integers(3, size=rows)[subjects], (random.random((rows, 3)) < [0.3, 0.5, 0.2]) * 1
    separation = np.array(skill) - np.outer(codes == 0, harm)
    scores = expit(
        random.normal(size=(rows, 3)) + separation * (labels - 0.5) + np.outer(codes - 1, bias) / 2
    )
    labels[random.random((rows, 3)) < [0.2, 0, 0.1]] = -1
    rule = task.read_rule({"threshold": THRESHOLDS})
    groups = {"age": Groups(codes, ["young", "middle", "old"])}
    return Predictions(
        subjects=subjects, attributes=groups, labels=labels, scores=scores, task=task, rule=rule
    )


def test_each_finding_agrees_with_scikit_learn_and_fairlearn():
    predictions = model()
    found, codes = audit(predictions, resamples=0), predictions.attributes["age"].codes
    for column, name in enumerate(NAMES):
        known = predictions.labels[:, column] >= 0
        labels, scores, groups = (
            predictions.labels[known, column],
            predictions.scores[known, column],
            codes[known],
        )
        own, decided = found.findings[name], scores > THRESHOLDS[name]
        age = own.attributes["age"]
        assert own.missing_labels == (~known).sum()
        assert own.auc == pytest.approx(roc_auc_score(labels, scores))
        assert own.balanced_accuracy == pytest.approx(balanced_accuracy_score(labels, decided))
        assert age.groups["old"].sensitivity == pytest.approx(
            recall_score(labels[groups == 2], decided[groups == 2])
        )
        assert age.eodds == pytest.approx(
            equalized_odds_difference(labels, decided, sensitive_features=groups)
        )
        assert age.dpd == pytest.approx(
            demographic_parity_difference(labels, decided, sensitive_features=groups)
        )


def test_the_overall_figures_are_means_over_the_judged_findings():
    whole = replace(model(), labels=model().labels.clip(0))
    found = audit(whole, resamples=100)
    assert found.auc == pytest.approx(roc_auc_score(whole.labels, whole.scores, average="macro"))
    assert found.attributes["age"].eodds == pytest.approx(
        np.mean([of.attributes["age"].eodds for of in found.findings.values()])
    )
    assert np.ptp(found.auc_interval) < min(np.ptp(of.auc_interval) for of in found.findings.values())
    one, alone = (
        audit(model(judged=["Mass"]), resamples=100),
        audit(model().by_finding["Mass"], resamples=100),
    )
    assert one.findings["Mass"] == alone and one.estimate("auc") == alone.estimate("auc")
    assert one.attributes["age"].estimate("eodds") == alone.attributes["age"].estimate("eodds")


def test_a_finding_that_cannot_be_estimated_leaves_no_mean_and_is_named():
    predictions = model()
    predictions.labels[predictions.attributes["age"].codes == 2, 2] = 0
    age = audit(predictions, resamples=100).attributes["age"]
    assert age.groups["old"].auc is None and age.groups["old"].auc_reason.endswith("(Mass)")
    assert age.eodds_left_out == ["old"]


def test_the_label_loss_is_binary_cross_entropy_over_the_known_labels():
    labels = torch.from_numpy(model(rows=40).labels)
    logits = torch.randn(40, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    margins, known = (logits[:, 1::2] - logits[:, ::2]).T, (labels >= 0).T
    each = [
        torch.nn.functional.binary_cross_entropy_with_logits(margin[rows], column[rows].double())
        for margin, column, rows in zip(margins, labels.T, known, strict=True)
    ]
    task = Findings(NAMES)
    assert task.label_losses(logits, labels).mean().item() == pytest.approx(np.mean(each))
    np.testing.assert_allclose(task.from_probabilities(task.probabilities(logits)), expit(margins.T.numpy()))


def verdict(judged="Edema", control=(1, 1, 1), **candidate):
    arms = model(control, judged=judged and [judged]), model(judged=judged and [judged], **candidate)
    return compare(arms[:1], arms[1:], attribute="age", group_margin=0.01, resamples=200)


def test_a_verdict_on_one_finding_is_that_findings_own():
    found = verdict(bias=(0, 1, 1))
    arms = [of.by_finding["Edema"] for of in (model(), model((0, 1, 1)))]
    alone = compare(arms[:1], arms[1:], attribute="age", group_margin=0.01, resamples=200)
    assert found.verdict == alone.verdict == "improved" and found.change == alone.change
    assert 'for finding "Edema" fell' in found.reason and found.harmed_findings == []
    assert verdict("Mass", bias=(0, 1, 1)).verdict == "inconclusive"


def test_a_fall_in_one_groups_sensitivity_for_one_finding_is_stated():
    found = verdict(None, bias=(0, 0, 0))
    assert 'finding "Mass" in group "old"' in found.reason.partition("sensitivity fell for")[2]


def test_a_verdict_on_the_mean():
    found = verdict(None, bias=(0, 0, 1))
    assert found.verdict == "improved" and "as a mean over Edema, No Finding and Mass" in found.reason
    assert found.change.gap == pytest.approx(np.mean([of.change.gap for of in found.findings.values()]))


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        ({"skill": (2, 2, 1)}, 'AUC fell for finding "Mass" ('),
        ({"harm": (0, 0, 0.3)}, 'AUC fell for finding "Mass" in group "young"'),
        ({"bias": (0, 1, 2)}, 'error-rate gap rose for finding "Mass"'),
    ],
)
def test_no_other_finding_is_harmed_unseen(damage, said):
    found = verdict(**{"bias": (0, 1, 1)} | damage)
    assert (found.verdict, found.harmed_findings) == ("levelled down", ["Mass"]) and said in found.reason


@pytest.mark.parametrize(("judged", "outcome"), [(["Edema"], "levelled down"), (None, "worse")])
def test_a_finding_that_collapses_is_no_fairness(judged, outcome):
    candidate = model((0, 1, 1), judged=judged)
    candidate.scores[:, 2] = 0.1
    found = compare([model(judged=judged)], [candidate], attribute="age", group_margin=0.01, resamples=200)
    assert found.verdict == outcome and "collapsed" in found.reason and "Mass" in found.harmed_findings


def as_table(predictions, path):
    columns = {"id": range(len(predictions)), "age": predictions.attributes["age"].values()}
    for column, name in enumerate(NAMES):
        columns[name] = np.array(["", "1.0", "-1.0"])[predictions.labels[:, column]]
        columns[f"p_{name}"] = predictions.scores[:, column]
    columns["seen"] = ["|".join(np.array(NAMES)[row == 1]) or "Hernia" for row in predictions.labels]
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def test_audit_and_compare_take_findings_from_tables(tmp_path, command):
    options = ["--score", "p", "--attribute", "age", "--threshold", "0.5"]
    options += ["--finding", "Edema=0.4", "--finding", "No Finding", "--finding", "Mass=0.6"]
    first, second = as_table(model(), tmp_path / "a.csv"), as_table(model((0, 0, 0)), tmp_path / "b.csv")
    by_column = [*options, "--label", "{finding}"]
    assert "--uncertain and --unmentioned" in command("audit", first, *by_column, status=2)
    by_column += ["--uncertain", "left_out", "--unmentioned", "negative"]
    found = json.loads(command("audit", first, *by_column, "--resamples", 0, "--json"))
    expected = audit(model(), resamples=0)
    assert found["threshold"] == THRESHOLDS and found["attributes"]["age"]["eodds"] == pytest.approx(
        expected.attributes["age"].eodds
    )
    listed = json.loads(command("audit", first, *options, "--label", "seen", "--resamples", 0, "--json"))
    assert listed["findings"]["Mass"]["labels"]["positive"] == expected.findings["Mass"].labels["positive"]
    assert "Error-rate gap by age" in command("audit", first, *by_column, "--resamples", 100)
    shown = command("compare", first, second, "--key", "id", *by_column, "--group-margin", 0.01)
    assert "Verdict: improved" in shown and re.search(r"\nMass .* No clear harm", shown)
    with pytest.raises(UserError, match="no column 'ill_Edema'"):
        fairray.audit(first, label="ill", score="p", attributes=["age"], findings=NAMES)
