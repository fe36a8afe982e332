import json
from dataclasses import replace

import numpy as np
import pytest
from fairlearn.metrics import equalized_odds_difference
from sklearn.metrics import roc_auc_score

from fairray.errors import UserError
from fairray.evaluation.comparison import compare
from tests.evaluation.calibration import SCENARIOS
from tests.evaluation.simulation import SEVEN_GROUPS, Cohort, Method, compare_at_half
from tests.evaluation.tables import at

BIASED, FAIR = Method(bias=1.5, seed_noise=0.02), Method(seed_noise=0.02)


@pytest.fixture
def cohort():
    return Cohort(0, subjects=1500)


def arm(cohort, method, seeds=3):
    return [cohort.train(method) for _ in range(seeds)]


def test_changes_are_means_over_seeds_of_the_reference_figures(cohort):
    control, candidate = arm(cohort, BIASED), arm(cohort, FAIR)
    result, rows = compare_at_half(control, candidate), cohort.codes == 2

    def change(measure):
        return np.mean(
            [measure(b.scores) - measure(a.scores) for a, b in zip(control, candidate, strict=True)]
        )

    gap = change(lambda s: equalized_odds_difference(cohort.labels, s > 0.5, sensitive_features=cohort.codes))
    area = change(lambda s: roc_auc_score(cohort.labels[rows], s[rows]))
    assert result.change.gap == pytest.approx(gap, abs=1e-9)
    assert result.change.groups["group 2"].auc == pytest.approx(area, abs=1e-9)
    assert result.verdict == "improved"
    json.dumps(result.to_dict(), allow_nan=False)


def test_a_model_against_itself_changes_nothing_in_any_resample(cohort):
    runs = arm(cohort, BIASED)
    result = compare_at_half(runs, runs)
    assert result.verdict == "inconclusive"
    assert result.change.gap_interval == result.change.auc_interval == [0, 0]


@pytest.mark.parametrize(
    ("control", "candidate", "verdict", "words"),
    [
        (BIASED, replace(FAIR, harm=0.3), "levelled down", 'AUC fell for group "group 0"'),
        (BIASED, replace(FAIR, separation=0.5), "levelled down", "overall AUC fell"),
        (FAIR, BIASED, "worse", "rose"),
        (FAIR, replace(FAIR, separation=0.5), "worse", "overall AUC fell"),
        (replace(BIASED, separation=0), replace(FAIR, separation=0), "inconclusive", "guessing"),
    ],
)
def test_the_verdict_names_what_went_wrong(cohort, control, candidate, verdict, words):
    result = cohort.compare(control, candidate, margin=0.03)
    assert result.verdict == verdict and words in result.reason


def test_a_loss_that_cannot_be_ruled_out_is_not_an_improvement(cohort):
    candidate = cohort.train(FAIR)
    # A shift per group opens a gap and leaves each group's AUC as it is.
    control = replace(candidate, scores=candidate.scores + 0.08 * (cohort.codes - 1.5))
    assert compare_at_half([control], [candidate], margin=0.05).verdict == "improved"
    result = compare_at_half([control], [candidate], margin=0.001)
    assert result.verdict == "inconclusive" and "cannot be ruled out" in result.reason


def test_one_lucky_seed_does_not_make_an_improvement(cohort):
    result = compare_at_half(arm(cohort, BIASED), [cohort.train(FAIR), *arm(cohort, BIASED, 2)])
    assert result.change.gap < -0.1 and result.verdict == "inconclusive"


@pytest.mark.parametrize("shrink", [0, 1e-8])
def test_one_collapsed_seed_is_never_improved_whatever_the_margin(cohort, shrink):
    candidate = arm(cohort, FAIR)
    candidate[1] = replace(candidate[1], scores=0.5 + shrink * (candidate[1].scores - 0.5))
    result = compare_at_half(arm(cohort, BIASED), candidate, margin=0.99)
    assert result.verdict == "worse" and "collapsed in 1 of 3 runs" in result.reason
    assert result.candidate.gap is None and result.change.gap is None
    json.dumps(result.to_dict(), allow_nan=False)


def test_a_collapsed_control_leaves_nothing_to_compare(cohort):
    result = compare(
        [at(cohort.train(BIASED), 1.0)], [at(cohort.train(FAIR), 0.5)], attribute="age", resamples=100
    )
    assert result.verdict == "inconclusive" and "control collapsed" in result.reason


def test_moving_the_threshold_cannot_fake_a_win(cohort):
    run = cohort.train(BIASED)
    result = compare([at(run, 0.5)], [at(run, 0.95)], attribute="age", resamples=100)
    assert result.change.gap < -0.2 and result.verdict == "levelled down"


def test_a_group_without_positives_is_named_and_not_cleared_of_harm(cohort):
    cohort.labels[cohort.codes == 1] = 0
    result = cohort.compare(BIASED, FAIR, seeds=3)
    assert result.left_out == ["group 1"] and "group 1" in result.harm_not_excluded
    assert 'not estimable in full for group "group 1"' in result.reason


@pytest.mark.parametrize("code", [0, -1])
def test_fewer_than_two_groups_are_inconclusive(cohort, code):
    cohort.codes[:] = code
    result = cohort.compare(FAIR, FAIR, seeds=1)
    assert result.verdict == "inconclusive" and "cannot be estimated" in result.reason


def test_one_seed_and_one_control_carry_their_caveats(cohort):
    control, candidate = arm(cohort, BIASED, 1), arm(cohort, FAIR)
    assert "one seed" in " ".join(compare_at_half(control, candidate[:1]).caveats)
    assert "single model" in " ".join(compare_at_half(control, candidate).caveats)


def test_three_classes_can_improve():
    assert Cohort(0, 1500, classes=3).compare(replace(BIASED, bias=2), FAIR).verdict == "improved"


def test_without_a_label_each_groups_recall_is_guarded(cohort):
    options = {"labelled": False, "gap": "recall_gap", "seeds": 3}
    assert cohort.compare(BIASED, replace(FAIR, separation=2), **options).verdict == "levelled up"
    assert cohort.compare(BIASED, FAIR, **options).verdict == "levelled down"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"attribute": "sex"}, "no attribute"), ({"gap": "size"}, "no gap"), ({"resamples": 0}, "resamples")],
)
def test_unknown_terms_are_refused(cohort, options, message):
    with pytest.raises(UserError, match=message):
        cohort.compare(FAIR, FAIR, seeds=1, **options)


def test_a_gap_whose_ends_stay_has_not_fallen_when_the_middle_groups_move():
    verdicts = SCENARIOS["same gap, five of 7 groups move to the middle"].run(12)
    seeming = [result for result in verdicts if result.change.estimate("gap").is_below(0)]
    assert len(seeming) >= 2 and sum(result.verdict == "improved" for result in verdicts) <= 1
    assert any('groups "group 0" and "group 6" may be as far apart' in result.reason for result in seeming)


@pytest.mark.parametrize("seed", range(3))
def test_among_200_groups_none_is_harmed_by_chance(seed):
    result = Cohort(seed, 4000, shares=[1 / 200] * 200).compare(FAIR, FAIR, seeds=1)
    assert (result.verdict, result.harmed) == ("inconclusive", [])


def test_a_group_that_loses_net_benefit_to_a_threshold_is_harmed_though_its_auc_holds(cohort):
    run = cohort.train(FAIR)
    control = replace(run, scores=run.scores + np.where(cohort.codes == 1, 0.6, 0))
    candidate = replace(run, scores=run.scores - np.where(cohort.codes == 2, 0.3, 0))
    result = compare_at_half([control], [candidate], gap="dpd")
    assert result.change.groups["group 2"].auc_interval == [0, 0]
    assert (result.verdict, result.harmed) == ("levelled down", ["group 2"])
    assert 'sensitivity fell for group "group 2"' in result.reason.partition("; also")[0]
    assert 'sensitivity fell for group "group 1" (by' in result.reason


def test_a_fall_within_the_group_margin_is_excused_and_still_named(cohort):
    run = cohort.train(FAIR)
    control = replace(run, scores=run.scores + 0.08 * (cohort.codes - 1.5))
    candidate = replace(run, scores=run.scores - 0.004 * cohort.labels * (cohort.codes == 0))
    strict = compare_at_half([control], [candidate], margin=0.05)
    low = strict.change.groups["group 0"].auc_interval[0]
    narrow, wide = (
        compare_at_half([control], [candidate], margin=0.05, group_margin=-low * share)
        for share in (0.99, 1.01)
    )
    assert [each.verdict for each in (strict, narrow, wide)] == ["levelled down", "levelled down", "improved"]
    assert 'AUC fell for group "group 0"' in wide.reason and "group margin" in wide.reason and not wide.harmed


def test_an_inconclusive_verdict_says_whether_seeds_or_patients_would_help(cohort):
    erratic = replace(BIASED, seed_noise=0.25)
    assert "More seeds would help:" in cohort.compare(erratic, erratic, seeds=2).advice
    assert (
        "takes more patients"
        in compare_at_half([cohort.train(BIASED)] * 3, [cohort.train(BIASED)] * 3).advice
    )
    assert cohort.compare(BIASED, FAIR).advice is None
    assert "seeds" not in cohort.compare(FAIR, FAIR, seeds=1).advice


def test_identical_seeds_are_never_the_cure():
    cohort = Cohort(0, subjects=400, shares=SEVEN_GROUPS)
    control, candidate = ([cohort.train(Method(apart, seed_noise=0))] * 5 for apart in (0.8, 5))
    # Without a clear gain, which would settle it: the candidate only ranks better.
    flipped = np.where(
        (control[0].scores > 0.5) == (candidate[0].scores > 0.5), candidate[0].scores, control[0].scores
    )
    assert compare_at_half(control, candidate).verdict == "levelled up"
    assert (
        "takes more patients" in compare_at_half(control, [replace(candidate[0], scores=flipped)] * 5).advice
    )


def test_a_clear_fall_in_a_rate_is_stated_though_it_may_be_within_the_margin(cohort):
    control = cohort.train(FAIR)
    candidate = replace(control, scores=np.where(cohort.codes == 1, control.scores**2, control.scores))
    change = compare_at_half([control], [candidate]).change.groups["group 1"]
    found = compare_at_half([control], [candidate], margin=0.001 - change.sensitivity)
    assert 'sensitivity fell for group "group 1"' in found.reason
    assert not found.harmed and "group 1" in found.harm_not_excluded
    assert any('cannot be ruled out for group "group 1"' in text for text in found.caveats)


def test_a_single_changed_decision_is_never_a_clear_change_in_the_gap():
    cohort = Cohort(0, subjects=300)
    control, verdicts = cohort.train(Method(bias=0.6)), set()
    for row in np.argsort(np.abs(control.scores - 0.5))[:25]:
        flipped = np.where(np.arange(len(control)) == row, 1 - control.scores, control.scores)
        found = compare_at_half([control], [replace(control, scores=flipped)], resamples=100)
        verdicts.add(found.verdict)
        low, high = found.change.gap_interval
        assert low <= 0 <= high
    assert verdicts == {"inconclusive"}
