"""Group metrics for any model's table of predictions."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from fairray.config import INTERSECTION
from fairray.config.data import MAX_GROUPS, Column
from fairray.config.fields import tidy_attribute
from fairray.data.groups import Groups, intersect
from fairray.data.problems import Problems, all_problems
from fairray.data.spelling import canonical
from fairray.data.table import Table, read_table
from fairray.data.values import evident_positive, read_groups, read_subjects
from fairray.errors import UserError
from fairray.evaluation import Predictions
from fairray.evaluation import audit as audit_predictions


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
) -> dict[str, Any]:
    """Audit a table, or its rows that match `where`. Doubts about its cells are logged as warnings.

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
        score_columns = _score_columns(rows, label, labels.names, score)
        scored = rows
        if score not in rows.cells:
            scored = _matching(
                read_table(path, [*columns, *score_columns], sheet=sheet, problems=problems), where
            )
        scores = np.column_stack([scored.numbers(column) for column in score_columns])
        _refuse_total(scored, score_columns[0], scores[:, 0])
    for warning in dict.fromkeys(rows.warnings):
        logging.getLogger("fairray").warning(warning)
    predictions = Predictions(
        labels=labels.codes,
        scores=scores if len(score_columns) > 1 else scores[:, 0],
        classes=labels.names,
        attributes={
            name: groups.get(name) or intersect([groups[p] for p in name.split(INTERSECTION)])
            for name in names
        },
        subjects=subjects,
    )
    if threshold is None and scores.min() >= 0 and scores.max() <= 1:
        threshold = 0.5
    return audit_predictions(predictions, threshold, resamples=resamples)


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


def _score_columns(table: Table, label: str, classes: list[str], score: str) -> list[str]:
    if len(classes) == 2:
        return [score]
    if score in table.cells:
        raise UserError(
            f"{table.path}: column {label} has the classes {classes}, but {score} is one score; correct the "
            f"labels, or give a column for each class, such as {score}_{classes[0]}, and none called {score}"
        )
    return [f"{score}_{name}" for name in classes]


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
