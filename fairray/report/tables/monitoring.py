"""The tables of a monitoring: each shift beside what chance gives, and with labels how the model does now."""

from fairray.evaluation.monitoring import MEASURES
from fairray.evaluation.wording import span, title_of
from fairray.report.tables.results import ALL_ROWS, POINTS, audit_tables
from fairray.report.tables.table import Row, Setting, Table
from fairray.results import Estimate, Monitoring, Shift

TITLES = {
    "embedding": "Shift in the embeddings",
    "unfamiliar": "Images flagged as unfamiliar",
    "score": "Mean score",
    "selection_rate": "Selection rate",
}
CHANCE = "Images like the study's stay within all the ranges of chance 49 times in 50."
DEVIATIONS = "A shift in the embeddings is in standard deviations of the study's images."
SHARES = "Scores and shares are in points of 100."


def monitoring_tables(found: Monitoring) -> dict[str, Table]:
    tables = {}
    for measure in MEASURES:
        shifts = [of for of in found.shifts if of.measure == measure]
        targets = list(dict.fromkeys(of.target for of in shifts))
        rows = [_row(of, len(targets) > 1) for target in targets for of in shifts if of.target == target]
        title = TITLES[measure] + f' for "{targets[0]}"' * (len(targets) == 1 and bool(targets[0]))
        tables[measure] = Table.from_rows(
            title, rows, 2, DEVIATIONS if measure == "embedding" else SHARES, CHANCE
        )
    if found.audit and found.study:
        then = found.study.estimates.items()
        rows = [
            {"Measure": title_of(name), "Study": of, "Now": found.audit.estimate(name)} for name, of in then
        ]
        tables["accuracy"] = Table.from_rows("Accuracy beside the study's", rows, 0, POINTS)
    if found.audit:
        audited = audit_tables(found.audit, by_finding=False)
        tables |= {name: audited[name] for name in ("performance", "gaps", "findings") if name in audited}
    return {name: table for name, table in tables.items() if table.rows}


def _row(shift: Shift, with_target: bool) -> Row:
    figures: Row
    if shift.measure == "embedding":
        limit = Setting(round(shift.chance[1], 3)) if shift.chance else None
        figures = {"Shift": Setting(round(shift.value, 3)), "Chance gives up to": limit}
    else:
        figures = {
            "Study": None if shift.study is None else Estimate(shift.study),
            "Now": Estimate(shift.value),
            "Chance gives": span(shift.chance) if shift.chance else "",
        }
    return {
        "Of": shift.target * with_target,
        "Attribute": shift.attribute or "Overall",
        "Group": shift.group or ALL_ROWS,
        "Rows": shift.count,
        **figures,
        "Reading": "Alarm" if shift.alarm else "Could be chance" if shift.chance else "Not checked",
    }
