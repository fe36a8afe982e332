import pytest
from markdown_it import MarkdownIt

from fairray.data.problems import row_list
from fairray.report.page import markdown, without_row_numbers


def test_the_card_gives_each_groups_result(run):
    card = (run.model_folder / "README.md").read_text()
    for name, group in run.metrics()["test"].attributes["clinic"].groups.items():
        assert f"| {name} | {group.count} | {100 * group.auc:.1f} (" in card
    assert f"exceeds {run.summary().threshold}." in card and "## Limits" in card
    assert MarkdownIt().enable("table").render(card).count("<table>") == 4


@pytest.mark.parametrize(
    ("warning", "rows", "shown"),
    [
        ("Odd", [7], "Odd (1 row)."),
        ("Odd (very)", [2, 3, 4, 9], "Odd (very) (4 rows)."),
        ("Odd", range(2, 5000, 2), "Odd (2,499 rows)."),
        ("Odd, 2,499 in all", range(2, 5000, 2), "Odd, 2,499 in all."),
    ],
)
def test_a_warnings_rows_are_counted_and_not_listed(warning, rows, shown):
    assert without_row_numbers(f"{warning} ({row_list(rows, 10)}).") == shown


@pytest.mark.parametrize("name", ["<script>", "a|b", "[x](y)", "$x$ *y* `z`", "a &amp; b\\"])
def test_a_groups_name_stays_text(name):
    tokens = MarkdownIt().enable("table").parse(f"| group |\n|---|\n| {markdown(name)} |")
    cell = [token for token in tokens if token.type == "inline"][1]
    assert [(child.type, child.content) for child in cell.children] == [("text", name)]
