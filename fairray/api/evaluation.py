"""The public functions that judge what is finished: runs, or any model's table of predictions."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from fairray.config import INTERSECTION
from fairray.config.data import MAX_GROUPS, Column
from fairray.config.fields import tidy_attribute
from fairray.data.groups import Groups, intersect
from fairray.data.problems import Problems, all_problems
from fairray.data.tables.columns import evident_positive, read_groups, read_subjects
from fairray.data.tables.spelling import canonical
from fairray.data.tables.table import Table, read_table
from fairray.errors import UserError
from fairray.evaluation import auditing
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.rules import EVEN_THRESHOLD
from fairray.evaluation.tasks import Task, task_for
from fairray.experiments.comparison import record_comparison
from fairray.results import Audit, Comparison
from fairray.storage.folder import SUMMARY_NAME, RunFolder
from fairray.storage.working_copy import for_reading

Runs = str | Path | Sequence[str | Path]


def compare(
    control: Runs, candidate: Runs, *, split: str = "test", out: str | Path | None = None
) -> Comparison:
    """Compare finished runs. Each side is a run's folder, several, or a folder that holds one for each seed.

    The comparison and its report go to `out`, by default a folder beside other runs, and to MLflow.
    """
    return record_comparison(_runs_in(control), _runs_in(candidate), split, out)


def _runs_in(given: Runs) -> list[RunFolder]:
    runs = []
    for location in [given] if isinstance(given, str | Path) else given:
        run = for_reading(location)
        if (kind := run.summary().kind) not in ("run", None):
            raise UserError(f"{run} holds a {kind}; give its control or candidate folder, or one run")
        inside = [] if run.summary() else sorted(run.path.glob(f"*/{SUMMARY_NAME}"))
        runs += [run.child(file.parent.name) for file in inside] or [run]
    return runs


def audit(
    table: str | Path,
    *,
    label: str,
    score: str,
    attributes: Sequence[str],
    subject: str | None = None,
    threshold: float | None = None,
    positive: str | None = None,
    bins: Mapping[str, Sequence[float]] | None = None,
    where: Mapping[str, str] | None = None,
    sheet: str | None = None,
    resamples: int = 1000,
) -> Audit:
    """Audit a table, or its rows that match `where`. Warnings about its cells are logged.

    For three classes or more, the scores are in the columns `<score>_<class>`. The threshold is never fitted
    to the table: it is 0.5 unless given, and without one, scores outside 0 to 1 get no decision metrics.
    """
    path, bins, where = Path(table), dict(bins or {}), dict(where or {})
    names = [tidy_attribute(name) for name in attributes]
    parts = list(dict.fromkeys(part for name in names for part in name.split(INTERSECTION)))
    _check_options(parts, bins, threshold)
    columns = [label, *parts, *where, *filter(None, [subject])]
    with all_problems() as problems:
        rows = _matching(read_table(path, columns, [score], sheet=sheet, problems=problems), where)
        sources = {part: Column(column=part, bins=list(bins.get(part, [])) or None) for part in parts}
        groups = {part: read_groups(rows, source) for part, source in sources.items()}
        subjects = read_subjects(rows, subject) if subject else np.arange(len(rows.cells))
        labels = _read_labels(rows, label, positive)
        task = task_for(labels.names)
        score_columns = _score_columns(rows, label, task, score)
        scored = rows
        if score not in rows.cells:
            scored = _matching(
                read_table(path, [*columns, *score_columns], sheet=sheet, problems=problems), where
            )
        scores = [scored.numbers(column) for column in score_columns]
        _refuse_total(scored, score_columns[0], scores[0])
    for warning in dict.fromkeys(rows.warnings):
        logging.getLogger("fairray").warning(warning)
    predictions = Predictions(
        labels=labels.codes,
        scores=task.from_columns(scores),
        task=task,
        attributes={
            name: groups.get(name) or intersect([groups[p] for p in name.split(INTERSECTION)])
            for name in names
        },
        subjects=subjects,
    )
    if threshold is None and np.min(scores) >= 0 and np.max(scores) <= 1:
        threshold = EVEN_THRESHOLD
    return auditing.audit(
        predictions.decided_by(task.read_rule({"threshold": threshold})), resamples=resamples
    )


def _check_options(
    attributes: list[str], bins: Mapping[str, Sequence[float]], threshold: float | None
) -> None:
    if not attributes or not all(attributes):
        raise UserError("name a column with --attribute")
    if threshold is not None and not np.isfinite(threshold):
        raise UserError(f"--threshold is {threshold}; give a finite number")
    for column, edges in bins.items():
        if (
            column not in attributes
            or len(edges) >= MAX_GROUPS
            or not np.isfinite(edges).all()
            or any(a >= b for a, b in pairwise(edges))
        ):
            raise UserError(f"--bins {column}: name an attribute and rising edges, as in --bins age=50,60,70")


def _score_columns(table: Table, label: str, task: Task, score: str) -> list[str]:
    columns = task.score_columns(score)
    if score in table.cells and score not in columns:
        raise UserError(
            f"{table.path}: column {label} has the classes {task.classes}, but {score} is one score; correct "
            f"the labels, or give a column for each class, such as {columns[0]}, and none called {score}"
        )
    return columns


def _refuse_total(table: Table, column: str, scores: np.ndarray) -> None:
    """A spreadsheet's last row may be a sum, which would pass for a case with the highest score."""
    cases, last = scores[:-1], scores[-1]
    if len(cases) > 2 and last > max(1, cases.max()) and np.isclose(last, cases.sum(), rtol=1e-3):
        bad = np.arange(len(scores)) == len(cases)
        table.refuse(column, bad, "this is the sum of the rows above; remove the row")


def _matching(table: Table, where: Mapping[str, str]) -> Table:
    for column, value in where.items():
        table = replace(table, cells=table.cells[table.cells[column].map(canonical) == canonical(value)])
        if table.cells.empty:
            raise UserError(f"{table.path}: no row has {value!r} in column {column}")
    return table


def _read_labels(table: Table, column: str, positive: str | None) -> Groups:
    source = Column(column=column)
    # Its warnings are dropped, since -1 may yet turn out to be a class.
    names = read_groups(replace(table, problems=Problems(), warnings=[]), source).names
    keys = [canonical(name) for name in names]
    # Elsewhere -1 means unknown, but not among labels that are -1 and 1.
    if keys == ["1"] and "-1" in map(canonical, table.cells[column].unique()):
        names, keys = ["-1", *names], ["-1", "1"]
    if len(names) < 2:
        raise UserError(f"{table.path}: column {column} has only the class {names[0]!r}; an audit needs two")
    if len(names) == 2:
        chosen = canonical(positive) if positive else evident_positive(names)
        if chosen not in keys:
            raise UserError(f"{table.path}: say with --positive which of {names} a high score stands for")
        names = sorted(names, key=lambda name: canonical(name) == chosen)
    elif positive:
        raise UserError(f"{table.path}: --positive needs two classes, and column {column} has {names}")
    return read_groups(table, source, names)
