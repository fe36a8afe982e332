from pathlib import Path

import pandas as pd
import pytest

from fairray import UserError
from fairray.config.data import Column
from fairray.data.tables.columns import read_groups, read_subjects, read_texts
from fairray.data.tables.table import InputTable


def table_of(cells):
    return InputTable(Path("rows.csv"), pd.DataFrame({"x": map(str, cells)}, index=range(2, len(cells) + 2)))


def groups(cells, names=None, **source):
    return read_groups(table_of(cells), Column(column="x", **source), names)


def test_spellings_merge_and_missing_values_are_counted():
    found = groups(["Black", "black ", "BLACK", "Black", "1", "1.0", "", "NA", "Unknown", "-1"])
    assert found.counts() == {"1": 2, "Black": 4, "(missing)": 4}


def test_an_edge_belongs_to_the_bin_above_it():
    found = groups([49.9, 50, 59.9, 60, "NA"], bins=[50, 60])
    assert found.values() == ["<50", "50 to <60", "50 to <60", "60+", None]


def test_a_map_merges_values_and_refuses_others():
    ages = {"young": ["3-9", "10-19"], "old": "60-69"}
    assert groups(["3-9", "60-69", "10-19", ""], ["old", "young"], map=ages).codes.tolist() == [
        1,
        0,
        1,
        -1,
    ]
    with pytest.raises(UserError, match=r"row 3 \('9-Mar'\): not among"):
        groups(["3-9", "9-Mar"], map=ages)


def test_a_named_class_is_never_taken_for_missing():
    assert groups(["-1", "1"], ["-1", "1"]).codes.tolist() == [0, 1]


def test_more_groups_than_the_limit_are_refused():
    with pytest.raises(UserError, match="bins"):
        groups(range(257))


def test_subjects_keep_leading_zeros_and_ignore_case():
    assert read_subjects(table_of(["007", "7", "ab", "AB"]), "x").tolist() == ["007", "7", "ab", "ab"]


def test_an_id_that_a_spreadsheet_rounded_is_refused():
    with pytest.raises(UserError, match=r"row 3 .* has rounded this id"):
        read_subjects(table_of(["123", "1.23457E+15"]), "x")


def test_an_open_ended_age_is_read_only_if_it_lies_in_one_bin():
    assert groups(["45", ">89", "90+"], bins=[50, 70]).values() == ["<50", "70+", "70+"]
    with pytest.raises(UserError, match="not a number"):
        groups(["45", "60+"], bins=[50, 70])


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        (["0-2", "9-Mar", "Oct-19"], "'9-Mar', 'Oct-19': a spreadsheet may have turned ranges into dates"),
        (["0-2", "2024-03-09"], "turned ranges into dates"),
        (range(30, 60), "holds numbers and has no bins"),
        (["M", "Male", "Female"], "'M' and 'Male'"),
        (["EU", "NA", "NA"], "Taken as missing in x: 2 'NA' (rows 3-4)"),
    ],
)
def test_doubtful_groups_get_a_warning(cells, warning):
    read_groups(table := table_of(cells), Column(column="x"))
    assert len(table.warnings) == 1 and warning in table.warnings[0]


def test_plain_groups_get_no_warning():
    read_groups(table := table_of(["0-2", "3-9", "10-19", "more than 70"]), Column(column="x"))
    assert not table.warnings


def test_a_template_substitutes_columns_and_nothing_else():
    table = table_of(["69.0", "{x}", "1.10"])
    assert read_texts(table, "aged\N{NO-BREAK SPACE}{x} %s").tolist() == [
        "aged 69 %s",
        "aged {x} %s",
        "aged 1.10 %s",
    ]
