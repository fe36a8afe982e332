"""Group metrics for any model's table of predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from fairray.config import INTERSECTION
from fairray.config.data import Column
from fairray.config.fields import tidy_attribute
from fairray.data.groups import Groups, intersect
from fairray.data.spelling import canonical
from fairray.data.table import Table, read_table
from fairray.data.values import read_groups, read_subjects
from fairray.errors import UserError
from fairray.evaluation import Predictions
from fairray.evaluation import audit as audit_predictions

# Negative and positive, where the words leave no doubt.
KNOWN_PAIRS = (("0", "1"), ("no", "yes"), ("n", "y"), ("false", "true"), ("negative", "positive"))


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
    resamples: int = 1000,
) -> dict[str, Any]:
    """Audit a CSV or Parquet table, or its rows that match `where`.

    For three classes or more, the scores are in the columns `<score>_<class>`. The threshold is never fitted
    to the table: it is 0.5 unless given, and without one, scores outside 0 to 1 get no decision metrics.
    """
    path, bins, where = Path(table), dict(bins or {}), dict(where or {})
    names = [tidy_attribute(name) for name in attributes]
    parts = list(dict.fromkeys(part for name in names for part in name.split(INTERSECTION)))
    _check_options(parts, bins, threshold)
    columns = [label, *parts, *where, *filter(None, [subject])]
    rows = _matching(read_table(path, columns, optional=[score]), where)
    labels = _read_labels(rows, label, positive)
    score_columns = [score] if len(labels.names) == 2 else [f"{score}_{name}" for name in labels.names]
    if score_columns != [score] and score in rows.cells:
        raise UserError(
            f"{path}: column {label} has the classes {labels.names}, but {score} is one score; correct the "
            f"labels, or give a column for each class, such as {score_columns[0]}, and none called {score}"
        )
    if score not in rows.cells:
        rows = _matching(read_table(path, [*columns, *score_columns]), where)
    scores = np.column_stack([rows.numbers(column) for column in score_columns])
    groups = {
        part: read_groups(rows, Column(column=part, bins=list(bins.get(part, [])) or None)) for part in parts
    }
    predictions = Predictions(
        labels=labels.codes,
        scores=scores if len(score_columns) > 1 else scores[:, 0],
        classes=labels.names,
        attributes={
            name: groups.get(name) or intersect([groups[p] for p in name.split(INTERSECTION)])
            for name in names
        },
        subjects=read_subjects(rows, subject) if subject else np.arange(len(scores)),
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
            or not np.isfinite(edges).all()
            or any(a >= b for a, b in pairwise(edges))
        ):
            raise UserError(f"--bins {column}: name an attribute and rising edges, as in --bins age=50,60,70")


def _matching(table: Table, where: Mapping[str, str]) -> Table:
    for column, value in where.items():
        table = replace(table, cells=table.cells[table.cells[column].map(canonical) == canonical(value)])
        if table.cells.empty:
            raise UserError(f"{table.path}: no row has {value!r} in column {column}")
    return table


def _read_labels(table: Table, column: str, positive: str | None) -> Groups:
    source = Column(column=column)
    names = read_groups(table, source).names
    keys = [canonical(name) for name in names]
    # Elsewhere -1 means unknown, but not among labels that are -1 and 1.
    if keys == ["1"] and "-1" in map(canonical, table.cells[column].unique()):
        names, keys = ["-1", *names], ["-1", "1"]
    if len(names) < 2:
        raise UserError(f"{table.path}: column {column} has only the class {names[0]!r}; an audit needs two")
    if len(names) == 2:
        evident = next((pair[1] for pair in (*KNOWN_PAIRS, ("-1", "1")) if set(pair) == set(keys)), None)
        chosen = canonical(positive) if positive else evident
        if chosen not in keys:
            raise UserError(f"{table.path}: say with --positive which of {names} a high score stands for")
        names = sorted(names, key=lambda name: canonical(name) == chosen)
    elif positive:
        raise UserError(f"{table.path}: --positive needs two classes, and column {column} has {names}")
    return read_groups(table, source, names)
