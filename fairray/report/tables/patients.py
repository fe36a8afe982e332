"""The tables that a clinician reads first: errors in patients, and what the mix of cases explains."""

from collections.abc import Iterator

from fairray.data.groups import MISSING_NAME
from fairray.evaluation.headline import ERRORS, error_change
from fairray.evaluation.wording import sentence, title_of
from fairray.report.tables.table import Change, Difference, Row, Table
from fairray.results import Comparison, Contrast, Metrics

EVERYONE = "Everyone"
COLUMNS = {"missed": "Missed", "false_alarms": "False alarms"}


def patients_table(comparison: Comparison) -> Table:
    """It has no rows unless there is a label with two classes, or findings."""
    if len(comparison.judged or ()) > 1:
        findings = comparison.findings or {}
        rows = [row for name in comparison.judged or () for row in _rows(comparison, [findings[name]], name)]
    else:
        rows = list(_rows(comparison, comparison.guarded_attributes, ""))
    notes = [
        "A case is a patient with the positive label. Before is the control, and after the candidate.",
        "A subject with several images counts once, by the share of them that were misjudged."
        * (comparison.subjects < comparison.count),
        f"Counts are means over {comparison.candidate.runs} seeds." * (comparison.candidate.runs > 1),
    ]
    return Table.from_rows("Missed cases and false alarms, in patients", rows, 1, *notes)


def _rows(comparison: Comparison, contrasts: list[Contrast], finding: str) -> Iterator[Row]:
    def row(group: str, before: Metrics, after: Metrics, outcome: str) -> Iterator[Row]:
        if (old := before.patients) and (new := after.patients):
            cells: dict[str, str | int | Difference] = {
                "Finding": finding,
                "Group": group,
                "Cases": old.cases,
            }
            for error in ERRORS:
                cells[f"{COLUMNS[error]} before"] = round(getattr(old, error))
                cells[f"{COLUMNS[error]} after"] = round(getattr(new, error))
                cells[f"Change in {COLUMNS[error].lower()}"] = Difference(error_change(old, new, error))
            yield cells | {"Outcome": sentence(outcome)}

    for contrast in contrasts:
        attribute = contrast.attribute or comparison.attribute
        for group, before in contrast.control.groups.items():
            name = f"{attribute} {'not recorded' if group == MISSING_NAME else group}"
            outcome = "" if finding else comparison.outcomes.get(attribute, {}).get(group, "")
            yield from row(sentence(name), before, contrast.candidate.groups[group], outcome)
    yield from row(EVERYONE, contrasts[0].control, contrasts[0].candidate, "")


def case_mix_table(comparison: Comparison) -> Table:
    titles = {"gap": "Gap", "explained": "Explained by the mix", "remaining": "Remaining"}
    rows: list[Row] = [
        {
            "Measure": f"{title_of(split.metric)}: {split.attribute} {split.best} less {split.worst}",
            "Arm": name,
            **{title: Change(**vars(arm.estimate(key))) for key, title in titles.items()},
        }
        for split in comparison.case_mix
        for name, arm in (("Control", split.control), ("Candidate", split.candidate))
    ]
    note = (
        "In points of 100, with 95% intervals, between the control's best and worst served groups. "
        "What remains is the gap among patients with the same kind of case."
    )
    return Table.from_rows("How much of each gap the mix of cases explains", rows, 1, note)
