import csv
import io
import json
import logging

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairray import UserError
from fairray.data.tables.table import read_table

CLEAN = 'id,note,score\n007,"red, ""swollen""\nlid",0.5\n8,Ödem,1.25\n'
EXPECTED = {"id": ["007", "8"], "note": ['red, "swollen"\nlid', "Ödem"]}
SEMICOLONS = 'id;note;score\n007;"red, ""swollen""\nlid";0,5\n8;Ödem;1,25\n'
RECORDS = pd.DataFrame(EXPECTED | {"score": [0.5, 1.25]}).to_dict("records")


def read(tmp_path, content, columns=("id", "note", "score")):
    (tmp_path / "rows.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / "rows.csv", columns)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("score\n", "score\r\n").replace("5\n", "5\r\n"),
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        "Eye clinic export,,\n\n" + CLEAN + ",,\n\n",
        CLEAN.replace("id,note,score", " ID ,Note,SCORE"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n8", "\n\n,,\nid,note,score\n8"),
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace(";", "\t").encode("utf-16"),
        "".join(json.dumps(row) + "\n" for row in RECORDS),
    ],
)
def test_an_ordinary_file_reads_like_the_clean_one(tmp_path, content):
    table = read(tmp_path, content)
    assert table.cells[["id", "note"]].to_dict("list") == EXPECTED
    assert table.numbers("score").tolist() == [0.5, 1.25]


@pytest.mark.parametrize(
    "content", [CLEAN.encode() + "9,Ödem,1\n".encode("cp1252"), "id,note,score\n1,отёк,1\n".encode("cp1251")]
)
def test_what_is_not_utf8_is_never_garbled_in_silence(tmp_path, content, monkeypatch):
    warnings = []
    monkeypatch.setattr(logging.getLogger("fairray"), "warning", warnings.append)
    read(tmp_path, content)
    assert "is not UTF-8 and is read as Windows-1252, which garbles" in warnings[0]


@pytest.mark.parametrize("note", ["37°C ±½ µ€", "a;|é €Ü,ß’ñ", "水肿", "😀±≥§§"])  # noqa: RUF001
def test_utf8_is_never_taken_for_another_encoding(tmp_path, note):
    assert read(tmp_path, f'id,note,score\n1,"{note}",1\n').cells.note.tolist() == [note]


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
        ("id,note,note,score\n1,a,b,1\n", "2 columns are called 'note'"),
        ("id,note,score\n", "no rows"),
        ("1,a,0.5\n2,b,0.5\nid,note,score\n3,c,0.5\n", "rows 1-2: .* above the header in row 3"),
        ('id,note,score\n1,"a,0.5\n2,b,0.5\n3,c",0.5\n', "row 2: .* whole rows"),
        ("id;note;score\n1;a;1.234\n2;b;2.000\n", "decimals or thousands"),
        ("id;note;score\n1;a;0.5\n2;b;0,25\n", "mixes decimal points and commas"),
        (CLEAN.encode("utf-16")[:-1], "is damaged"),
        (CLEAN + "\0" * 40, "is damaged"),
        ('{"id": 1, "note": "a", "score": 1}\n{"id": 2, "no', "row 2: not one JSON object"),
        ('{"id": 1, "note": ["a", "b"], "score": 1}', "note holds a list"),
        ('# exported\n{"id": 1, "note": "a", "score": 1}', "row 1: not one JSON object"),
        (json.dumps(RECORDS), "one JSON list"),
        ("", "no column"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content).numbers("score")


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_a_workbook_reads_as_its_owner_sees_it(tmp_path):
    path = tmp_path / "rows.xlsx"
    rows = [["Export"], [], ["ID ", "note", "score", "site"], [7, EXPECTED["note"][0], 0.5, "north"], []]
    book = workbook(path, About=[["Made by the clinic"]], Rows=[*rows, [8, "Ödem", 1.25]])
    book["Rows"]["A4"].number_format = "000"
    book["Rows"].merge_cells("D4:D6")
    book.save(path)
    table = read_table(path, ["id", "note", "score", "site"])
    assert table.cells[["id", "note", "site"]].to_dict("list") == EXPECTED | {"site": ["north", "north"]}
    assert (table.numbers("score").tolist(), list(table.cells.index)) == ([0.5, 1.25], [4, 6])


def test_a_workbook_is_refused_where_it_leaves_a_doubt(tmp_path):
    path = tmp_path / "rows.xlsx"
    workbook(path, Old=[["id"], ["=1+1"]], New=[["id"], [2]])
    with pytest.raises(UserError, match=r"each of the sheets \['Old', 'New'\]"):
        read_table(path, ["id"])
    with pytest.raises(UserError, match="row 2: a formula has no stored result"):
        read_table(path, ["id"], sheet="Old")
    assert read_table(path, ["id"], sheet="New").cells["id"].tolist() == ["2"]


@settings(max_examples=150)
@given(
    notes=st.lists(st.text("ab é€,;\t|\"'\n\\", max_size=12).map(str.strip), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    above=st.sampled_from([[], [["Clinic; export, 2024"], []]]),
)
def test_what_the_csv_module_writes_is_read_back(
    tmp_path_factory, notes, delimiter, encoding, newline, quoting, above
):
    rows, text = [[f"{row:03}", note, "0.5"] for row, note in enumerate(notes)], io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    writer.writerows([*above, ["id", "note", "score"], *rows])
    try:
        table = read(tmp_path_factory.getbasetemp(), text.getvalue().encode(encoding))
    except UserError as error:
        # What cannot be told from stray quotes is refused; nothing is misread.
        assert "look like whole rows" in str(error)
    else:
        assert table.cells.to_numpy().tolist() == rows
        assert table.cells.index[0] == len(above) + 2
