"""All that an export holds, in no format yet."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from fairray.evaluation.failure import run_failure
from fairray.evaluation.rules import threshold_of
from fairray.evaluation.wording import sentence
from fairray.report.export.methods import checklist, methods, references
from fairray.report.export.settings import settings_table, shown
from fairray.report.export.source import Source
from fairray.report.figures import Plots, plots_of_comparison, plots_of_run, plots_of_search
from fairray.report.overview import conclusions, opening
from fairray.report.tables.data import cohort_table, flow_table, labels_table
from fairray.report.tables.results import arms_table, audit_tables, comparison_tables, trials_table
from fairray.report.tables.table import Row, Setting, Table

CANDIDATE = "Candidate"


@dataclass(frozen=True)
class Paper:
    """`sections` are paragraphs by heading. `tables` and `plots` are by the names of their files.

    The `leading` tables, which are the first ones, follow the very first paragraph.
    """

    title: str
    sections: dict[str, list[str]]
    tables: dict[str, Table]
    plots: Plots
    leading: list[str]


def paper_from(source: Source) -> Paper:
    tables = {name: table for name, table in _tables(source) if table.rows}
    leading = ["patients"] if source.comparison and opening(source.comparison)[1] else []
    tables = {name: tables[name] for name in leading} | tables
    tables["checklist"], text = checklist(source, list(tables)), methods(source)
    sections = {
        "Read this first": list(_outcome(source)),
        "Methods": text,
        "References": references(" ".join([*text, tables["checklist"].note])),
    }
    plots = plots_of_run(source.folder, source.audit) if source.audit else {}
    if source.comparison:
        plots = plots_of_comparison(
            source.comparison, source.runs["control"], source.runs["candidate"], CANDIDATE
        )
    plots |= plots_of_search(source.folder.job(), source.trials) if source.trials else {}
    numbered = {
        f"{number:02}-{_file_name(name)}": plot for number, (name, plot) in enumerate(plots.items(), start=1)
    }
    return Paper(source.folder.summary().name, sections, tables, numbered, leading)


def _tables(source: Source) -> Iterator[tuple[str, Table]]:
    folds, comparison = {name: run.summary().data for name, run in source.folds.items()}, source.comparison
    yield "flow", flow_table(folds or {"Rows": source.summaries[0].data})
    subjects = comparison.subjects if comparison else 0
    yield "cohort", cohort_table(source.folder.summary().data, folds, subjects)
    if source.task.classes and source.runs:
        splits = {
            sentence(split): [audit] for split, audit in [*source.runs.values()][-1][0].metrics().items()
        }
        pooled = {"Test, in all folds": [run.metrics()["test"] for run in source.folds.values()]}
        yield "labels-by-group", labels_table(pooled if folds else splits)
    if source.audit:
        yield from audit_tables(source.audit, source.job.comparison.gap).items()
    if comparison and comparison.arms:
        yield "arms", arms_table(comparison, CANDIDATE)
    if comparison:
        yield from comparison_tables(comparison).items()
    if source.task.has_threshold or source.task.findings:
        note = "A row is selected when its score exceeds the threshold."
        yield "thresholds", Table.from_rows("Thresholds", list(_thresholds(source)), 1, note)
    # A setting, or the error of a failed trial, may name a file.
    trials = [
        trial.replace(
            **{key: shown(value) for key, value in trial.settings.items() if not isinstance(value, float)},
            outcome="failed" if trial.status == "failed" else trial.outcome,
        )
        for trial in source.trials
    ]
    yield "trials", trials_table(trials, str(source.job.comparison.gap))
    yield "settings", settings_table(source)


def _thresholds(source: Source) -> Iterator[Row]:
    for finding in source.task.finding_names:
        for arm, runs in source.runs_by_title.items():
            for run in runs:
                held_out, threshold = run.job().data.held_out, threshold_of(run.summary().threshold, finding)
                fold = held_out.site or str(held_out.fold) if held_out and source.folds else ""
                cell = Setting(threshold) if isinstance(threshold, float) else "none"
                names = {"Finding": finding, "Arm": arm, "Seed": str(run.seed()), "Fold": fold}
                yield {**names, "Threshold": cell}


def _outcome(source: Source) -> Iterator[str]:
    if comparison := source.comparison:
        yield from filter(
            None, [*opening(comparison)[0], *conclusions(comparison, CANDIDATE), comparison.model_rows]
        )
        if comparison.arms:
            yield "Results by group are the control's and the candidate's. The folder has each arm's page."
    elif audit := source.audit:
        if source.summaries[0].simulated:
            yield "The data is simulated, so the result says nothing about real people."
        yield from filter(None, [*conclusions(audit), run_failure(source.folder), *source.remarks])
        if source.split != "test":
            yield "These results are on the validation split, which flatters a model that was chosen on it."
        if steps := source.summaries[0].unconverged_steps:
            yield f"The fairness distance did not converge in {steps:,} training steps."
        yield "One run cannot show whether a step for fairness helped: that takes a control."
    else:
        yield "No trial qualified, so there is no verdict."
    folders = [source.folder, *(run for runs in source.runs_by_title.values() for run in runs)]
    if any(folder.summary().warnings for folder in folders):
        yield "There were warnings. They can quote the data, so read them in the folder's own report."


def _file_name(name: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", unicodedata.normalize("NFKD", name).lower()))[:60]
