import re

import numpy as np
import pandas as pd
import pytest
from dcurves import dca
from scipy.special import expit, logit

from fairray import UserError
from fairray.evaluation.headline import MOST_WORDS
from fairray.report.overview import in_words
from fairray.report.tables.patients import patients_table
from tests.evaluation.pairs import MENDED, compared, pair, unchanged
from tests.evaluation.simulation import Cohort, Method

SEEDS = pytest.mark.parametrize("seed", range(2))


@SEEDS
def test_a_mended_gap_is_improved_and_the_headline_counts_its_price(seed):
    old, new = tables = pair(seed, MENDED)
    result, in_b = compared(tables), old.group == "B"
    missed, false_alarms = (
        int(
            ((new.risk > 0.5) != ill)[in_b & (old.ill == ill)].sum()
            - ((old.risk > 0.5) != ill)[in_b & (old.ill == ill)].sum()
        )
        for ill in (1, 0)
    )
    assert result.verdict == "improved"
    assert result.headline == (
        f"Group B gained, with {-missed} fewer missed cases and {false_alarms} more false alarms; "
        "no group clearly lost."
    )


@SEEDS
@pytest.mark.parametrize(
    "groups",
    [
        {"A": (5000, (0.84, 0.79), (0.88, 0.83)), "B": (4000, (0.66, 0.80), (0.86, 0.83))},
        {"A": (5000, (0.74, 0.80), (0.93, 0.90)), "B": (4000, (0.68, 0.80), (0.78, 0.90))},
        {"A": (5000, (0.85, 0.70), (0.86, 0.85)), "B": (4000, (0.65, 0.70), (0.66, 0.85))},
    ],
    ids=["the gap closes", "the gap widens", "the gap stays"],
)
def test_a_model_that_is_better_for_everyone_is_levelled_up_whatever_its_gap(seed, groups):
    result = compared(pair(seed, groups, agreement=0.99))
    assert result.verdict == "levelled up" and result.headline.startswith("Every group gained")


def test_a_gap_that_widens_because_only_the_best_group_gains_is_neither_good_nor_worse():
    groups = {"A": (5000, (0.8, 0.8), (0.92, 0.85)), "B": unchanged(4000, 0.65, 0.8)}
    result = compared(pair(0, groups, agreement=1))
    assert result.verdict == "inconclusive" and "rose" in result.reason


@SEEDS
@pytest.mark.parametrize(
    "groups",
    [
        {"A": (5000, (0.91, 0.56), (0.60, 0.893)), "B": unchanged(4000, 0.59, 0.89)},
        # So small a group leaves the overall rates within the margin.
        {"A": (700, (0.90, 0.75), (0.70, 0.925)), "B": unchanged(9000, 0.68, 0.80)},
    ],
)
def test_taking_the_best_groups_sensitivity_away_is_levelling_down(seed, groups):
    result = compared(pair(seed, groups, agreement=1))
    assert result.verdict == "levelled down" and result.outcomes["group"]["B"] == "no clear change"


@pytest.mark.parametrize("shift", [0.15, 0.6, -0.6])
def test_the_same_model_at_another_threshold_is_told_so(shift):
    old, _ = pair(0, {"A": unchanged(5000, 0.82, 0.9), "B": unchanged(4000, 0.6, 0.9)})
    result = compared([old, old.assign(risk=expit(logit(old.risk) + shift))])
    assert result.verdict not in ("improved", "levelled up")
    assert result.headline.startswith("Only the threshold moved")


def test_another_model_that_only_selects_more_is_no_improvement_even_if_misses_are_dear():
    groups = {"A": (20_000, (0.82, 0.9), (0.926, 0.773)), "B": (20_000, (0.6, 0.9), (0.785, 0.773))}
    result = compared(pair(0, groups, agreement=0.99), miss_cost=20, margin=0.03)
    assert result.change.estimate("gap").is_below(0) and not result.harmed
    assert result.verdict == "inconclusive" and "moving the control's threshold" in result.reason


@SEEDS
def test_a_gap_mended_at_womens_cost_names_them(seed):
    result = compared(pair(seed, MENDED, women_lose=0.2), ["group", "sex"])
    assert result.verdict == "levelled down" and "sex: f" in result.harmed
    assert "sex f lost" in result.headline and result.verdicts["sex"] == "worse"


def test_of_two_attributes_either_gap_may_be_the_one_that_falls():
    result = compared(pair(0, MENDED), ["sex", "group"])
    assert result.verdict == "improved" and result.verdicts == {"sex": "inconclusive", "group": "improved"}


@SEEDS
def test_patients_with_no_recorded_group_may_not_be_harmed_and_are_in_no_gap(seed):
    result = compared(pair(seed, MENDED | {"unknown": (300, (0.85, 0.8), (0.5, 0.5))}))
    assert (result.verdict, result.harmed) == ("levelled down", ["(missing)"])
    assert "patients with no recorded group lost" in result.headline and result.candidate.gap < 0.06


def test_a_group_too_small_to_judge_is_named():
    result = compared(pair(0, MENDED | {"C": unchanged(30, 0.85, 0.8)}, agreement=1))
    assert result.not_covered == ["C"] and result.outcomes["group"]["C"] == "not covered"
    assert any(text.startswith("Not covered") and '"C"' in text for text in result.caveats)


def test_a_trade_is_judged_at_the_cost_that_is_stated():
    tables = pair(0, MENDED)
    assert compared(tables, miss_cost=10).verdict == "improved"
    cheap = compared(tables, miss_cost=0.5)
    assert (cheap.verdict, cheap.harmed) == ("levelled down", ["B"])


def test_net_benefit_is_that_of_dcurves():
    tables = pair(0, MENDED)
    result = compared(tables, threshold=0.2, miss_cost=4)
    for arm, table in zip((result.control, result.candidate), tables, strict=True):
        for metrics, rows in ((arm, table), (arm.groups["B"], table[table.group == "B"])):
            curve = dca(rows[["ill", "risk"]].copy(), "ill", ["risk"], thresholds=[0.2])
            assert metrics.net_benefit == pytest.approx(
                curve.set_index("model").net_benefit["risk"], abs=1e-12
            )


@pytest.mark.parametrize(("risk", "cost"), [(0.1, 9), (0.5, 1)])
def test_the_implied_cost_is_the_odds_at_the_threshold_however_the_scores_are_scaled(risk, cost):
    random = np.random.default_rng(0)
    true = random.beta(1, 2, 40_000)
    table = pd.DataFrame(
        {"group": ["A", "B"] * 20_000, "ill": (random.random(40_000) < true) * 1, "risk": true**3}
    )
    table = table.rename_axis("scan").reset_index()
    assert compared([table, table], threshold=risk**3).miss_cost == pytest.approx(cost, rel=0.12)


def test_the_table_counts_a_patient_once_however_many_images_they_have():
    tables = pair(0, MENDED)
    repeated = [
        pd.concat([table, table[table.group == "B"]]).assign(
            patient=lambda rows: rows.scan, scan=range(13_000)
        )
        for table in tables
    ]
    once, twice = patients_table(compared(tables)), patients_table(compared(repeated, subject="patient"))
    old, new = tables
    assert once.rows == twice.rows
    assert list(once.rows[-1][:4]) == [
        "Everyone",
        old.ill.sum(),
        ((old.risk <= 0.5) & (old.ill == 1)).sum(),
        ((new.risk <= 0.5) & (new.ill == 1)).sum(),
    ]


def test_the_headline_stays_short_whatever_the_groups_are_called():
    names = [f"people of the {side} part of the upper valley and its hills" for side in "abcdef"]
    better, worse = ((1500, (0.75, 0.8), rates) for rates in ((0.9, 0.9), (0.6, 0.7)))
    result = compared(pair(0, dict(zip(names, [better, worse] * 3, strict=True))))
    assert len(result.headline.split()) <= MOST_WORDS
    assert re.fullmatch(r"3 groups.* gained.*; 3 groups.* lost.*\.", result.headline)
    assert in_words(result)[0].endswith(result.headline)


@pytest.mark.parametrize("words", range(1, 7))
def test_however_short_the_headline_it_never_counts_one_kind_of_error_alone(words):
    gains, trades, loses = ((0.7, 0.85), (0.85, 0.8)), ((0.9, 0.6), (0.78, 0.85)), ((0.8, 0.8), (0.7, 0.7))
    groups = {
        " ".join([name] * words): (3000, *rates)
        for name, rates in zip("ABC", (gains, trades, loses), strict=True)
    }
    headline = compared(pair(0, groups)).headline
    assert re.search("gained.*traded.*lost", headline)
    assert headline.count("missed") == headline.count("false alarm")


def test_with_one_seed_a_method_must_halve_the_gap():
    cohort, methods = Cohort(0, 6000), [Method(bias=bias, seed_noise=0) for bias in (1, 0.7)]
    once = cohort.compare(*methods, seeds=1)
    assert once.verdict == "inconclusive" and "three seeds" in once.advice
    assert cohort.compare(*methods, seeds=3).verdict == "improved"


@pytest.mark.parametrize(
    "options", [{"miss_cost": 0}, {"requirements": {"auc": 0.9}}, {"requirements": {"gap": 5}}]
)
def test_terms_that_mean_nothing_are_refused(options):
    with pytest.raises(UserError, match=r"such as|as in"):
        compared(pair(0, {"A": unchanged(50, 0.8, 0.8), "B": unchanged(50, 0.8, 0.8)}), **options)


def test_a_group_with_more_missed_cases_is_never_said_to_have_gained():
    groups = {"A": (3000, (0.9, 0.6), (0.78, 0.85)), "B": (6000, (0.7, 0.85), (0.77, 0.85))}
    result = compared(pair(0, groups))
    assert result.outcomes["group"] == {"A": "traded", "B": "gained"}
    assert re.search(r"group A traded, with \d+ more missed cases", result.headline)


def test_missing_a_requirement_that_the_control_met_is_harm():
    groups = {"A": (3000, (0.95, 0.6), (0.84, 0.9)), "B": (9000, (0.92, 0.88), (0.945, 0.88))}
    result = compared(pair(0, groups), requirements={"sensitivity": 0.9})
    assert result.verdict == "levelled down" and "the required sensitivity is missed" in result.reason


def test_a_small_groups_gain_that_costs_more_cases_overall_is_not_levelling_up():
    groups = {"A": (40_000, (0.9, 0.85), (0.885, 0.85)), "B": (1500, (0.6, 0.85), (0.8, 0.85))}
    assert compared(pair(0, groups, agreement=1)).verdict != "levelled up"


def test_two_coins_are_not_fair_enough():
    tables = pair(0, dict.fromkeys("AB", unchanged(9000, 0.5, 0.5)))
    assert compared(tables, requirements={"gap": 0.1}).verdict == "inconclusive"


def test_of_three_classes_one_may_not_be_found_less_often_for_the_sake_of_the_others():
    random, classes = np.random.default_rng(0), ["cancer", "mole", "other"]
    label, group, luck = random.integers(3, size=9000), random.integers(2, size=9000), random.random(9000)

    def table(recalls):
        chosen = np.where(luck < np.array(recalls)[group, label], label, (label + 1) % 3)
        scores = pd.DataFrame(np.eye(3)[chosen] * 0.7 + 0.1, columns=[f"risk_{name}" for name in classes])
        return scores.assign(scan=range(9000), group=group, ill=np.take(classes, label))

    result = compared(
        [table([[0.9, 0.8, 0.8], [0.9, 0.5, 0.6]]), table([[0.75, 0.88, 0.88], [0.7, 0.85, 0.85]])]
    )
    assert result.verdict == "levelled down" and 'overall sensitivity for "cancer" fell' in result.reason


def test_harm_to_women_in_one_finding_is_not_averaged_away():
    lifted = {"A": (5000, (0.84, 0.79), (0.88, 0.83)), "B": (4000, (0.66, 0.80), (0.86, 0.83))}
    same = {"A": unchanged(5000, 0.75, 0.8), "B": unchanged(4000, 0.75, 0.8)}
    tables = [
        x.rename(columns={"ill": "ill_x", "risk": "risk_x"}).assign(ill_y=y.ill, risk_y=y.risk)
        for x, y in zip(pair(0, lifted), pair(0, same, women_lose=0.3), strict=True)
    ]
    result = compared(tables, ["group", "sex"], findings=["x", "y"])
    assert result.verdict == "levelled down" and "sex: f" in result.harmed and "lost in y" in result.headline


def test_more_false_alarms_that_buy_a_group_nothing_are_harm_though_they_may_be_within_the_margin():
    groups = {"A": (3000, (0.85, 0.9), (0.85, 0.873)), "B": (3000, (0.85, 0.7), (0.85, 0.78))}
    result = compared(pair(0, groups, agreement=0.99))
    assert result.change.groups["A"].specificity < -0.02 < result.change.groups["A"].specificity_interval[1]
    assert (
        result.verdict == "levelled down"
        and 'specificity fell for group "A"' in result.reason.partition("; also")[0]
    )


def test_trades_within_the_margin_that_leave_more_errors_are_not_levelling_up():
    groups = {"A": (30_000, (0.85, 0.9), (0.85, 0.89)), "B": (6000, (0.85, 0.7), (0.835, 0.73))}
    result = compared(pair(0, groups, agreement=1))
    assert result.worst_served[0].estimate("gain").is_above(0) and result.change.net_benefit < 0
    assert result.verdict != "levelled up"
