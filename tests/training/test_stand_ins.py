from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from fairray.data.groups import Groups
from fairray.data.hold_outs import inner_folds
from fairray.training.stand_ins import with_stand_ins
from tests.training.test_refit import RECIPE, cohort


def scored(size, seed=0):
    """The tower knows more than the probe, and scores one clinic's cases lower."""
    rows, random = cohort(size, seed)[0], np.random.default_rng(seed + 1000)
    labels, clinics = rows.labels.codes, rows.attributes["clinic"].codes
    probe = 1.5 * labels + 0.5 * clinics + random.normal(size=size)
    tower = probe + labels * (1 - 0.5 * clinics) + 0.7 * random.normal(size=size)
    held_out = np.flatnonzero(random.random(size) < 0.25)
    return rows, np.column_stack([-tower, tower]), np.column_stack([-probe, probe]), held_out


def test_a_head_that_is_fitted_on_stand_ins_is_the_one_that_the_real_scores_give(make_job):
    rows, tower, probe, held_out = scored(40_000)
    filled = with_stand_ins(make_job(*RECIPE), rows, tower[held_out], probe, held_out)
    assert (filled[held_out] == tower[held_out]).all()
    real, imputed = (
        LogisticRegression().fit(np.column_stack([of[:, 1], probe[:, 1]]), rows.labels.codes).coef_[0]
        for of in (tower, filled)
    )
    assert real[0] > 1 and imputed == pytest.approx(real, abs=0.1)


def test_they_tell_a_groups_lower_scores_without_bias_and_more_surely_than_the_held_out_rows(make_job):
    job, errors = make_job(*RECIPE), []
    for seed in range(120):
        rows, tower, probe, held_out = scored(3000, seed)
        filled = with_stand_ins(job, rows, tower[held_out], probe, held_out)
        alone = np.full_like(tower, np.nan)
        alone[held_out] = tower[held_out]
        cases = [(rows.labels.codes == 1) & (rows.attributes["clinic"].codes == code) for code in (0, 1)]
        # The probe's 0.5 for a clinic and the tower's -0.5 cancel.
        errors.append([np.nanmean(of[cases[1], 1]) - np.nanmean(of[cases[0], 1]) for of in (filled, alone)])
    imputed, held_out_only = np.sqrt(np.square(errors).mean(axis=0))
    # The variances above make it 0.75 of the error.
    assert imputed / held_out_only == pytest.approx(0.75, abs=0.1)
    assert np.mean(errors, axis=0)[0] == pytest.approx(0, abs=0.03)


def test_an_inner_folds_scores_reach_no_other_folds_stand_ins(make_job):
    job, (rows, tower, probe, held_out) = make_job(*RECIPE), scored(3000)
    first = inner_folds(rows, job, 5) == 0
    before, after = (
        with_stand_ins(job, rows, of[held_out], probe, held_out) for of in (tower, tower + first[:, None])
    )
    assert (after[~first] == before[~first]).all() and after[first] == pytest.approx(before[first] + 1)


def test_rows_without_a_label_count_as_no_groups_cases(make_job):
    rows, tower, probe, held_out = scored(40_000)
    labels, clinics = rows.labels.codes, rows.attributes["clinic"].codes
    hidden = np.where(np.arange(len(rows)) % 2, -1, labels)
    rows = replace(rows, labels=Groups(hidden, rows.labels.names))
    filled = with_stand_ins(make_job(*RECIPE), rows, tower[held_out], probe, held_out)
    for cases in ((hidden == 1) & (clinics == code) for code in (0, 1)):
        assert filled[cases, 1].mean() == pytest.approx(tower[cases, 1].mean(), abs=0.06)


def test_too_few_held_out_rows_or_cases_give_none(make_job):
    rows, tower, probe, held_out = scored(3000)
    few_cases = held_out[(rows.labels.codes[held_out] == 0) | (np.arange(len(held_out)) < 20)]
    for few in (held_out[:100], few_cases):
        assert with_stand_ins(make_job(*RECIPE), rows, tower[few], probe, few) is None
