from dataclasses import replace

import numpy as np
import pytest
import torch
from fairlearn.metrics import equalized_odds_difference
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from fairray.data.dataset import Dataset
from fairray.data.groups import Groups
from fairray.training.refit import HeadTask, fit_fair_head, fit_plain_head
from fairray.training.regression import FOLDS, Regression

RECIPE = ("fairness.method=refit", "fairness.lambda=3", "fairness.epsilon=1", "comparison.group_margin=0.02")
THREE_CLASSES = "data.prompts={a: one, b: two, c: three}"


def cohort(size, seed=0, *, prevalences=(0.3, 0.7), signal=1.5, width=10, classes=("no", "yes")):
    """One feature shows the label and one the clinic, which a plain model takes as a shortcut."""
    random = np.random.default_rng(seed)
    clinics = random.integers(2, size=size)
    labels = random.binomial(len(classes) - 1, np.take(prevalences, clinics))
    features = random.normal(size=(size, width))
    features[:, :2] += np.column_stack([signal * labels, 3 * clinics])
    names = np.arange(size)
    rows = Dataset(
        *(None, names, names, names, names, names, names, Groups(0 * names, ["train"])),
        *(Groups(labels, classes), {"clinic": Groups(clinics, ["rural", "urban"])}, names, names),
    )
    return rows, torch.from_numpy(features)


def refitted(job, rows, features):
    prompts = torch.eye(features.shape[1]).double()[-len(rows.labels.names) :]
    task = HeadTask(job, "", rows, features.numpy(), prompts)
    return fit_fair_head(replace(task, plain=fit_plain_head(task, "cpu")), "cpu")


def on_new_patients(fitted, **population):
    """The gap and the balanced accuracy, by fairlearn and scikit-learn."""
    rows, features = cohort(20_000, seed=1, **population)
    clinics = rows.attributes["clinic"]
    scores = fitted.head.logits(features, clinics.values()).softmax(dim=1)[:, 1].numpy()
    labels, decisions = rows.labels.codes, fitted.held_out.rule.decide(scores)
    gap = equalized_odds_difference(labels, decisions, sensitive_features=clinics.codes)
    return gap, balanced_accuracy_score(labels, decisions)


def test_without_the_penalty_each_fit_is_scikit_learns(make_job):
    rows, features = cohort(300, classes=("a", "b", "c"))
    rows = replace(
        rows, labels=Groups(np.where(rows.positions % 7, rows.labels.codes, -1), rows.labels.names)
    )
    weights = np.random.default_rng(0).uniform(0.5, 2, len(rows))
    regression = Regression(make_job(THREE_CLASSES), rows, features)
    fit = regression.fit(ridge=20, row_weights=torch.from_numpy(weights))
    for fold in range(FOLDS + 1):
        own, others = regression.folds == fold, (regression.folds != fold) & (rows.labels.codes >= 0)
        reference = LogisticRegression(C=1 / 20, fit_intercept=False, tol=1e-10)
        reference.fit(features[others], rows.labels.codes[others], weights[others])
        np.testing.assert_allclose(fit.held_out[own], features[own].numpy() @ reference.coef_.T, atol=5e-3)
    np.testing.assert_allclose(fit.weights.T, reference.coef_, atol=1e-3)


def test_at_a_large_epsilon_the_penalty_is_on_the_groups_means_within_each_label(make_job):
    rows, features = cohort(400)
    job = make_job(*RECIPE, "fairness.epsilon=1e4", "fairness.standardize=false")
    labels, clinics = rows.labels.codes, rows.attributes["clinic"].codes

    def objective(weights):
        margins = features.numpy() @ weights
        apart = [
            margins[(labels == label) & (clinics == clinic)].mean() - margins[labels == label].mean()
            for label in (0, 1)
            for clinic in (0, 1)
        ]
        # Two classes' weights are plus and minus half of these.
        ridge = 5 * weights @ weights / 4 / len(rows)
        return np.logaddexp(0, margins * (1 - 2 * labels)).mean() + ridge + 2 * np.square(apart).sum() / 2 / 2

    fit = Regression(job, rows, features).fit(ridge=5, strength=2)
    np.testing.assert_allclose(fit.weights.diff()[:, 0], minimize(objective, np.zeros(10)).x, atol=2e-3)


def test_held_out_scores_have_not_memorised_a_subjects_other_rows(make_job):
    rows, features = cohort(150, signal=0, prevalences=(0.5, 0.5), width=200)
    twice = np.repeat(np.arange(150), 2)
    fit = Regression(make_job(), rows.take(twice), features[twice]).fit(ridge=0.1)
    labels = rows.labels.codes[twice]
    assert roc_auc_score(labels, (features[twice] @ fit.weights).diff()) == 1
    assert roc_auc_score(labels, fit.held_out.diff()) < 0.62


def test_the_gap_is_as_small_as_the_stated_loss_allows_also_on_new_patients(make_job):
    plain, frugal, generous = (
        # So wide a margin that no group's rates stop it first.
        refitted(make_job(*RECIPE, "comparison.margin=0.3", *settings), *cohort(4000))
        for settings in (["fairness.lambda=0"], ["fairness.max_loss=0.01"], ["fairness.max_loss=0.1"])
    )
    (gap, accuracy), (frugal_gap, frugal_accuracy), (generous_gap, _) = map(
        on_new_patients, (plain, frugal, generous)
    )
    assert generous_gap < gap / 3 and generous_gap < frugal_gap < gap - 0.05
    assert frugal_accuracy > accuracy - 0.015
    assert [point.strength for point in frugal.summary.path] == [
        *(0, 0.048, 0.075, 0.12, 0.19, 0.3, 0.48, 0.75, 1.2, 1.9, 3)
    ]
    assert frugal.summary.path[0] == plain.summary.kept and "fell by" in frugal.summary.path[-1].objection


def test_the_threshold_has_the_best_balanced_accuracy_for_a_rare_label(make_job):
    population = {"prevalences": (0.1, 0.1)}
    fitted = refitted(make_job(*RECIPE, "fairness.lambda=0"), *cohort(4000, **population))
    assert fitted.held_out.rule.threshold == pytest.approx(0.1, abs=0.01)
    # The normal distribution function at half the signal.
    assert on_new_patients(fitted, **population)[1] == pytest.approx(0.773, abs=0.015)


@pytest.mark.parametrize("method", ["balanced_rows", "group_thresholds"])
def test_each_baseline_removes_the_shortcut(make_job, method):
    fitted = refitted(make_job(*RECIPE, f"fairness.method={method}"), *cohort(4000))
    assert on_new_patients(fitted)[0] < 0.08 and fitted.summary.path[0].gap > 0.2
    assert (fitted.head.attribute == "clinic") == (method == "group_thresholds")


def test_three_classes_get_a_smaller_gap_too(make_job):
    fitted = refitted(make_job(*RECIPE, THREE_CLASSES), *cohort(3000, classes=("a", "b", "c")))
    plain, fair = fitted.summary.path
    assert fair.gap < plain.gap / 2 and fitted.held_out.scores.shape == (3000, 3)


@pytest.mark.parametrize(("size", "signal"), [(8, 1), (200, 50), (200, 0)])
def test_few_rows_and_a_perfect_or_useless_feature_give_finite_scores(make_job, size, signal):
    rows, features = cohort(size, signal=signal)
    features[:, 2] = 1
    fitted = refitted(make_job(*RECIPE, "fairness.max_loss=0.01"), rows, features)
    assert fitted.head.logits(features).isfinite().all() and 0 < fitted.held_out.rule.threshold < 1
