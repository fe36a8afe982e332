"""How to read a table of predictions: what the user says, and for a run's own, what the run knows."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from pydantic import TypeAdapter, ValidationError

from fairray.config import INTERSECTION
from fairray.config.data import MAX_FINDINGS, SIDES, Column, Meaning
from fairray.config.fields import parse_target, tidy_attribute
from fairray.data.tables.frames import Frame, Source
from fairray.data.tables.labels import LabelRules
from fairray.data.tables.spelling import canonical, fold
from fairray.errors import UserError
from fairray.evaluation.rules import Thresholds, threshold_of
from fairray.evaluation.tasks import LABEL, Task, task_of
from fairray.results import Audit, RunSummary
from fairray.storage.folder import RunFolder

SPLIT = "split"
PLACEHOLDER = "{finding}"


@dataclass(frozen=True, kw_only=True)
class Reading:
    """`fairray.audit` describes the fields. `classes` and `judged` come from a run.

    `split` keeps the rows of one split, however the table spells its name.
    """

    label: str
    score: str
    attributes: Sequence[str]
    subject: str | None = None
    threshold: Thresholds = None
    positive: str | None = None
    bins: Mapping[str, Sequence[float]] = field(default_factory=dict)
    maps: Mapping[str, Mapping[str, Sequence[str]]] = field(default_factory=dict)
    where: Mapping[str, str] = field(default_factory=dict)
    sheet: str | None = None
    findings: Sequence[str] = ()
    missing_values: Sequence[str] = ()
    uncertain: str | None = None
    unmentioned: str | None = None
    key: str | None = None
    classes: Sequence[str] = ()
    judged: Sequence[str] = ()
    split: str | None = None

    @property
    def names(self) -> list[str]:
        return [tidy_attribute(name) for name in self.attributes]

    @property
    def parts(self) -> list[str]:
        """The columns behind the attributes and their intersections."""
        return list(dict.fromkeys(part for name in self.names for part in name.split(INTERSECTION)))

    def column(self, name: str) -> Column:
        keys = {"column": name, "bins": list(self.bins.get(name, ())) or None, "map": self.maps.get(name)}
        try:
            return Column.model_validate(keys)
        except ValidationError as error:
            if name in self.maps:
                raise UserError(
                    f"--map {name}: {error.errors()[0]['msg'].removeprefix('Value error, ')}"
                ) from None
            raise UserError(_BINS.format(name)) from None

    def rules(self) -> LabelRules:
        try:
            meanings = TypeAdapter(list[Meaning | None]).validate_python([self.uncertain, self.unmentioned])
        except ValidationError:
            raise UserError("--uncertain and --unmentioned take negative, positive or left_out") from None
        return LabelRules(meanings[0], meanings[1], self.missing_values, prefix="--")

    def check(self) -> None:
        if not self.parts or not all(self.parts):
            raise UserError("name a column with --attribute")
        for name in self.findings or [LABEL]:
            _check_threshold(threshold_of(self.threshold, name))
        if isinstance(self.threshold, Mapping) and (strange := set(self.threshold) - set(self.findings)):
            raise UserError(f"there is a threshold for {min(strange)!r}, which is not among the findings")
        if len(self.findings) > MAX_FINDINGS:
            raise UserError(f"over the limit of {MAX_FINDINGS} findings; audit some at a time")
        if self.findings and self.positive:
            raise UserError("--positive is for a label; a finding's score always stands for its presence")
        if strange := set(self.bins) - set(self.parts):
            raise UserError(_BINS.format(min(strange)))
        if strange := set(self.maps) - {*self.parts, *[self.label] * (not self.findings)}:
            raise UserError(f"--map {min(strange)}: name an attribute or the label")


_BINS = "--bins {}: name an attribute and rising edges, as in --bins age=50,60,70"


def _check_threshold(threshold: float | str | None) -> None:
    if isinstance(threshold, str):
        try:
            parse_target(threshold)
        except ValueError as error:
            raise UserError(f"--threshold is {threshold!r}; {error}") from None
    elif threshold is not None and not np.isfinite(threshold):
        raise UserError(f"--threshold is {threshold}; give a finite number")


def column_of(template: str, finding: str) -> str:
    return template.replace(PLACEHOLDER, finding) if PLACEHOLDER in template else f"{template}_{finding}"


def by_split(path: Source, reading: Reading) -> tuple[Source, dict[str | None, Reading]]:
    """A run's predictions are read as the run judged them, a split at a time, the test split last."""
    if isinstance(path, Frame):
        return path, {None: reading}
    run = RunFolder(path if path.is_dir() else path.parent)
    if not (
        path in (run.path, run.predictions_file) and run.summary_file.exists() and run.metrics_file.exists()
    ):
        return path, {None: reading}
    summary, audits = run.summary(), run.metrics()
    task, own_groups = task_of(summary), set(reading.parts) - {*reading.bins, *reading.maps}
    maps = {
        name: {group: [group] for group in of}
        for name, of in summary.attributes.items()
        if name in own_groups
    }
    reading = replace(reading, subject=reading.subject or "subject", maps={**maps, **reading.maps})
    if canonical(reading.positive or "") in ("", *map(canonical, task.classes[1:2]), SIDES[1]):
        reading = _on_the_runs_terms(reading, task, summary, audits)
    if reading.threshold is None and task.fits_rule(None):
        logging.getLogger("fairray").warning("The run has no threshold for these scores; see --threshold.")
    if asked := [value for column, value in reading.where.items() if fold(column) == SPLIT]:
        return run.predictions_file, {canonical(asked[0]): reading}
    return run.predictions_file, {
        name: replace(reading, where={**reading.where, SPLIT: name}) for name in audits
    }


def _on_the_runs_terms(
    reading: Reading, task: Task, summary: RunSummary, audits: Mapping[str, Audit]
) -> Reading:
    if task.findings and not reading.findings and fold(column_of(reading.label, "")) == "label_":
        reading = replace(reading, findings=task.findings, judged=task.judged)
    if not reading.findings and fold(reading.label) in map(fold, task.label_columns(None, 0)):
        reading = replace(reading, classes=SIDES if task.findings else task.classes)
    reading = replace(reading, unmentioned=reading.unmentioned or "left_out")
    if reading.threshold is not None:
        return reading
    probe = next(iter(audits.values())).probe
    by_column = {
        fold(column): threshold_of(scorer.threshold, finding)
        for prefix, scorer in (("score", summary), ("probe_score", probe))
        if scorer
        for column, finding in zip(task.score_columns(prefix), task.finding_names, strict=False)
    }
    if not reading.findings:
        return replace(reading, threshold=by_column.get(fold(reading.score)))
    found = {name: by_column.get(fold(column_of(reading.score, name))) for name in reading.findings}
    return replace(reading, threshold={name: own for name, own in found.items() if own is not None} or None)
