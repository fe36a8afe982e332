import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as models
from sklearn.metrics import roc_auc_score

from fairray.report.tables.results import comparison_tables
from tests.evaluation.pairs import compared


def table(own_gap, rows=8000):
    """Keratoses are hard, and common in the old. Beyond that, the old lose `own_gap` in specificity."""
    random = np.random.default_rng(0)
    old, ill = random.random(rows) < 0.5, random.random(rows) < 0.25
    kind = np.where(ill, "melanoma", np.where(random.random(rows) < 0.05 + 0.4 * old, "keratosis", "nevus"))
    alarms = np.select([ill, kind == "keratosis"], [0.8, 0.5], 0.1) + own_gap * old * ~ill
    columns = {"group": np.where(old, "old", "young"), "ill": ill * 1, "kind": kind}
    columns |= {"risk": (random.random(rows) + (random.random(rows) < alarms)) / 2}
    columns |= {"site": np.where(random.random(rows) < 0.2 + 0.5 * ill, "clinic", "screening")}
    return pd.DataFrame(columns).rename_axis("scan").reset_index()


def test_what_remains_of_a_gap_is_the_groups_coefficient_beside_the_kind_of_case():
    tables = table(0.1), table(0)
    result = compared(tables, case_mix="kind")
    (split,) = (each for each in result.case_mix if each.metric == "specificity")
    for arm, rows, truth in zip((split.control, split.candidate), tables, (0.1, 0), strict=True):
        healthy = rows[rows.ill == 0].assign(right=lambda of: (of.risk <= 0.5) * 1.0)
        reference = models.ols("right ~ group + kind", healthy).fit().params["group[T.young]"]
        assert arm.remaining == pytest.approx(reference, abs=1e-9)
        assert arm.explained + arm.remaining == pytest.approx(arm.gap)
        assert arm.remaining_interval[0] < truth < arm.remaining_interval[1]
        assert arm.explained_interval[0] < 0.16 < arm.explained_interval[1]
    assert "case-mix" in comparison_tables(result) and list(result.outcomes) == ["group"]


def test_groups_with_no_kind_in_common_have_nothing_explained():
    rows = table(0).assign(kind=lambda of: of.group)
    assert all(split.control.explained is None for split in compared([rows, rows], case_mix="kind").case_mix)


def test_a_site_that_predicts_the_label_is_a_caveat_and_has_figures_of_its_own():
    rows = table(0)
    result = compared([rows, rows], site="site")
    assert result.site_auc == pytest.approx(roc_auc_score(rows.ill, rows.site == "clinic"))
    assert any("The site alone predicts" in text for text in result.caveats)
    there = rows[rows.site == "clinic"]
    assert result.sites["clinic"].control.auc == pytest.approx(roc_auc_score(there.ill, there.risk))
