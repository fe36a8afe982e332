from dataclasses import replace

import numpy as np
import pytest
from fairlearn.metrics import equalized_odds_difference
from sklearn.metrics import roc_auc_score

from fairray.data.groups import Groups
from fairray.evaluation.auditing import audit
from fairray.evaluation.comparison import compare
from fairray.evaluation.rules import Threshold
from tests.evaluation.simulation import Cohort, Method
from tests.evaluation.tables import random_table

THRESHOLDS = np.array([0.4, 0.5, 0.6])


@pytest.fixture
def pooled():
    table = random_table(0, rows=600, digits=2)
    return replace(table, folds=np.arange(600) % 3, fold_rules=list(map(Threshold, THRESHOLDS)))


def test_decisions_are_pooled_and_pairs_are_counted_within_folds(pooled):
    found, groups = audit(pooled, resamples=0).attributes["a"], pooled.attributes["a"].codes
    decisions = pooled.scores > THRESHOLDS[pooled.folds]
    assert found.eodds == pytest.approx(
        equalized_odds_difference(pooled.labels, decisions, sensitive_features=groups)
    )
    cells = [(groups == 1) & (pooled.folds == fold) for fold in range(3)]
    areas = [roc_auc_score(pooled.labels[rows], pooled.scores[rows]) for rows in cells]
    weights = [np.prod(np.bincount(pooled.labels[rows])) / rows.sum() for rows in cells]
    assert found.groups["g1"].auc == pytest.approx(np.average(areas, weights=weights))


def test_the_scale_of_one_folds_scores_changes_no_auc_gap_interval_or_floor(pooled):
    shrunk = replace(
        pooled,
        scores=np.where(pooled.folds == 0, pooled.scores / 4, pooled.scores),
        fold_rules=[Threshold(0.1), *pooled.fold_rules[1:]],
    )
    first, second = (audit(each, resamples=100).attributes["a"] for each in (pooled, shrunk))
    for name in ("eodds", "auc_gap", "worst_auc"):
        assert first.estimate(name) == second.estimate(name)
    assert first.auc_gap_floor.mean == pytest.approx(
        audit(replace(pooled, folds=None, fold_rules=()), resamples=100).attributes["a"].auc_gap_floor.mean,
        rel=0.15,
    )


def test_one_collapsed_fold_is_a_collapse_unless_it_has_few_of_a_second_class(pooled):
    never = replace(pooled, fold_rules=[Threshold(1), *pooled.fold_rules[1:]])
    assert "same decision" in never.collapse and not pooled.collapse
    few = replace(never, labels=np.where(never.folds == 0, np.arange(600) < 27, never.labels))
    assert not few.collapse and replace(few, fold_rules=[Threshold(1)] * 3).collapse


def test_a_model_that_is_ruined_at_a_small_site_is_not_improved():
    cohort = Cohort(0, subjects=4000)
    sites = (cohort.subjects < 200).astype(int)
    control, candidate = (cohort.train(Method(bias=bias, seed_noise=0)) for bias in (1, 0))
    ruined = replace(candidate, scores=np.where(sites, cohort.random.random(len(sites)), candidate.scores))
    by_site = {
        "attributes": control.attributes | {"site": Groups(sites, ["large", "small"])},
        "folds": sites,
        "fold_rules": [Threshold(0.5)] * 2,
    }
    sound, found = (
        compare(
            *([replace(run, **by_site)] for run in (control, each)),
            attribute="age",
            site="site",
            resamples=100,
        )
        for each in (candidate, ruined)
    )
    assert (sound.verdict, found.verdict) == ("improved", "levelled down")
    assert 'site "small" (by' in found.reason and '"large"' not in found.reason
    lost = sound.sites["small"].candidate.auc - found.sites["small"].candidate.auc
    assert sound.candidate.auc - found.candidate.auc == pytest.approx(lost * sites.mean(), rel=0.05)
