import base64
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import equalized_odds_difference
from sklearn.metrics import roc_auc_score

import fairray
from fairray import UserError
from tests.evaluation.simulation import Cohort, Method
from tests.evaluation.tables import audit_at, random_table
from tests.report.pages import AWKWARD_NAMES, Page
from tests.support import ROOT

COLUMNS = {"label": "ill", "score": "risk", "resamples": 100}


@pytest.fixture
def rows():
    random = np.random.default_rng(0)
    ill = random.random(400) < 0.5
    columns = {
        "ill": ill,
        "risk": np.clip(0.35 + 0.3 * ill + random.normal(0, 0.2, 400), 0, 1).astype("float32"),
        "site": random.choice([*AWKWARD_NAMES, None], 400),
        "age": pd.cut(random.integers(20, 80, 400), [0, 50, 99]),
        "unused": [[]] * 400,
    }
    return pd.DataFrame(columns, index=pd.Index(random.permutation(400), name="scan"))


def shown(result, folder):
    """The text, and that of each plot."""
    (folder / "shown.html").write_text(html := result._repr_html_(), encoding="utf-8")
    plots = [ElementTree.fromstring(base64.b64decode(code)) for code in re.findall(r'base64,([^"]+)', html)]
    return Page(folder / "shown.html"), ["".join(plot.itertext()) for plot in plots]


def test_a_dataframe_is_audited_as_its_file_is_and_stays_as_it_was(rows, tmp_path):
    before, found = rows.copy(), fairray.audit(rows, attributes=["site", "age"], **COLUMNS)
    assert found.auc == pytest.approx(roc_auc_score(rows.ill, rows.risk), abs=1e-12)
    gap = equalized_odds_difference(rows.ill, rows.risk > 0.5, sensitive_features=rows.age.astype(str))
    assert found.attributes["age"].eodds == pytest.approx(gap)
    assert found.attributes["site"].missing == rows.site.isna().sum() > 0 and rows.equals(before)
    rows.astype({"risk": float}).to_csv(tmp_path / "rows.csv")
    assert found == fairray.audit(tmp_path / "rows.csv", attributes=["site", "age"], **COLUMNS)


def test_two_dataframes_are_matched_by_their_index(rows):
    other = rows.assign(risk=rows.risk.round(1))[::-1]
    found = fairray.compare_tables(rows, other, key="scan", attribute="age", **COLUMNS)
    before, after = (roc_auc_score(of.ill, of.risk) for of in (rows, other))
    assert found.change.auc == pytest.approx(after - before)
    with pytest.raises(UserError, match="the control's DataFrame, column scan, row 399 "):
        fairray.compare_tables(rows, other[1:], key="scan", attribute="age", **COLUMNS)
    with pytest.raises(UserError, match="compare_tables"):
        fairray.compare(rows, other)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows[:0], "the DataFrame: the table has no rows"),
        (lambda rows: rows.drop(columns="risk"), "no column 'risk'"),
        (lambda rows: rows.assign(risk=[0.5, np.nan, *rows.risk[2:]]), "row 1 .*not a number"),
        (lambda rows: pd.concat([rows, rows.ill], axis=1), "2 columns are called 'ill'"),
    ],
)
def test_a_dataframes_faults_are_named(rows, edit, message):
    with pytest.raises(UserError, match=message):
        fairray.audit(edit(rows), attributes=["site"], **COLUMNS)


def test_an_audit_shows_its_groups_as_text_in_a_table_and_a_plot(rows, tmp_path):
    found = fairray.audit(rows, attributes=["site"], **COLUMNS)
    page, plots = shown(found, tmp_path)
    for name, group in found.attributes["site"].groups.items():
        assert f"{name} {group.count} {100 * group.auc:.1f} " in page.text and name in plots[1]
    assert "script" not in page.tags and f"(missing) {rows.site.isna().sum()}" in page.text


@pytest.mark.parametrize("options", [{}, {"labelled": False, "gap": "recall_gap"}], ids=["label", "none"])
def test_a_comparison_shows_its_verdict_and_a_part_of_it_stays_text(options, tmp_path):
    found = Cohort(0, 200, names=AWKWARD_NAMES).compare(Method(bias=1.5), Method(), seeds=1, **options)
    page, plots = shown(found, tmp_path)
    assert (
        page.text.startswith(f"Verdict: {found.verdict}. {found.headline} ")
        and found.reason in page.text
        and "script" not in page.tags
    )
    assert found.caveats[0] in page.text and f"{100 * found.change.gap:+.1f}" in page.text and len(plots) == 3
    assert found.change._repr_html_() is None


def test_an_audit_of_three_classes_without_intervals_is_shown(tmp_path):
    found = audit_at(random_table(0, classes=3), None, resamples=0)
    assert f"All rows {found.count} {100 * found.auc:.1f}" in shown(found, tmp_path)[0].text


@pytest.mark.slow
def test_the_example_runs_and_shows_each_result_as_tables_and_plots(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=900)
    nbformat.write(notebook, tmp_path / "executed.ipynb")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    audit, comparison, _, study = (each.data["text/html"] for each in outputs if "data" in each)
    assert all("<table" in html and "<img" in html for html in (audit, comparison, study))
    assert "Verdict: improved" in comparison and "thresholds by group" in study
