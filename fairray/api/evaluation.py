"""The public functions that judge what is finished: runs, or any model's table of predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import ValidationError

from fairray.config.fields import has_target, tidy_attribute
from fairray.config.terms import ComparisonSettings, Requirements
from fairray.data.tables.frames import AnyTable, source_of
from fairray.errors import UserError
from fairray.evaluation import auditing, comparison
from fairray.evaluation.explanation import ArmSource, Circumstances
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.reading import Reading, by_split
from fairray.evaluation.rules import Thresholds
from fairray.evaluation.tables import ScoredTable, paired, read_scored_table
from fairray.experiments.conclusion import record_comparison
from fairray.experiments.listener import Listener
from fairray.results import Audit, Comparison
from fairray.storage.folder import SUMMARY_NAME, RunFolder
from fairray.storage.locations import is_uri
from fairray.storage.working_copy import for_reading

Runs = str | Path | Sequence[str | Path]
# By column, each group with its values.
Maps = Mapping[str, Mapping[str, Sequence[str]]]


def compare(
    control: Runs, candidate: Runs, *, split: str = "test", out: str | Path | None = None
) -> Comparison:
    """Compare finished runs. Each side is a run's folder, several, or a folder that holds one for each seed.

    The comparison and its report go to `out`, by default a folder beside other runs, and to MLflow.
    """
    return record_comparison(_runs_in(control), _runs_in(candidate), split, out)


def export_report(folder: str | Path, out: str | Path) -> Path:
    """Write a finished run, study, search or evaluation into a new folder, for a paper, and return that.

    It gets the tables as CSV, LaTeX and Word, the plots as PDF, SVG and PNG, the methods, and a checklist.
    """
    from fairray.experiments.export import export_for_a_paper

    if is_uri(out):
        raise UserError(f"cannot export to {out}; choose a folder on this machine")
    export_for_a_paper(for_reading(folder), path := Path(out).expanduser().absolute())
    return path


def _runs_in(given: Runs) -> list[RunFolder]:
    if isinstance(given, pd.DataFrame):
        raise UserError("compare takes runs' folders; give DataFrames of scores to compare_tables")
    runs = []
    for location in [given] if isinstance(given, str | Path) else given:
        run = for_reading(location)
        if run.path.is_file():
            raise UserError(
                f"{run} is a file; to compare two tables, give --key, --label, --score and --attribute"
            )
        if (kind := run.summary().kind) not in ("run", None):
            raise UserError(f"{run} holds a {kind}; give its control or candidate folder, or one run")
        inside = [] if run.summary() else sorted(run.path.glob(f"*/{SUMMARY_NAME}"))
        runs += [run.child(file.parent.name) for file in inside] or [run]
    return runs


def audit(
    table: AnyTable,
    *,
    label: str,
    score: str,
    attributes: Sequence[str],
    subject: str | None = None,
    threshold: Thresholds = None,
    positive: str | None = None,
    bins: Mapping[str, Sequence[float]] | None = None,
    where: Mapping[str, str] | None = None,
    sheet: str | None = None,
    findings: Sequence[str] = (),
    maps: Maps | None = None,
    missing_values: Sequence[str] = (),
    uncertain: str | None = None,
    unmentioned: str | None = None,
    resamples: int = 1000,
) -> Audit:
    """Audit a table, or its rows that match `where`. Warnings about its cells are logged.

    For three classes or more, the scores are in the columns `<score>_<class>`. The threshold is 0.5 unless
    given, and without one, scores outside 0 to 1 get no decision metrics. A target such as
    `"sensitivity=0.9"` is fitted on the rows whose `split` is validation, and the test rows are audited.
    With `findings`, `label` and `score` lead a column for each, or hold `{finding}`; `label` may also be
    one column that lists them. `maps`, `missing_values`, `uncertain` and `unmentioned` are as in a job.

    A run's own predictions get its threshold, subjects and groups. The result is of its last `split`, and
    has each one under `splits`.
    """
    path, readings = by_split(source_of(table), _reading(locals()))
    audits = {
        split: auditing.audit(read_scored_table(path, of).predictions, resamples=resamples)
        for split, of in readings.items()
    }
    *_, (split, last) = audits.items()
    if split is None:
        return last
    return last.replace(split=split, **({"splits": audits} if len(audits) > 1 else {}))


def _reading(arguments: Mapping[str, Any]) -> Reading:
    """From those of a function's arguments that are its fields. None leaves a field at its default."""
    names = (field.name for field in fields(Reading))
    return Reading(**{name: arguments[name] for name in names if arguments.get(name) is not None})


def _requirements(given: Mapping[str, float]) -> Requirements:
    try:
        return Requirements.model_validate(given)
    except ValidationError:
        raise UserError(
            "a requirement is sensitivity, specificity or gap, with a number between 0 and 1, "
            "as in --require sensitivity=0.9"
        ) from None


def _with_case_mix(rows: Predictions, column: str | None, attributes: list[str | None]) -> Predictions:
    """The column was read like an attribute, but its kinds are no groups to guard."""
    if column is None:
        return rows
    kept = {name: groups for name, groups in rows.attributes.items() if name in attributes}
    return replace(rows, attributes=kept, case_mix=rows.attributes[tidy_attribute(column)])


def compare_tables(
    control: AnyTable,
    candidate: AnyTable,
    *,
    key: str,
    label: str,
    score: str,
    attribute: str | Sequence[str],
    subject: str | None = None,
    threshold: Thresholds | tuple[Thresholds, Thresholds] = None,
    positive: str | None = None,
    bins: Mapping[str, Sequence[float]] | None = None,
    where: Mapping[str, str] | None = None,
    sheet: str | None = None,
    findings: Sequence[str] = (),
    maps: Maps | None = None,
    missing_values: Sequence[str] = (),
    uncertain: str | None = None,
    unmentioned: str | None = None,
    gap: str = "eodds",
    margin: float = 0.02,
    group_margin: float | None = None,
    miss_cost: float | None = None,
    requirements: Mapping[str, float] | None = None,
    site: str | None = None,
    case_mix: str | None = None,
    resamples: int = 1000,
    listener: Listener | None = None,
) -> Comparison:
    """The verdict on any two models, from a table of each one's scores for the same rows, matched by `key`.

    The tables are read as `audit` reads one. `threshold` is one for both models, or a pair. For a target,
    each model gets its own from its validation rows. The terms from `gap` on are as in a job.
    """
    asked = list(dict.fromkeys(map(tidy_attribute, [attribute] if isinstance(attribute, str) else attribute)))
    terms = _requirements(requirements or {})
    stage = (listener or Listener()).stage
    is_pair = isinstance(threshold, Sequence) and not isinstance(threshold, str)
    thresholds: Any = threshold if is_pair else (threshold, threshold)
    if any(map(has_target, thresholds)) and thresholds[0] != thresholds[1]:
        raise UserError("both models must be judged by one rule; give the rate to reach once, for both")
    reading = _reading(
        locals() | {"attributes": [*asked, *filter(None, [site, case_mix])], "threshold": None}
    )
    tables = source_of(control, "the control's DataFrame"), source_of(candidate, "the candidate's DataFrame")
    found = [
        by_split(table, replace(reading, threshold=own))
        for table, own in zip(tables, thresholds, strict=True)
    ]
    scored: list[ScoredTable] = []
    with stage("Reading the tables", 3) as advance:
        for path, readings in found:
            scored.append(read_scored_table(path, [*readings.values()][-1]))
            if scored[-1].predictions.decisions is None:
                raise UserError(f"{scored[-1].table.path}: some scores lie outside 0 to 1; give --threshold")
            advance(1)
        before, after = (
            _with_case_mix(of, case_mix, [*asked, site]) for of in paired(scored[0], scored[1], key, subject)
        )
    circumstances = Circumstances(
        split=[*found[1][1]][-1] or "test",
        control=ArmSource(tables[0].name),
        candidate=ArmSource(tables[1].name),
        caveats=[
            "The verdict holds only if neither model, nor its threshold, was fitted or chosen on these rows."
        ],
        given_models=True,
    )
    return comparison.compare(
        [before],
        [after],
        attribute=asked,
        gap=gap,
        margin=margin,
        group_margin=min(ComparisonSettings().group_margin, margin) if group_margin is None else group_margin,
        miss_cost=miss_cost,
        requirements=terms,
        site=site and tidy_attribute(site),
        crossed=True,
        stage=stage,
        resamples=resamples,
        circumstances=circumstances,
    )
