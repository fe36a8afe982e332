"""Any model's predictions, read from a table."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fairray.config import INTERSECTION
from fairray.config.data import SIDES
from fairray.config.fields import has_target
from fairray.data.groups import Groups, intersect
from fairray.data.problems import Problems, all_problems
from fairray.data.subjects import likely_subject
from fairray.data.tables.columns import evident_positive, read_groups, read_subjects
from fairray.data.tables.frames import Source
from fairray.data.tables.labels import ANSWERS, MARKS, read_findings, read_label, read_listed
from fairray.data.tables.spelling import canonical, fold, split_named_in
from fairray.data.tables.table import InputTable, read_table
from fairray.errors import UserError
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.reading import SPLIT, Reading, column_of
from fairray.evaluation.rules import EVEN_THRESHOLD, threshold_of
from fairray.evaluation.tasks import LABEL, Findings, Task, task_for

# A column that tells a run's predictions from other tables.
RUN_MARK = "initial_score"


@dataclass(frozen=True)
class ScoredTable:
    table: InputTable
    predictions: Predictions


def read_scored_table(path: Source, reading: Reading) -> ScoredTable:
    reading.check()
    fitted_on = None
    if has_target(reading.threshold):
        reading, fitted_on = _fitted_on_validation(path, reading)
    sources = {part: reading.column(part) for part in reading.parts}
    columns = [*sources, *reading.where, *filter(None, [reading.subject, reading.key])]
    with all_problems() as problems:
        read = _with_findings if reading.findings else _with_a_label
        rows, task, labels, score_columns = read(path, reading, columns, problems)
        groups = {
            part: read_groups(rows, of, also_missing=reading.missing_values) for part, of in sources.items()
        }
        subject = reading.subject or _evident_subject(rows, groups, [reading.label, *score_columns])
        subjects = read_subjects(rows.with_unused(), subject) if subject else np.arange(len(rows.cells))
        scores = [rows.scores(column) for column in score_columns]
    if not task.scores_each_class:
        _check_threshold_is_known(rows, reading)
    if fitted_on:
        _check_held_out(rows, fitted_on, subject)
    for warning in dict.fromkeys(rows.warnings):
        logging.getLogger("fairray").warning(warning)
    predictions = Predictions(
        labels=labels,
        scores=task.from_columns(scores),
        task=task,
        attributes={
            name: groups.get(name) or intersect([groups[p] for p in name.split(INTERSECTION)])
            for name in reading.names
        },
        subjects=subjects,
    )
    usual = EVEN_THRESHOLD if np.min(scores) >= 0 and np.max(scores) <= 1 else None
    thresholds = {
        name: usual if (given := threshold_of(reading.threshold, name)) is None else given
        for name in task.finding_names
    }
    rule = task.read_rule({"threshold": thresholds if task.findings else thresholds[LABEL]})
    return ScoredTable(rows, predictions.decided_by(rule))


def _evident_subject(rows: InputTable, groups: Mapping[str, Groups], known: list[str]) -> str | None:
    """One patient's rows, resampled apart, would make every interval too narrow."""
    found = likely_subject(rows.with_unused().cells.drop(columns=known, errors="ignore"), groups)
    if found:
        rows.warnings.append(
            f"Column {found} looks like a patient, so rows that share it are resampled together. "
            "If it is none, give --subject a column that tells all rows apart."
        )
    return str(found) if found else None


def _fitted_on_validation(path: Source, reading: Reading) -> tuple[Reading, InputTable]:
    """The reading with a fitted threshold in place of each target, and the rows that it was fitted on.

    Unless `where` names a split, the test rows are the ones to judge.
    """
    where = {column: value for column, value in reading.where.items() if fold(column) != SPLIT}
    on_validation = replace(reading, where=where, split="validation", threshold=EVEN_THRESHOLD)
    validation = read_scored_table(path, on_validation)
    held_out = validation.predictions
    if not held_out.task.fits_rule(None):
        raise UserError(f"{path}: --threshold {reading.threshold} needs a label with two classes")
    rule, fitted = held_out.task.fit_rule(held_out, reading.threshold), {}
    for name in held_out.task.finding_names:
        if threshold_of(reading.threshold, name) is None:
            continue
        if (threshold := rule.of_finding(name).threshold) is None:
            raise UserError(
                f"{path}: the validation rows have only one class of {name or reading.label}; "
                "a threshold needs both"
            )
        fitted[name] = threshold
    split = "test" if where == reading.where else None
    if split:
        logging.getLogger("fairray").info(
            f"{path}: {len(held_out):,} validation rows gave the threshold; the figures are of the test rows."
        )
    thresholds = fitted if held_out.task.findings else fitted[LABEL]
    return replace(reading, threshold=thresholds, split=split), validation.table


def _check_held_out(rows: InputTable, fitted_on: InputTable, subject: str | None) -> None:
    if rows.cells.index.isin(fitted_on.cells.index).any():
        rows.warnings.append(
            "The threshold was fitted on the validation rows, so their own figures flatter it."
        )
    elif subject:
        rows.warn(
            rows.with_unused().cells[subject].isin(fitted_on.with_unused().cells[subject]),
            "Some subjects also have rows that gave the threshold, so the figures may flatter it",
        )


def _rows(
    path: Source, reading: Reading, required: list[str], optional: list[str], problems: Problems
) -> InputTable:
    """The rows that the reading's `where` and `split` choose."""
    table = read_table(path, required, [*optional, SPLIT, RUN_MARK], sheet=reading.sheet, problems=problems)
    cells = table.cells
    for column, value in reading.where.items():
        if (cells := cells[cells[column].map(canonical) == canonical(value)]).empty:
            raise UserError(f"{table.path}: no row has {value!r} in column {column}")
    split = reading.split or _only_unseen(replace(table, cells=cells), reading)
    if split and (SPLIT not in cells or (cells := cells[cells[SPLIT].map(split_named_in) == split]).empty):
        raise UserError(
            f"{table.path} has no {split} rows: a threshold for a rate is fitted on validation and judged "
            f"on test; say which rows are which in a column {SPLIT}, or give --threshold a number"
        )
    return replace(table, cells=cells)


def _with_a_label(
    path: Source, reading: Reading, columns: list[str], problems: Problems
) -> tuple[InputTable, Task, np.ndarray, list[str]]:
    columns = [reading.label, *columns]
    rows = _rows(path, reading, columns, [reading.score], problems)
    classes = list(reading.classes) or _classes(rows, reading)
    task = task_for(classes)
    score, scores = reading.score, task.score_columns(reading.score)
    if score in rows.cells and score not in scores:
        raise UserError(
            f"{rows.path}: column {reading.label} has the classes {task.classes}, but {score} is one score; "
            f"correct the labels, or give a column for each class, such as {scores[0]}, "
            f"and none called {score}"
        )
    if scores[0] not in rows.cells:
        rows = _rows(path, reading, [*columns, *scores], [], problems)
    rules = reading.rules()
    if len(classes) > 2 and {"negative", "positive"} & {rules.uncertain, rules.unmentioned}:
        raise UserError(f"{path}: --uncertain and --unmentioned need two classes, and there are {classes}")
    return rows, task, read_label(rows, reading.column(reading.label), classes, rules).codes, scores


def _with_findings(
    path: Source, reading: Reading, columns: list[str], problems: Problems
) -> tuple[InputTable, Task, np.ndarray, list[str]]:
    task, rules = Findings(list(dict.fromkeys(reading.findings)), reading.judged), reading.rules()
    labels = [column_of(reading.label, name) for name in task.findings]
    scores = [column_of(reading.score, name) for name in task.findings]
    rows = _rows(path, reading, [*columns, *scores], [reading.label, *labels], problems)
    if reading.label in rows.cells:
        found = read_listed(rows, reading.label, {name: (name, rules) for name in task.findings})
    elif absent := [column for column in labels if column not in rows.cells]:
        raise UserError(
            f"{path}: no column {absent[0]!r}; --label is the column that lists the findings, or names "
            "a column for each, as in --label '{finding}'"
        )
    else:
        found = read_findings(rows, {column: (column, rules) for column in labels})
    return rows, task, np.column_stack([each.codes for each in found.values()]), scores


def _only_unseen(table: InputTable, reading: Reading) -> str | None:
    """The split to keep of a table that has several, whose training rows would flatter the model."""
    if SPLIT not in table.cells or SPLIT in reading.parts:
        return None
    if len(splits := set(map(split_named_in, table.cells[SPLIT].unique())) - {None}) < 2:
        return None
    if "test" not in splits:
        raise UserError(
            f"{table.path} has several splits and no test rows; choose one, as in --where split=val"
        )
    table.warnings.append("Only the test rows are judged. For another split, give --where split=NAME.")
    return "test"


def _check_threshold_is_known(table: InputTable, reading: Reading) -> None:
    if RUN_MARK in table.cells and reading.threshold is None and not (reading.classes or reading.judged):
        raise UserError(
            f"{table.path} looks like a run's predictions, away from its run.json, so its threshold is not "
            "known; give --threshold, or the run's folder"
        )


def paired(first: ScoredTable, second: ScoredTable, key: str, subject: str | None) -> list[Predictions]:
    """Both in the order of their keys. Every row needs a partner with the same label, subject and groups."""
    tables = first.table, second.table
    keys = [table.cells[key].str.strip() for table in tables]
    codes = np.split(pd.concat(keys).factorize(sort=True)[0], [len(keys[0])])
    with all_problems() as problems:
        for side, (table, other) in enumerate((tables, tables[::-1])):
            own, blank = codes[side], (keys[side] == "").to_numpy(dtype=bool)
            faults = {
                "the key is blank; fill it in": blank,
                "the key is repeated; choose a column that tells all rows apart": ~blank
                & (np.bincount(own)[own] > 1),
                f"{other.path} has no row with this key; add it there, or remove it here": ~blank
                & ~np.isin(own, codes[1 - side]),
            }
            for fault, rows in faults.items():
                replace(table, problems=problems).refuse(key, rows, fault)
    orders = list(map(np.argsort, codes))
    ours, theirs = (
        _facts(of, subject).iloc[order] for of, order in zip((first, second), orders, strict=True)
    )
    with all_problems() as problems:
        for fact in ours:
            differs = np.empty(len(ours), dtype=bool)
            differs[orders[1]] = ours[fact].to_numpy() != theirs[fact].to_numpy()
            replace(second.table, problems=problems).refuse(
                key, differs, f"{first.table.path} has another {fact} for this key; make them agree"
            )
    control, candidate = first.predictions.take(orders[0]), second.predictions.take(orders[1])
    # Only one of the tables may show who the patients are.
    subjects = min(control.subjects, candidate.subjects, key=np.max)
    control = replace(control, subjects=subjects)
    return [control, replace(candidate, subjects=subjects, attributes=control.attributes, task=control.task)]


def _facts(scored: ScoredTable, subject: str | None) -> pd.DataFrame:
    """What must not depend on the model, in words that do not depend on how a table spells it."""
    predictions = scored.predictions
    assert predictions.labels is not None
    task = task_for(SIDES) if predictions.task.has_threshold else predictions.task
    columns = task.label_columns(predictions.labels, len(predictions)) | predictions.attributes
    facts = {
        name: np.array([*map(canonical, groups.names), ""], dtype=object)[groups.codes]
        for name, groups in columns.items()
    }
    facts |= {"subject": scored.table.cells[subject].str.strip().to_numpy()} if subject else {}
    return pd.DataFrame(facts, dtype=object)


def _classes(table: InputTable, reading: Reading) -> list[str]:
    """The label's classes. Of two classes, the positive one is the second."""
    column, rules = reading.label, reading.rules()
    # The warnings of this first reading are dropped, since -1 may yet turn out to be a class.
    quiet = replace(table, problems=Problems(), warnings=[])
    names = read_groups(
        quiet, reading.column(column), also_missing=rules.also_missing, settled=rules.settled()
    ).names
    cells = set(map(canonical, table.cells[column].unique()))
    if set(names) == {"-1", "1"} and not cells.isdisjoint(MARKS["unmentioned"]):
        # Beside blanks, a label of -1 may mean uncertain.
        names = ["1"]
    if len(names) == 1 and (rules.settled() or rules.unsaid(cells)):
        # The marks may stand for the other answer.
        pairs = (pair for pair in zip(*ANSWERS.values(), strict=True) if canonical(names[0]) in pair)
        names = list(next(pairs, names))
    if len(names) < 2:
        raise UserError(f"{table.path}: column {column} has only the class {names[0]!r}; an audit needs two")
    if len(names) == 2:
        chosen = canonical(reading.positive) if reading.positive else evident_positive(names)
        if chosen not in [*map(canonical, names)]:
            raise UserError(f"{table.path}: say with --positive which of {names} a high score stands for")
        return sorted(names, key=lambda name: canonical(name) == chosen)
    if reading.positive:
        raise UserError(f"{table.path}: --positive needs two classes, and column {column} has {names}")
    return names
