"""The tables of results, by name: one model's, two arms', a study's arms, and a search's trials."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from fairray.config.arms import OWN_ARM
from fairray.data.groups import MISSING_NAME
from fairray.evaluation.tasks import Task, task_of
from fairray.evaluation.verdict import guards, rates_of
from fairray.evaluation.wording import about_findings, listing, name_of, points, sentence, title_of
from fairray.report.tables.patients import case_mix_table, patients_table
from fairray.report.tables.table import Cell, Change, Row, Setting, Table
from fairray.results import Audit, Comparison, Contrast, Estimate, GroupMetrics, Metrics, TrialRow

POINTS = "In points of 100, with 95% intervals where there are enough subjects for one."
FLOOR = (
    "Equally served groups of these sizes show the noise floor on average, and exceed the chance limit one "
    "time in 20."
)
PREVALENCE = "Predictive values and average precision depend on how common the label is in each group."
FLAGGED = (
    "In use, an image that is unlike the model's own gets no decision, so a group that is flagged more often "
    "is served less. Every other figure counts these rows by their scores."
)
LABELLED = "Rows that have a label."
NOT_A_RANKING = (
    "Each arm is judged against the control, and not against the others: two verdicts can differ where the "
    "arms hardly do. The best of several also looks a little better than it is."
)
STANDINGS = {
    "above": "Larger than chance",
    "masked": "Some groups differ",
    "borderline": "Borderline",
    "within": "Could be chance",
}
ALL_ROWS = "All rows"
Finding = TypeVar("Finding", Audit, Contrast)


def audit_tables(audit: Audit, gap: str | None = None, *, by_finding: bool = True) -> dict[str, Table]:
    """`gap` is the one that the job judges. Without `by_finding`, a finding has one row in one table."""
    task, where = task_of(audit), f", on the {audit.split} split" * bool(audit.split)
    gap, tables = gap or task.gaps[0], {}
    findings = _by_title(task, audit, audit.findings if by_finding else None)
    groups = [
        ({"Finding": title, "Attribute": attribute, "Group": name}, group)
        for title, finding in findings.items()
        for attribute, name, group in _groups(finding)
    ]
    measures = _measures(task, gap)
    for name, (title, metrics, notes) in measures.items():
        rows: list[Row] = [
            {**names, "Rows": of.count, **_estimates(of, metrics)}
            for names, of in groups
            if _is_shown(name, names, findings)
        ]
        if any(key in audit.estimates for key in metrics):
            tables[name] = Table.from_rows(f"{title} by group{where}", rows, 2, POINTS, *notes)
    others = [key for key in task.table_metrics if all(key not in shown for _, shown, _ in measures.values())]
    distance = "score_distance" if task.classes else "similarity_distance"
    rows = [
        {
            **names,
            **_positives(group),
            **_estimates(group, [*others, "accuracy"]),
            "Distance": None if (size := group.estimate(distance).value) is None else Setting(size),
            "What is not estimable": "; ".join(dict.fromkeys(_reasons(group, task))),
        }
        for names, group in groups
        if group.estimates
    ]
    tables["other-measures"] = Table.from_rows(f"Other measures by group{where}", rows, 2, POINTS)
    rows = [
        {
            "Finding": title,
            "Attribute": name,
            "Measure": title_of(key),
            **_against_chance(attribute.estimate(key)),
        }
        for title, finding in findings.items()
        for name, attribute in finding.attributes.items()
        for key in dict.fromkeys([gap, *task.gaps, *task.attribute_metrics])
    ]
    tables["gaps"] = Table.from_rows(f"Gaps between groups{where}", rows, 2, POINTS, FLOOR)
    classes = [
        ({"Class": name, **names}, of.by_class[name])
        for name in task.classes
        for names, of in groups
        if of.by_class
    ]
    rows = [{**names, **_estimates(metrics, [*task.group_metrics, "ppv"])} for names, metrics in classes]
    tables["classes"] = Table.from_rows(f"Each class against the rest{where}", rows, 3, POINTS)
    rows = [{**names, **_decisions(metrics)} for names, metrics in classes or groups if metrics.confusion]
    tables["confusion"] = Table.from_rows(f"Decisions by group{where}", rows, 2 + bool(classes), LABELLED)
    probed = {"This model": audit, "Linear probe": audit.probe} if audit.probe else {}
    for name, column, title, parts in (
        ("findings", "Finding", "Each finding", audit.findings or {}),
        ("sites", "Site", "Within each site", audit.sites or {}),
        ("probe", "Scores of", "The model beside a linear probe of its image features", probed),
    ):
        rows = [{column: key, **_overview(part, gap, name == "findings")} for key, part in parts.items()]
        tables[name] = Table.from_rows(title + where, rows, 0, POINTS, FLOOR)
    return {name: table for name, table in tables.items() if table.rows}


def _groups(audit: Audit) -> Iterator[tuple[str, str, GroupMetrics]]:
    yield "Overall", ALL_ROWS, audit
    for name, attribute in audit.attributes.items():
        yield from ((name, group, metrics) for group, metrics in attribute.groups.items())
        if attribute.missing:
            yield name, MISSING_NAME, GroupMetrics(count=attribute.missing, subjects=0)


def _reasons(group: Metrics, task: Task) -> Iterator[str]:
    for key in (*task.table_metrics, *task.predictive_metrics, "score_distance", "similarity_distance"):
        if reason := group.estimate(key).reason:
            yield reason


def _positives(group: GroupMetrics) -> Row:
    counts = list((group.labels or {}).values())
    return {"Positive rows": counts[1], "Negative rows": counts[0]} if len(counts) == 2 else {}


def _overview(audit: Audit, gap: str, with_threshold: bool) -> Row:
    task = task_of(audit)
    row = dict[str, Cell](_positives(audit) if with_threshold else {"Rows": audit.count})
    if with_threshold:
        row["Threshold"] = Setting(audit.threshold) if isinstance(audit.threshold, float) else "none"
    row |= _estimates(audit, [*task.group_metrics, *task.guarded])
    for name, attribute in audit.attributes.items():
        estimate = attribute.estimate(gap)
        row[f"{title_of(gap)} by {name}"] = estimate
        row[f"Chance limit by {name}"] = _floor(estimate, "p95")
    return row


def _against_chance(gap: Estimate) -> Row:
    return {
        "Estimate": gap,
        "Noise floor": _floor(gap, "mean"),
        "Chance limit": _floor(gap, "p95"),
        "Reading": STANDINGS.get(gap.standing) or sentence(gap.reason or ""),
        "Not fully covered": listing(gap.left_out or [""]),
    }


def comparison_tables(comparison: Comparison, *, in_full: bool = True) -> dict[str, Table]:
    """Unless `in_full`, groups are those of the judged attribute, and a finding has one row in one table."""
    task, gap, where = task_of(comparison), comparison.gap, _where(comparison)
    findings = _by_title(task, comparison, comparison.findings if in_full else None)
    measures, by_gap = _measures(task, gap), {"gap": f"{title_of(gap)} by {comparison.attribute}"}
    paired = POINTS, _means(comparison), "A change is candidate minus control."
    shown = [key for _, metrics, _ in measures.values() for key in metrics] * in_full
    overall = [*guards(task, gap)[0], *rates_of(comparison), "net_benefit"]
    overall += [*(f"worst_{key}" for key in guards(task, gap)[1]), *shown]
    rows: list[Row] = [
        {
            "Finding": title,
            "Measure": measure,
            **_side_by_side(finding, key),
            "Condition": _condition(comparison, key) if finding is comparison else "",
        }
        for title, finding in findings.items()
        for key, measure in (by_gap | {key: title_of(key) for key in overall}).items()
        if key in finding.change.estimates
    ]
    count = comparison.comparisons
    widened = f"Those of the conditions allow for {count} comparisons." if count else ""
    title = f"The candidate against its control{where}"
    tables = {"patients": patients_table(comparison)}
    tables |= {"comparison": Table.from_rows(title, rows, 1, *paired, widened)}
    rows = [_finding_row(comparison, name, finding) for name, finding in (comparison.findings or {}).items()]
    jointly = "A finding's intervals hold for all findings at once, and so are wider."
    tables["findings"] = Table.from_rows(f"Each finding{where}", rows, 0, *paired, jointly)

    # The other attributes are of the judged findings' mean, and so follow it.
    divisions = [
        ({"Finding": title, "Attribute": comparison.attribute}, of) for title, of in findings.items()
    ]
    divisions[1:1] = [
        (divisions[0][0] | {"Attribute": of.attribute}, of) for of in comparison.other_attributes or ()
    ]
    rows = [
        {
            **names,
            **_side_by_side(contrast, "gap"),
            "Control's chance limit": _floor(contrast.control.estimate("gap"), "p95"),
            "Candidate's chance limit": _floor(contrast.candidate.estimate("gap"), "p95"),
            "Reading": _direction(contrast.change.estimate("gap")),
            "Not fully covered": listing(contrast.left_out or [""]),
        }
        for names, contrast in divisions
    ]
    notes = FLOOR, f"Only the gap by {listing(comparison.attributes or [comparison.attribute])} is judged."
    tables["gaps"] = Table.from_rows(f"The {name_of(gap)} by each attribute{where}", rows, 1, *paired, *notes)
    jointly = "Under each heading, the intervals of change hold all at once." * comparison.allows_for_groups
    for name, (title, metrics, remarks) in measures.items():
        rows = [
            {
                **names,
                "Measure": name_of(key),
                "Group": group,
                "Rows": _rows_in(contrast if contrast.counts else comparison, group),
                **_side_by_side(contrast, key, group),
                "Reading": _direction(change.estimate(key)),
            }
            for names, contrast in (divisions if in_full else divisions[:1])
            for key in [*metrics, *["net_benefit"] * (in_full and name == "performance")]
            for group, change in contrast.change.groups.items()
            if key in change.estimates and _is_shown(name, names, findings)
        ]
        tables[name] = Table.from_rows(f"{title} by group{where}", rows, 3, *paired, *remarks, jointly)
    rows = [
        {**names, "Arm": name, "Group": group, **_decisions(metrics)}
        for names, contrast in divisions
        for name, arm in (("control", contrast.control), ("candidate", contrast.candidate))
        for group, metrics in [*arm.groups.items(), (ALL_ROWS, arm)]
        if metrics.confusion
    ]
    tables["confusion"] = Table.from_rows(f"Decisions by group{where}", rows, 3, LABELLED, _means(comparison))
    rows = [
        {"Measure": measure, "Site": site, "Rows": contrast.count, **_side_by_side(contrast, key)}
        for key, measure in (
            by_gap | {key: title_of(key) for key in (*task.guarded, *rates_of(comparison))}
        ).items()
        for site, contrast in (comparison.sites or {}).items()
    ]
    tables["sites"] = Table.from_rows(f"Within each site{where}", rows, 1, *paired)
    tables["case-mix"] = case_mix_table(comparison)
    return {name: table for name, table in tables.items() if table.rows}


def _is_shown(table: str, names: Mapping[str, str], findings: Iterable[str]) -> bool:
    """An image is flagged for all findings alike."""
    return table != "unfamiliar" or names["Finding"] == next(iter(findings))


def _rows_in(contrast: Contrast, group: str) -> int:
    return contrast.counts.get(group, contrast.missing)


def _side_by_side(contrast: Contrast, metric: str, group: str | None = None) -> Row:
    parts = contrast.control, contrast.candidate, contrast.change
    before, after, change = (
        (part if group is None else part.groups[group]).estimate(metric) for part in parts
    )
    return {"Control": before, "Candidate": after, "Change": Change(**vars(change))}


def _condition(comparison: Comparison, metric: str) -> str:
    change, margin = comparison.change.estimate(metric), comparison.margin
    if metric == "gap" and comparison.verdict != "levelled up":
        met, failed = change.is_below(0) and not comparison.unmoved, change.is_above(0)
        demand = "must clearly fall, also for the groups furthest apart"
    elif metric in guards(task_of(comparison), comparison.gap)[0]:
        met, failed = change.is_above(-margin), change.is_below(-margin)
        demand = f"must lose less than {points(margin)}"
    else:
        return ""
    return f"{'Met' if met else 'Not met' if failed else 'Not proven'}: {demand}"


def _direction(change: Estimate) -> str:
    unclear = "No clear change" if change.interval else "Too few rows to tell"
    return "Fell" if change.is_below(0) else "Rose" if change.is_above(0) else unclear


def _finding_row(comparison: Comparison, name: str, finding: Contrast) -> Row:
    readings = {
        "Harmed": name in (comparison.harmed_findings or ()),
        "See the verdict": comparison.judged == [name],
        "A loss beyond the margin is not ruled out": name in (comparison.finding_harm_not_excluded or ()),
    }
    return {
        "Finding": name,
        "Control's gap": finding.control.estimate("gap"),
        "Candidate's gap": finding.candidate.estimate("gap"),
        **{f"Change in {name_of(key)}": _side_by_side(finding, key)["Change"] for key in _claims(comparison)},
        "Reading": next(filter(readings.get, readings), "No clear harm"),
    }


def arms_table(study: Comparison, candidate: str = OWN_ARM) -> Table:
    rows: list[Row] = []
    for name, arm in [("Control", None), *study.every_arm(candidate).items()]:
        harmed = [*arm.harmed, *(arm.harmed_findings or ())] if arm else []
        verdict = verdict_of(arm) + (f"; harm to {listing(harmed)}" if harmed else "") if arm else ""
        row, metrics = dict[str, Cell](Arm=name, Verdict=verdict), arm.candidate if arm else study.control
        for key in _claims(study):
            change = _side_by_side(arm, key)["Change"] if arm else None
            if key == "gap":
                row[f"{title_of(study.gap)} by {study.attribute}"] = gap = metrics.estimate(key)
                row |= {"Chance limit": _floor(gap, "p95"), "Change in the gap": change}
            else:
                row |= {title_of(key): metrics.estimate(key), f"Change in {name_of(key)}": change}
        rows.append(row)
    notes = (
        f"The figures are {about_findings(study.judged)}." if study.judged else "",
        "A change is the arm minus the control.",
        f"In each column, their intervals hold for all {study.comparisons} arms at once (Bonferroni).",
        f"{FLOOR} {NOT_A_RANKING}",
    )
    return Table.from_rows(
        f"Each arm against the control{_where(study)}", rows, 0, POINTS, _means(study), *notes
    )


def verdict_of(arm: Comparison) -> str:
    return arm.verdict + " (one seed)" * (arm.claim == "models") + ", but fails at a site" * bool(arm.failure)


def trials_table(trials: Sequence[TrialRow], gap: str = "gap") -> Table:
    rows: list[Row] = [
        {
            "Trial": str(trial.trial),
            **{
                key: Setting(value) if type(value) is float else str(value)
                for key, value in trial.settings.items()
            },
            "Epochs": trial.epochs,
            **{
                title_of(gap if key == "gap" else key): estimate
                for key, estimate in trial.estimates.items()
                if trial.converged is not None
            },
            "Outcome": trial.outcome if trial.status in ("finished", "stopped", "failed") else trial.status,
        }
        for trial in trials
    ]
    note = "In points of 100, on the rows that chose the winner, which therefore flatter it."
    return Table.from_rows("The trials of the search", rows, 0, note)


def _measures(task: Task, gap: str) -> dict[str, tuple[str, list[str], list[str]]]:
    """The tables by group, each with its title, its metrics and its notes."""
    main = [*task.group_metrics, *guards(task, gap)[0], *(() if task.classes else task.table_metrics)]
    main += ["selection_rate"] * (gap == "dpd" and not task.scores_each_class)
    predictive = [*task.predictive_metrics, "calibration_error"]
    notes = ["Means over the classes, each against the rest."] * task.scores_each_class
    notes += ["Rows include any without a label."] * bool(task.classes)
    return {
        "performance": ("Performance", list(dict.fromkeys(main)), notes),
        "predictive-values": ("Predictive values and calibration", predictive, [*notes, PREVALENCE]),
        "unfamiliar": ("Images flagged as unfamiliar", ["unfamiliar"], [FLAGGED]),
    }


def _by_title(task: Task, whole: Finding, findings: Mapping[str, Finding] | None) -> dict[str, Finding]:
    """What the figures are of: the label; or the judged findings' mean, and then each finding."""
    title = sentence(about_findings(task.judged)) if task.judged else ""
    return {title + ", which is judged" * (len(task.judged) == 1): whole, **(findings or {})}


def _claims(comparison: Comparison) -> list[str]:
    return ["gap", *guards(task_of(comparison), comparison.gap)[0]]


def _where(comparison: Comparison) -> str:
    return (
        f", over {comparison.folds} folds" if comparison.folds > 1 else f", on the {comparison.split} split"
    )


def _means(comparison: Comparison) -> str:
    return f"Means over {comparison.candidate.runs} seeds." * (comparison.candidate.runs > 1)


def _estimates(metrics: Metrics, names: Iterable[str]) -> Row:
    return {title_of(name): metrics.estimates.get(name) for name in names}


def _decisions(metrics: Metrics) -> Row:
    return {title_of(name): count for name, count in (metrics.confusion or {}).items()}


def _floor(gap: Estimate, part: str) -> Estimate | None:
    return Estimate(getattr(gap.floor, part)) if gap.floor else None
