"""The header is found, or asked for."""

import pytest

from fairray import UserError
from fairray.data.tables.table import read_table
from tests.data.test_table import workbook

ROWS = [[f"P{n // 2}", f"scans/{n}.png", ["well", "ill"][n // 2 % 2], 30 + n, n / 7] for n in range(12)]
TITLES = ["patient", "image", "state", "age", "size"]


def written(tmp_path, rows, form=","):
    path = tmp_path / "rows"
    if form == "xlsx":
        workbook(path, Rows=rows)
    else:
        path.write_text("".join(form.join(map(str, row)) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("form", [",", "\t", " ", "xlsx"])
@pytest.mark.parametrize("wanted", [[], ["image", "state"]])
@pytest.mark.parametrize("places", [range(5), [0, 2, 3], [3, 4], [1]])
def test_a_table_with_no_header_is_refused(tmp_path, form, wanted, places):
    path = written(tmp_path, [[row[place] for place in places] for row in ROWS], form)
    with pytest.raises(UserError, match="the header is missing, as row 1 looks like the rows below"):
        read_table(path, wanted)


@pytest.mark.parametrize("form", [",", "xlsx"])
@pytest.mark.parametrize("wanted", [[], ["patient", "state"]])
@pytest.mark.parametrize(
    "top",
    [
        [TITLES, ["Patient", "Photograph", "Is it ill?", "Age in years", "Size"]],
        [TITLES, ["", "", "", "years", "mm"]],
        [["", *TITLES[1:]], ["", "image", "state", "at_visit_1", "left"], ["patient"]],
        [["patient", "scan", "", "", "lesion"], ["", *TITLES[1:]]],
    ],
)
def test_several_rows_of_titles_are_refused(tmp_path, form, wanted, top):
    with pytest.raises(UserError, match=f"rows 1-{len(top)}: these are several rows of titles"):
        read_table(written(tmp_path, [*top, *ROWS], form), wanted)


@pytest.mark.parametrize(
    "rows",
    [
        [range(5), *ROWS],
        [["patient", "image", "ill", "2020", "0.5"], *ROWS],
        [TITLES, ["anon", "first.png", "well", "old", "large"], *ROWS[1:]],
        [TITLES, ["", "", "well", "declined", "NA"], *ROWS[1:]],
        [["", "", "findings", "measures", ""], TITLES, *ROWS],
    ],
)
def test_odd_titles_and_odd_first_rows_are_read(tmp_path, rows):
    assert read_table(written(tmp_path, rows)).cells.shape == (12, 5)


@pytest.mark.parametrize("above", ["", "12\n", "12\n\n"])
@pytest.mark.parametrize("first", ["", "image "])
@pytest.mark.parametrize("wanted", [[], ["image", "Blond", "Male"]])
def test_columns_aligned_with_spaces_under_a_count(tmp_path, above, first, wanted):
    signs = {"Blond": [1, -1, -1] * 4, "Male": [1, -1] * 6}
    lines = [f"{n:06}.jpg {a:2} {b:2}\n" for n, (a, b) in enumerate(zip(*signs.values(), strict=True))]
    (tmp_path / "list.txt").write_text(f"{above}{first}Blond Male \n" + "".join(lines))
    table = read_table(tmp_path / "list.txt", wanted)
    assert {name: table.numbers(name).tolist() for name in signs} == signs
    assert (table.cells.image.iloc[0], table.cells.index[0]) == ("000000.jpg", above.count("\n") + 2)
    assert not table.warnings
