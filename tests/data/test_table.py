import numpy as np
import pandas as pd
import pytest

from fairray import UserError
from fairray.config.data import Column
from fairray.data.table import read_table
from fairray.data.values import read_groups, read_subjects

CLEAN = 'id,note,score\n007,"red, ""swollen""\nlid",0.5\n8,Ödem,1.25\n'
EXPECTED = {"id": ["007", "8"], "note": ['red, "swollen"\nlid', "Ödem"]}
SEMICOLONS = 'id;note;score\n007;"red, ""swollen""\nlid";0,5\n8;Ödem;1,25\n'


def read(tmp_path, content, columns=("id", "note", "score")):
    (tmp_path / "rows.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / "rows.csv", columns)


def groups(tmp_path, cells, names=None, **source):
    table = read(tmp_path, "row,x\n" + "".join(f"1,{cell}\n" for cell in cells), ["x"])
    return read_groups(table, Column(column="x", **source), names)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("score\n", "score\r\n").replace("5\n", "5\r\n"),
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        "Eye clinic export,,\n\n" + CLEAN + ",,\n\n",
        CLEAN.replace("id,note,score", " ID ,Note,SCORE"),
    ],
)
def test_an_ordinary_file_reads_like_the_clean_one(tmp_path, content):
    table = read(tmp_path, content)
    assert table.cells[["id", "note"]].to_dict("list") == EXPECTED
    assert table.numbers("score").tolist() == [0.5, 1.25]


def test_parquet_keeps_every_digit(tmp_path):
    scores = np.random.default_rng(0).random(200)
    pd.DataFrame({"id": 7, "long": scores, "short": scores.astype("float32")}).to_parquet(
        tmp_path / "rows.parquet"
    )
    table = read_table(tmp_path / "rows.parquet", ["id", "long", "short"])
    assert table.cells["id"].iloc[0] == "7"
    assert (table.numbers("long") == scores).all() and (
        table.numbers("short") == scores.astype("float32")
    ).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("note", "notes"), "no column 'note'; did you mean 'notes'"),
        (CLEAN + "9,cut off", "row 4: 2 cells"),
        (CLEAN + "9,a, b,0.5\n", "row 4: 4 cells"),
        (CLEAN + '9,"open,0.5\n10,b,0.5\n', "row 4: .* unpaired quote"),
        (CLEAN + "9,a,high\n", r"column score, row 4 \('high'\): not a number"),
        (CLEAN.encode() + "9,Ödem,1\n".encode("cp1252"), "line 5: not UTF-8"),
        ("id,note,note,score\n1,a,b,1\n", "2 columns are called 'note'"),
        ("id,note,score\n", "no rows"),
        ("", "no column"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content).numbers("score")


def test_spellings_merge_and_missing_values_are_counted(tmp_path):
    found = groups(tmp_path, ["Black", "black ", "BLACK", "Black", "1", "1.0", "", "NA", "Unknown", "-1"])
    assert found.counts() == {"1": 2, "Black": 4, "(missing)": 4}


def test_an_edge_belongs_to_the_bin_above_it(tmp_path):
    found = groups(tmp_path, [49.9, 50, 59.9, 60, "NA"], bins=[50, 60])
    assert found.values() == ["<50", "50 to <60", "50 to <60", "60+", None]


def test_a_map_merges_values_and_refuses_others(tmp_path):
    ages = {"young": ["3-9", "10-19"], "old": "60-69"}
    assert groups(tmp_path, ["3-9", "60-69", "10-19", ""], ["old", "young"], map=ages).codes.tolist() == [
        1,
        0,
        1,
        -1,
    ]
    with pytest.raises(UserError, match=r"row 3 \('9-Mar'\): not among"):
        groups(tmp_path, ["3-9", "9-Mar"], map=ages)


def test_a_named_class_is_never_taken_for_missing(tmp_path):
    assert groups(tmp_path, ["-1", "1"], ["-1", "1"]).codes.tolist() == [0, 1]


def test_a_number_without_bins_is_refused(tmp_path):
    with pytest.raises(UserError, match="bins"):
        groups(tmp_path, range(257))


def test_subjects_keep_leading_zeros_and_ignore_case(tmp_path):
    table = read(tmp_path, "id\n007\n7\nab\nAB\n", ["id"])
    assert read_subjects(table, "id").tolist() == ["007", "7", "ab", "ab"]
