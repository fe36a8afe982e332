"""Tables as hospitals, public data sets, R and spreadsheets hand them over."""

import bz2
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest

from fairray import UserError, audit
from fairray.config.data import Column
from fairray.data.tables.columns import read_groups
from fairray.data.tables.spelling import number_in
from fairray.data.tables.table import read_table

CASES = pd.DataFrame(
    {
        "id": [f"p{row}" for row in range(12)],
        "ill": [0, 1] * 6,
        "risk": [0.11, 0.92, 0.35, 0.64, 0.58, 0.77, 0.21, 0.43, 0.05, 0.88, 0.31, 0.69],
        "sex": list("FFM" * 4),
    }
).astype(str)
CSV = CASES.to_csv(index=False, lineterminator="\n")
SCORED = ["ill", "risk", "sex"]
AUDIT = {"label": "ill", "score": "risk", "attributes": ["sex"], "resamples": 0}


def written(tmp_path, content):
    (path := tmp_path / "table").write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def cells(tmp_path, content, columns=()):
    return read_table(written(tmp_path, content), columns).cells.to_dict("list")


def as_bytes(frame, form):
    if form == "csv":
        return frame.to_csv(index=False).encode()
    if form == "jsonl":
        return frame.to_json(orient="records", lines=True).encode()
    (frame.to_parquet if form == "parquet" else frame.to_excel)(file := io.BytesIO(), index=False)
    return file.getvalue()


def zipped(content, others=("export/", "__MACOSX/export/._rows.csv", "README.txt")):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in others:
            archive.writestr(name, "")
        archive.writestr("export/rows.csv", content)
    return file.getvalue()


FORMS = pytest.mark.parametrize("form", ["csv", "jsonl", "parquet", "xlsx"])
PACKERS = pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, zipped])


@FORMS
@PACKERS
def test_a_compressed_table_reads_like_the_plain_one(tmp_path, pack, form):
    assert cells(tmp_path, pack(as_bytes(CASES, form))) == CASES.to_dict("list")


@PACKERS
@pytest.mark.parametrize("lost", [3, 40])
def test_a_compressed_table_that_is_cut_short_is_refused(tmp_path, pack, lost):
    with pytest.raises(UserError, match="cut short"):
        cells(tmp_path, pack(CSV.encode())[:-lost])


def test_a_zip_of_two_tables_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"2 files \(old\.csv, export/rows\.csv\)"):
        cells(tmp_path, zipped(CSV, ["old.csv"]))


@pytest.mark.parametrize(("delimiter", "inner"), [",|", ",;", "\t|", "\t;", "\t,", ";|", ";,"])
@pytest.mark.parametrize(("after_header", "after_row"), [(0, 0), (1, 0), (0, 1), (1, 1), (0, 3)])
@pytest.mark.parametrize("lengths", [[1, 2, 1, 6], [6] * 4])
def test_lists_in_cells_and_trailing_delimiters(tmp_path, delimiter, inner, after_header, after_row, lengths):
    found = [inner.join("abcdef"[:length]) for length in lengths]
    rows = [delimiter.join([str(row), cell, "F"]) + delimiter * after_row for row, cell in enumerate(found)]
    text = "\n".join([delimiter.join(["scan", "found", "sex"]) + delimiter * after_header, *rows])
    assert cells(tmp_path, text) == {"scan": list("0123"), "found": found, "sex": ["F"] * 4}


def test_the_header_of_chest_xray14(tmp_path):
    found = cells(
        tmp_path,
        "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,"
        "OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],\n"
        "a.png,Mass|Edema|Hernia,0,1,058Y,M,PA,2000,2100,0.1,0.1\n"
        "b.png,No Finding,1,1,058Y,M,AP,9,9,0.2,0.2,\n",
    )
    assert (found["Finding Labels"], found["y]"]) == (["Mass|Edema|Hernia", "No Finding"], ["0.1", "0.2"])


@pytest.mark.parametrize("delimiter", ",\t; ")
@pytest.mark.parametrize("quote", ['"', ""])
@pytest.mark.parametrize("name", ["{}", "S{}", None])
@pytest.mark.parametrize("columns", [(), SCORED])
def test_what_r_writes(tmp_path, delimiter, quote, name, columns):
    lines = [[f"{quote}{title}{quote}" for title in SCORED]]
    for row, (ill, risk, sex) in enumerate(CASES[SCORED].to_numpy(), start=1):
        lines.append([*([quote + name.format(row) + quote] if name else []), ill, risk, quote + sex + quote])
    table = read_table(written(tmp_path, "\n".join(map(delimiter.join, lines))), columns)
    assert table.cells.to_dict("list") == CASES[SCORED].to_dict("list")
    assert table.cells.index[0] == 2
    assert bool(table.warnings) == (name == "S{}" or (name == "{}" and not quote))


def test_r_escapes_quotes_with_a_backslash(tmp_path):
    text = '"id" "note"\n"1" "a" "a \\"red\\" lid, left"\n"2" "b" "x\\y"\n"3" "c" NA\n'
    assert cells(tmp_path, text) == {"id": list("abc"), "note": ['a "red" lid, left', "x\\y", "NA"]}


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("age,sex\n31,F,\n45,M,\n52,F,x\n60,M,\n", "row 4"),
        ("age,sex\n31,F\n45,M,x\n52,F\n", "row 3"),
        ("age,sex\n31,F,x\n", "row 2"),
        ("id,risk\n1,0,25\n2,0,5\n3,0,75\n", "rows 2-4"),
        ("ill,risk\n1,0,25\n0,0,5\n1,0,75\n", "rows 2-4"),
        ("image\till\na1.png\t0\tx\na2.png\t1\ty\na3.png\t1\tz\n", "rows 2-4"),
    ],
)
def test_other_long_rows_are_not_taken_for_row_names(tmp_path, text, rows):
    with pytest.raises(UserError, match=f"{rows}: 3 cells"):
        cells(tmp_path, text, text.split("\n")[0].replace("\t", ",").split(","))


def test_spaces_after_commas_are_no_delimiter(tmp_path):
    assert cells(tmp_path, "Clinic export\nid, ill\n1, 0\n2, 1\n") == {"id": ["1", "2"], "ill": ["0", "1"]}


def test_fullwidth_digits_are_numbers(tmp_path):
    table = read_table(written(tmp_path, "risk\n\uff10\uff0e\uff13\n\u22122\n"))
    assert table.numbers("risk").tolist() == [0.3, -2]


def test_a_short_title_is_no_header_of_r(tmp_path):
    assert cells(tmp_path, "Export,May,clinic\n" + CSV) == CASES.to_dict("list")


@FORMS
@pytest.mark.parametrize("columns", [(), SCORED])
@pytest.mark.parametrize(
    "totals",
    [
        ["Total,6,5.94,"],
        ["Grand Total:,,5.9,"],
        ["Gesamt,,,"],
        ["Total (n=12),,7.5,"],
        [",Sum,5.94,"],
        [",,5.94,"],
        [",6,5.94,All"],
        ["Mean,0.5,0.495,"],
        ["Total,6,5.94,", "Average,0.5,0.50,", "SD,0.52,0.3,"],
    ],
)
def test_totals_are_left_out_with_a_warning(tmp_path, form, columns, totals):
    frame = pd.concat([CASES, pd.DataFrame([row.split(",") for row in totals], columns=CASES.columns)])
    table = read_table(written(tmp_path, as_bytes(frame, form)), columns)
    assert table.cells[SCORED].to_dict("list") == CASES[SCORED].to_dict("list")
    assert f" {table.cells.index[-1] + 1}" in table.warnings[0] and "total" in table.warnings[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [("Total,5.94", "row 14: 2 cells .* remove the row"), ("p12,1,5.94,F", "row 14 looks like a total")],
)
def test_a_total_that_is_short_or_dressed_as_a_case_is_refused(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"^[^\n]*{message}[^\n]*$"):
        audit(written(tmp_path, CSV + row), **AUDIT)


def test_a_total_that_was_never_computed_is_named(tmp_path):
    frame = pd.concat([CASES, pd.DataFrame({"risk": ["=SUM(C2:C13)"]})])
    with pytest.raises(UserError, match="row 14: a formula has no stored result"):
        cells(tmp_path, as_bytes(frame, "xlsx"))


def test_a_total_may_have_its_caption_in_a_column_with_no_title(tmp_path):
    frame = pd.concat([CASES[SCORED], pd.DataFrame({"risk": ["7"]}, ["Total"])])
    assert cells(tmp_path, frame.to_csv(), SCORED) == CASES[SCORED].to_dict("list")


@pytest.mark.parametrize("columns", [(), SCORED])
@pytest.mark.parametrize(
    "row",
    ["Sum,1,0.7,F", "Max,,0.495,M", "Total,1,0.7,", "p12,,0.495,", "p12,1,0.7,All", ",,0.9,", "p12,1,40,F"],
)
def test_an_ordinary_last_row_is_kept(tmp_path, row, columns):
    table = read_table(written(tmp_path, CSV + row), columns)
    assert (len(table.cells), table.warnings) == (13, [])


@pytest.mark.parametrize("text", ["id,ill\n1,0\n2,1\n3,0\n6,\n", "hip,age\nPartial,60\nTotal,70\nTotal,\n"])
def test_a_small_table_keeps_its_coincidences(tmp_path, text):
    assert len(read_table(written(tmp_path, text)).cells) == text.count("\n") - 1


def test_ages_are_cut_in_years(tmp_path):
    ages = [
        "020Y",
        "006M",
        "003W",
        "010D",
        "19y",
        "20 years",
        "12 months",
        "240M",
        "19.5",
        "1y 6m",
        ">89Y",
        "",
    ]
    table = read_table(written(tmp_path, "id,age\n" + "".join(f"p,{age}\n" for age in ages)))
    groups = read_groups(table, Column(column="age", bins=[1, 20]))
    assert groups.codes.tolist() == [2, 0, 0, 0, 1, 2, 1, 2, 1, 1, 2, -1]
    assert "read in years" in table.warnings[0]


def test_what_counts_as_a_number():
    found = list(map(number_in, ["020y", "6 months", "1,5 years", "45 y/o", "-2.5", "1461d"]))
    assert found == [20, 0.5, 1.5, 45, -2.5, 4]
    assert set(map(number_in, ["", "y", "45f", "1.8m", "20 mg", "20-29y", "2y 3y", "1,234 d", "nan"])) == {
        None
    }


@FORMS
def test_true_and_false_are_scores(tmp_path, form):
    decided = CASES.assign(risk=CASES.risk.astype(float) > 0.5)
    expected = audit(written(tmp_path, as_bytes(decided.astype({"risk": int}), "csv")), **AUDIT)
    assert audit(written(tmp_path, as_bytes(decided, form)), **AUDIT) == expected


@pytest.mark.slow
def test_any_script_under_an_ascii_locale(tmp_path):
    frame = CASES.replace({"F": "Fémina", "M": "男"}).rename(columns={"sex": "género"})
    frame.to_csv(path := tmp_path / "données.csv", index=False)
    arguments = ["audit", path, "--label", "ill", "--score", "risk", "--attribute", "género", "--json"]
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(
        [sys.executable, "-m", "fairray", *arguments], capture_output=True, env=os.environ | locale
    )
    assert done.returncode == 0, done.stderr
    assert set(json.loads(done.stdout)["attributes"]["género"]["groups"]) == {"Fémina", "男"}


def test_row_numbers_run_on_through_a_large_file(tmp_path):
    text = "id,ill\n" + "".join(f"{row},{row % 2}\n" for row in range(2, 300_002)) + "Total,150000\n"
    table = read_table(written(tmp_path, text))
    assert np.array_equal(table.numbers("id"), table.cells.index) and "row 300002" in table.warnings[0]
