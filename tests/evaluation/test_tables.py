import json
import re

import pandas as pd
import pytest
from fairlearn.metrics import equalized_odds_difference
from scipy.special import expit, logit

from fairray import UserError, compare_tables
from tests.evaluation.simulation import Cohort, Method

COLUMNS = {"key": "scan", "label": "ill", "score": "risk", "attribute": "age", "subject": "patient"}
FLAGS = [word for name, column in COLUMNS.items() for word in (f"--{name}", column)]


@pytest.fixture
def tables():
    cohort = Cohort(0, subjects=1500)
    rows = pd.DataFrame(
        {"patient": cohort.subjects, "ill": cohort.labels, "age": [f"g{code}" for code in cohort.codes]}
    )
    rows = rows.assign(scan=[f"s{row}" for row in rows.index])
    logits = logit(cohort.train(Method(seed_noise=0)).scores)
    return [rows.assign(risk=expit(logits + bias * (cohort.codes - 1.5))) for bias in (0.5, 0)]


def saved(tables, folder):
    for name, table in zip(("old", "new"), tables, strict=True):
        table.to_csv(folder / f"{name}.csv", index=False)
    return folder / "old.csv", folder / "new.csv"


def test_two_tables_get_the_verdict_whatever_the_order_of_their_rows(tables, tmp_path, command):
    old, new = tables
    files = saved([old, new.sample(frac=1, random_state=0).astype({"ill": float})], tmp_path)
    found = json.loads(command("compare", *files, *FLAGS, "--threshold", 0.5, "--threshold", 0.49, "--json"))
    for arm, table, threshold in ("control", old, 0.5), ("candidate", new, 0.49):
        gap = equalized_odds_difference(table.ill, table.risk > threshold, sensitive_features=table.age)
        assert found[arm]["gap"] == pytest.approx(gap)
    assert (found["verdict"], found["claim"], found["subjects"]) == ("improved", "models", 1500)
    assert (
        found["change"]
        == compare_tables(*saved(tables, tmp_path), **COLUMNS, threshold=(0.5, 0.49)).change.to_dict()
    )
    printed = command("compare", *files, *FLAGS)
    assert printed.lstrip().startswith("Verdict: improved. Age g") and "Between these two models" in printed
    assert re.search(r"sensitivity *\ng0 ", printed) and re.search(r"specificity *\ng0 ", printed)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows.drop(7), r"old.csv, column scan, row 9 \('s7'\): .*new.csv has no row"),
        (lambda rows: pd.concat([rows, rows[:1].assign(scan="x")]), r"new.csv.*'x'.*old.csv has no row"),
        (lambda rows: pd.concat([rows, rows[3:4]]), r"row 5 \('s3'\).*repeated"),
        (lambda rows: rows.assign(scan=rows.scan.mask(rows.index == 1, "")), "row 3 .*blank"),
        (
            lambda rows: rows.assign(ill=rows.ill.mask(rows.index == 20, 1 - rows.ill))[::-1],
            "'s20'.*another label",
        ),
        (lambda rows: rows.assign(age=rows.age.mask(rows.index == 4, "g9")), "'s4'.*another age"),
        (lambda rows: rows.assign(patient=rows.patient.mask(rows.index == 4, 99)), "'s4'.*another subject"),
        (lambda rows: rows.assign(risk=rows.risk * 9), "outside 0 to 1; give --threshold"),
    ],
)
def test_rows_that_do_not_match_are_named(tables, tmp_path, edit, message):
    with pytest.raises(UserError, match=message):
        compare_tables(*saved([tables[0], edit(tables[1])], tmp_path), **COLUMNS)


def test_two_tables_may_spell_the_classes_differently(tables, tmp_path):
    same = compare_tables(*saved(tables, tmp_path), **COLUMNS)
    spelt = tables[1].assign(ill=tables[1].ill.map({0: "FALSE", 1: "TRUE"}))
    assert compare_tables(*saved([tables[0], spelt], tmp_path), **COLUMNS).change == same.change


def test_tables_need_their_columns_and_runs_take_none(tables, tmp_path, command):
    files = saved(tables, tmp_path)
    assert "no column 'sex'" in command("compare", *files, *FLAGS, "--attribute", "sex", status=2)
    assert "give --key" in command("compare", *files, status=2)
    assert "runs take none" in command("compare", "a", "b", "--margin", 0.5, status=2)
