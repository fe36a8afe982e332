"""The tables about the data: where the manifest's rows went, and who is in each split."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from fairray.data.dataset import added
from fairray.data.groups import MISSING_NAME
from fairray.evaluation.tasks import LABEL
from fairray.evaluation.wording import sentence
from fairray.report.tables.table import Cell, Row, Share, Table
from fairray.results import Audit

# What `Dataset.counts` gives.
Counts = dict[str, Any]


def flow_table(folds: Mapping[str, Counts]) -> Table:
    """It has a column for each of `folds`."""
    steps = list(map(_flow, folds.values()))
    rows: list[list[Any]] = [[step, *(fold.get(step, 0) for fold in steps)] for step in steps[0]]
    notes = ["Each fold divides the rows anew, and is named for its test rows."] * (len(folds) > 1)
    return Table(
        "The flow of rows from the manifest", ["Step", *folds], rows, ["A row is one image.", *notes]
    )


def _flow(counts: Counts) -> dict[str, int]:
    steps, skipped = {"In the manifest": counts["manifest_rows"]}, counts["skipped"]
    steps |= {f"Excluded for a {reason}": rows for reason, rows in skipped["reasons"].items()}
    if len(skipped["reasons"]) != 1:
        steps["Excluded in all"] = skipped["rows"]
    steps["Included"] = counts["rows"]
    return steps | {f"In the {split} split": part["rows"] for split, part in counts["splits"].items()}


def cohort_table(whole: Counts, folds: Mapping[str, Counts] | None = None, subjects: int = 0) -> Table:
    """By split, or by the test rows of `folds`, which hold so many `subjects` in all."""
    if folds:
        parts = [(name, counts["splits"]["test"]) for name, counts in folds.items()]
        parts.append(("All", reduce(added, dict(parts).values()) | {"subjects": subjects}))
    else:
        parts = [(sentence(name), counts) for name, counts in whole["splits"].items() if counts["rows"]]
        parts += [("All", whole)] * (len(parts) > 1)
    if whole["skipped"]["rows"]:
        parts.append(("Excluded", whole["skipped"]))
    rows: list[list[Cell]] = [
        ["", sentence(key), *(counts[key] for _, counts in parts)] for key in ("rows", "subjects")
    ]
    for same in zip(*(_characteristics(counts, whole) for _, counts in parts), strict=True):
        for name in dict.fromkeys(name for _, counts in same for name in counts):
            rows.append(
                [same[0][0], name, *(Share(counts.get(name, 0), sum(counts.values())) for _, counts in same)]
            )
    title = f"The cohort by {'test fold' if folds else 'split'}, label and group"
    columns = ["Characteristic", "Group", *(name for name, _ in parts)]
    return Table(title, columns, rows, ["Rows, with their percentage of the column."], headings=1)


def _characteristics(counts: Counts, whole: Counts) -> Iterator[tuple[str, dict[str, int]]]:
    yield "Label", counts["labels"]
    for kind in ("findings", "attributes"):
        yield from ((name, counts[kind][name]) for name in whole.get(kind, ()))


def labels_table(splits: Mapping[str, list[Audit]]) -> Table:
    """The audits of a split, one for each fold, are added up."""
    rows: list[Row] = []
    for split, audits in splits.items():
        groups = reduce(added, map(_label_counts, audits))
        lacking = any(counts[MISSING_NAME] for counts in groups.values())
        for (finding, attribute, group), counts in groups.items():
            total = sum(counts.values())
            shares = {
                f"Label {name}": Share(count, total)
                for name, count in counts.items()
                if lacking or name != MISSING_NAME
            }
            names = {"Split": split, "Finding": finding, "Attribute": attribute, "Group": group}
            rows.append({**names, "Rows": total, **shares})
    note = "Rows, with their percentage of the group. Only the splits that were scored record this."
    return Table.from_rows("The labels in each group", rows, 3, note)


def _label_counts(audit: Audit) -> dict[tuple[str, str, str], dict[str, int]]:
    return {
        (finding, attribute, name): {**(group.labels or {}), MISSING_NAME: group.missing_labels}
        for finding, audited in (audit.findings or {LABEL: audit}).items()
        for attribute, metrics in audited.attributes.items()
        for name, group in metrics.groups.items()
    }
