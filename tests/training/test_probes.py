from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score

from fairray.data.groups import Groups
from fairray.data.hold_outs import inner_folds
from fairray.data.manifest import load_dataset
from fairray.training import probes
from fairray.training.probes import ProbeTask, fit_note_scorer, fit_probes, kinds_of
from tests.data.hospital import cycle, job_in, scans
from tests.data.test_labels import AS_LABEL
from tests.training.test_refit import RECIPE, cohort


def noted(size, seed=0):
    """Two kinds of benign lesion lie on either side of the malignant one, so no line parts the labels."""
    rows, features = cohort(size, seed, signal=0)
    sides = np.random.default_rng(seed).choice([-1, 1], size) * (rows.labels.codes == 0)
    features[:, 0] += torch.from_numpy(3.0 * sides)
    notes = np.array(["melanoma", "nevus", "keratosis"], dtype=object)[sides]
    return replace(rows, texts=notes), features


def test_a_probe_is_scikit_learns_ridge_and_then_its_logistic_regression(make_job, monkeypatch):
    monkeypatch.setattr(probes, "RIDGES", [3])
    job, (rows, features) = make_job(*RECIPE), noted(600)
    fitted, kinds = fit_probes(ProbeTask(job, rows, features.numpy()), "cpu").findings[""], kinds_of(rows)[0]
    inputs = ((features - features.mean(dim=0)) / features.std(dim=0) / 10**0.5).numpy()
    targets, folds = np.eye(3)[kinds] - np.eye(3)[kinds].mean(axis=0), inner_folds(rows, job, 5)
    outputs = np.empty_like(targets)
    for own in (folds == fold for fold in range(5)):
        outputs[own] = Ridge(3, fit_intercept=False).fit(inputs[~own], targets[~own]).predict(inputs[own])

    def logistic(learnt, scored):
        scaled = [
            np.column_stack([of / outputs.std(ddof=1), np.ones(len(of))]) for of in (outputs[learnt], scored)
        ]
        return (
            LogisticRegression(fit_intercept=False, tol=1e-9)
            .fit(scaled[0], kinds[learnt])
            .predict_proba(scaled[1])
        )

    assert fitted.held_out[folds == 2].softmax(dim=1).numpy() == pytest.approx(
        logistic(folds != 2, outputs[folds == 2]), abs=2e-3
    )
    whole = Ridge(3, fit_intercept=False).fit(inputs, targets).predict(inputs)
    served = (features @ fitted.probe.weights.T + fitted.probe.bias).softmax(dim=1)
    assert served.numpy() == pytest.approx(logistic(folds >= 0, whole), abs=2e-3)


def test_the_notes_teach_what_the_label_alone_cannot(make_job):
    (rows, features), (new, new_features) = noted(600), noted(2000, seed=1)

    def auc(rows):
        probe = fit_probes(ProbeTask(make_job(*RECIPE), rows, features.numpy()), "cpu").findings[""].probe
        return roc_auc_score(new.labels.codes, probe(new_features)[:, 1])

    assert auc(rows) > auc(replace(rows, texts=np.full(600, "a lesion", dtype=object))) + 0.15


def test_held_out_scores_show_no_skill_where_there_is_none_however_many_features(make_job):
    rows, features = cohort(300, prevalences=(0.5, 0.5), signal=0, width=600)
    fitted = fit_probes(ProbeTask(make_job(*RECIPE), rows, features.numpy()), "cpu").findings[""]
    assert roc_auc_score(rows.labels.codes, fitted.probe.scores(fitted.held_out)[:, 1]) < 0.62


def test_a_rare_note_or_group_gets_no_vector_of_its_own(make_job):
    rows, features = noted(400)
    rows.texts[:3] = "a patient's own note"
    clinics = Groups(
        np.where(np.arange(400) < 3, 2, rows.attributes["clinic"].codes), ["rural", "urban", "rare"]
    )
    rows = replace(rows, attributes={"clinic": clinics})
    kinds, classes = kinds_of(rows)
    assert (classes[kinds] == rows.labels.codes).all() and (kinds[:3] < len(classes) - 3).all()
    (groups,) = fit_probes(ProbeTask(make_job(*RECIPE), rows, features.numpy()), "cpu").groups
    assert len(groups.probe.bias) == 2


@pytest.mark.parametrize(("blank", "kinds"), [(0, 4), (1, 5), (120, 2)])
def test_a_blank_note_costs_only_its_own_row_its_kind(tmp_path, blank, kinds):
    notes = ["" if row < blank else f"note {row % 4}" for row in range(120)]
    scans(tmp_path, 120, edema=cycle("01", 120), note=notes)
    dataset = load_dataset(job_in(tmp_path, **AS_LABEL, text="note"))
    assert len(kinds_of(dataset)[1]) == kinds


def test_training_starts_between_the_probes_scores_and_the_kinds_shares(make_job):
    rows, features = noted(400)
    task = ProbeTask(make_job(*RECIPE, "fairness.attributes={clinic: 0}"), rows, features.numpy())
    probe, scorer = fit_probes(task, "cpu").findings[""].probe, fit_note_scorer(task, "cpu")
    counts = torch.from_numpy(np.bincount(kinds_of(rows)[0]) + 1.0)
    weights, bias = 0.3 * probe.weights, 0.3 * probe.bias + 0.7 * counts.log()
    torch.testing.assert_close(
        scorer(features.float()).double(), features @ weights.T + bias, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(scorer.plain(), (weights, bias), atol=1e-4, rtol=0)
