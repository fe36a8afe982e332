"""Codes for a missing value never become groups, ages or labels, and real values never go missing."""

import pytest

from fairray import UserError, audit, check
from fairray.config.data import Column
from fairray.data.tables.columns import read_groups
from fairray.data.tables.table import read_table
from tests.data.hospital import cycle, job_in, scans, table

AGES = list(range(30, 80))


def missing_in(tmp_path, title, cells, **source):
    rows = read_table(table(tmp_path / "t.csv", row=range(len(cells)), **{title: cells}))
    codes = read_groups(rows, Column(column=title, **source)).codes
    return [cell for cell, code in zip(cells, codes, strict=True) if code < 0], rows.warnings


@pytest.mark.parametrize(
    "code",
    [
        *(".a", ".Z", "._", "UNK", "UNABLE TO OBTAIN", "PATIENT DECLINED TO ANSWER", "Not recorded", "U"),
        *("Refused", "Unknown/Not specified", "Prefer not to say", "not_reported", "N/K", "SEX_UNKNOWN"),
        *("NotReported", "99 - Refused", "Don't know", "999", "-99", "-9", "9"),
    ],
)
def test_a_code_is_no_group(tmp_path, code):
    missing, warnings = missing_in(tmp_path, "sex", [code, "F", "M"])
    assert missing == [code] and warnings == [f"Taken as missing in sex: 1 {code!r} (row 2)."]


@pytest.mark.parametrize(
    ("title", "cells", "codes"),
    [
        ("tone", ["FST_I", "FST_II"], ["FST_UNKNOWN"]),
        ("skin_type", ["I", "II"], ["SKIN_TYPE_NOT_STATED"]),
        ("clinic", [1, 2, 3, 9], [99, 888]),
        ("race", [1, 2, 8, 9], []),
        ("clinic", [12, 35, 88, 99], []),
        ("clinic", [77, 88, 99], []),
        ("Male", [1, -1], []),
        ("Male", [1, -1], ["NA"]),
        ("Male", [0, 1], [-1]),
        ("x", ["Other", "None", "Not Hispanic", "Asian, unspecified", "U", "No Finding", "UK", "Nr. 1"], []),
        ("stage", ["Unknown primary", "Cognitive decline", "Stage 3, unspecified", "(not stated)"], []),
    ],
)
def test_a_column_tells_its_codes_from_its_groups(tmp_path, title, cells, codes):
    assert missing_in(tmp_path, title, [*cells, *codes])[0] == codes


@pytest.mark.parametrize(
    ("title", "numbers", "codes"),
    [
        ("age", [*AGES, 99, 104], [999, -99, 9999, 998, -2, 150, 414, ".a", "AGE_UNKNOWN"]),
        ("bmi", AGES, [999.9, -9]),
        ("birth weight", [640, 888, 999, 3400], [-99]),
        ("dioptres", [-9, -6.5, -2, 3], [-99]),
        ("age", range(0, 216, 3), []),
        ("age_months", [*AGES, 140], []),
    ],
)
def test_a_code_is_in_no_bin(tmp_path, title, numbers, codes):
    assert missing_in(tmp_path, title, [*numbers, *codes], bins=[50, 65])[0] == codes


def test_a_map_keeps_a_code_as_a_group(tmp_path):
    groups = {"F": "F", "declined": ["Refused", "999"]}
    assert missing_in(tmp_path, "sex", ["F", "Refused", "999", ".a"], map=groups)[0] == [".a"]


def test_a_group_that_may_be_no_answer_gets_a_warning(tmp_path):
    missing, (warning,) = missing_in(tmp_path, "race", ["Black", "White", "Other/Unknown"])
    assert not missing and all(of in warning for of in ("'Other/Unknown'", "missing_values", "--missing"))


def test_a_filter_passes_no_code(tmp_path):
    scans(tmp_path, ill=cycle("01"), age=[999] * 6 + list(range(20, 74)))
    assert check(job_in(tmp_path, findings=["ill"], where={"age": {"at_least": 18}}))["rows"] == 54


def test_signs_are_two_classes_and_two_groups(tmp_path):
    scans(tmp_path, blond=cycle([1, -1, -1]), sex=cycle([1, 1, 1, -1, -1, -1]), risk=0.5)
    found = check(job_in(tmp_path, findings=["blond"]))
    assert found["findings"]["blond"] == {"negative": 40, "positive": 20}
    assert found["attributes"]["sex"] == {"1": 30, "-1": 30}
    for no in ("0", "-1"):
        job = job_in(tmp_path, label="blond", prompts={no: "dark", "1": "blond"})
        assert check(job)["labels"] == {no: 40, "1": 20}
    result = audit(tmp_path / "rows.csv", label="blond", score="risk", attributes=["sex"], resamples=0)
    assert set(result.to_dict()["attributes"]["sex"]["groups"]) == {"1", "-1"}


def test_signs_beside_blanks_are_asked_about(tmp_path):
    scans(tmp_path, ill=cycle(["1", "-1", ""]), risk=0.5)
    with pytest.raises(UserError, match="what -1 and a blank mean"):
        check(job_in(tmp_path, findings=["ill"]))
    with pytest.raises(UserError, match="what -1 and a blank mean"):
        audit(tmp_path / "rows.csv", label="ill", score="risk", attributes=["sex"], resamples=0)


@pytest.mark.parametrize("empty", ["[]", "{}", "[ ]", "['']"])
def test_an_empty_list_is_an_ungraded_case(tmp_path, empty):
    scans(tmp_path, seen=cycle(["['Eczema', 'Acne']", "['Acne']", "['Eczema']", empty, "Not assessed"]))
    task = {"findings_in": "seen", "findings": ["Eczema"]}
    with pytest.raises(UserError, match="what a blank means"):
        check(job_in(tmp_path, **task))
    for meaning, counts in {"left_out": [12, 24, 24], "negative": [24, 24, 12]}.items():
        found = check(job_in(tmp_path, **task, unmentioned=meaning))
        assert list(found["findings"]["Eczema"].values()) == counts
