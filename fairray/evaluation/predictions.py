"""What a model said about the rows of one split."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fairray.config.data import CASE_MIX
from fairray.data.groups import Groups
from fairray.errors import UserError
from fairray.evaluation.rules import DecisionRule
from fairray.evaluation.tasks import LABEL, Findings, Retrieval, Task, task_of
from fairray.storage.files import REWRITE, damaged

if TYPE_CHECKING:
    import pandas as pd

    from fairray.storage.folder import RunFolder

MISSING = -1
# Relative to the values' size: a few roundings in float32.
FLAT_RANGE = 1e-6
# With fewer rows of a second class, a sound model may give a whole fold one decision.
FEWEST_TO_COLLAPSE = 10
# Beyond so many rows, resampling and shuffling them one by one would take minutes.
LARGE_ROWS, BUNDLES = 20_000, 4096
ROW_FIELDS = ("subjects", "labels", "scores", "similarity", "rank", "folds", "unfamiliar")


@dataclass(frozen=True, eq=False, kw_only=True)
class Predictions:
    """One split's labels, scores and groups, a row per sample.

    labels: positions among the task's classes, -1 where missing; for findings, a column of each one's.
    scores: shaped as the task has them; `rule` turns them into decisions.
    subjects: rows with the same code are resampled together.
    similarity: the cosine of the row's own image and text.
    rank: where the row's own text comes among the split's distinct texts, from 1.
    folds: where several models scored the rows, which one did; each decides by its own of `fold_rules`.
    unfamiliar: whether the model flags the row's image as unlike its own.
    """

    subjects: np.ndarray
    attributes: dict[str, Groups]
    labels: np.ndarray | None = None
    scores: np.ndarray | None = None
    task: Task = field(default_factory=Retrieval)
    rule: DecisionRule = field(default_factory=DecisionRule)
    similarity: np.ndarray | None = None
    rank: np.ndarray | None = None
    folds: np.ndarray | None = None
    fold_rules: Sequence[DecisionRule] = ()
    case_mix: Groups | None = None
    unfamiliar: np.ndarray | None = None

    def __post_init__(self) -> None:
        # Codes without holes index the bootstrap's weights.
        object.__setattr__(self, "subjects", np.unique(self.subjects, return_inverse=True)[1])
        if len(self) == 0:
            raise UserError("there are no rows to evaluate")
        if (self.labels is None) != (self.scores is None):
            raise UserError("give labels and scores together, or neither")
        wide = (len(self), len(self.task.targets))
        if self.labels is not None:
            object.__setattr__(self, "labels", Groups(self.labels, self.task.classes).codes)
            _check_shape("labels", self.labels, wide if self.task.findings else (len(self),))
        for name, groups in self.attributes.items():
            _check_shape(f"attribute {name!r}", groups.codes, (len(self),))
        self._store_numbers(
            "scores", wide if self.task.scores_each_class or self.task.findings else (len(self),)
        )
        self._store_numbers("similarity", (len(self),))
        self._store_numbers("rank", (len(self),))
        if self.rank is not None and self.rank.min() < 1:
            raise UserError("ranks start at 1")

    def _store_numbers(self, name: str, shape: tuple[int, ...]) -> None:
        if getattr(self, name) is None:
            return
        # In float32, comparing with a threshold would first round the threshold.
        values = np.asarray(getattr(self, name), dtype=np.float64)
        _check_shape(name, values, shape)
        if bad := int((~np.isfinite(values)).sum()):
            raise UserError(f"{name} must be finite numbers; {bad} of {values.size} are not")
        object.__setattr__(self, name, values)

    def __len__(self) -> int:
        return len(self.subjects)

    def decided_by(self, rule: DecisionRule) -> Predictions:
        return replace(self, rule=rule)

    def take(self, rows: np.ndarray) -> Predictions:
        arrays = {name: of[rows] for name in ROW_FIELDS if (of := getattr(self, name)) is not None}
        attributes = {name: of.take(rows) for name, of in self.attributes.items()}
        return replace(
            self, attributes=attributes, case_mix=self.case_mix and self.case_mix.take(rows), **arrays
        )

    @cached_property
    def by_finding(self) -> dict[str, Predictions]:
        """Each finding as a label of its own; nothing for another task."""
        if not isinstance(self.task, Findings) or self.labels is None or self.scores is None:
            return {}
        return {
            name: replace(
                self,
                labels=self.labels[:, column],
                scores=self.scores[:, column],
                task=self.task.binary,
                rule=self.rule.of_finding(name),
                fold_rules=[rule.of_finding(name) for rule in self.fold_rules],
                similarity=None,
                rank=None,
            )
            for column, name in enumerate(self.task.findings)
        }

    @property
    def findings(self) -> dict[str, Predictions]:
        """Every finding, of which a label is one."""
        return self.by_finding or {LABEL: self}

    @property
    def judged(self) -> list[Predictions]:
        """The findings whose mean the overall figures are."""
        return [self.findings[name] for name in self.task.judged_names]

    def by_site(self, site: str | None) -> dict[str, Predictions]:
        """The rows of each group of the attribute `site`; nothing if they are all at one."""
        if site is None or len(codes := np.setdiff1d((sites := self.attributes[site]).codes, MISSING)) < 2:
            return {}
        return {sites.names[code]: self.take(sites.codes == code) for code in codes}

    @cached_property
    def fold_codes(self) -> np.ndarray:
        return np.zeros(len(self), dtype=np.int64) if self.folds is None else self.folds

    @property
    def fold_count(self) -> int:
        return len(self.fold_rules) or 1

    @cached_property
    def decisions(self) -> np.ndarray | None:
        if self.scores is None or self.labels is None:
            return None
        decided = np.empty(self.labels.shape, dtype=np.int64)
        for fold, rule in enumerate(self.fold_rules or [self.rule]):
            if (own := rule.decide(self.scores[self.fold_codes == fold])) is None:
                return None
            decided[self.fold_codes == fold] = own
        return decided

    def each_fold(self) -> list[Predictions]:
        """Each model's own rows, within which alone its scores can be ranked."""
        return [
            replace(self.take(rows), rule=rule, folds=None, fold_rules=())
            for fold, rule in enumerate(self.fold_rules)
            if (rows := self.fold_codes == fold).any()
        ] or [self]

    @cached_property
    def subject_count(self) -> int:
        return int(self.subjects.max()) + 1

    @property
    def is_large(self) -> bool:
        return len(self) > LARGE_ROWS

    @cached_property
    def units(self) -> np.ndarray:
        """What the bootstrap draws: each row's subject, or in a large table a random bundle of subjects."""
        if not self.is_large:
            return self.subjects
        return np.random.default_rng(0).permutation(self.subject_count)[self.subjects] % BUNDLES

    @cached_property
    def unit_count(self) -> int:
        return int(self.units.max()) + 1

    @cached_property
    def everyone(self) -> Groups:
        """The whole split as a single group."""
        return Groups(np.zeros(len(self), dtype=np.int64), ["everyone"])

    @cached_property
    def collapses(self) -> dict[str, str]:
        """The gaps that would be zero only because the model has failed, each with the cause."""
        if self.task.findings:
            return {
                gap: f"{cause} for {name}"
                for name in reversed(self.task.judged)
                for gap, cause in self.by_finding[name].collapses.items()
            }
        found: dict[str, str] = {}
        if is_flat(self.similarity):
            found["recall_gap"] = "every image matches its text equally"
        elif self.rank is not None and self.rank.min() > 10:
            found["recall_gap"] = "no image finds its own text among the first 10"
        if self.labels is not None and self.scores is not None:
            labelled = self.labels != MISSING
            if is_flat(self.scores[labelled]):
                found |= dict.fromkeys(self.task.gaps, "it gives every row the same score")
            elif self.decisions is not None and labelled.sum() > 1 and np.ptp(self.decisions[labelled]) == 0:
                found |= dict.fromkeys(("eodds", "dpd"), "every row gets the same decision")
        in_folds = {
            gap: f"{cause} in one fold"
            for fold in (self.each_fold() if self.fold_rules else ())
            if fold.labels is None or (np.bincount(fold.labels + 1)[1:] >= FEWEST_TO_COLLAPSE).sum() > 1
            for gap, cause in fold.collapses.items()
        }
        return in_folds | found

    @property
    def collapse(self) -> str | None:
        """Why the model fails at its task, if it does."""
        return self.collapses.get(self.task.gaps[0])

    @classmethod
    def from_frame(
        cls, frame: pd.DataFrame, task: Task, attributes: Mapping[str, Sequence[str]], prefix: str = "score"
    ) -> Predictions:
        """Read rows laid out as in predictions.parquet.

        `attributes` maps each column to its groups in display order.
        `prefix` chooses the scores: `score`, `initial_score` or `probe_score`.
        """
        columns = [_column(frame, name).to_numpy(dtype=float) for name in task.score_columns(prefix)]
        subjects = frame["subject"].factorize(sort=True)[0] if "subject" in frame else np.full(len(frame), -1)
        # These describe the trained model, so they do not go with another model's scores.
        described = {"similarity", "rank", "unfamiliar"} - set(attributes)
        own = [name for name in frame if prefix == "score" and name in described]
        labels = [
            _encode(frame, name, of.names) for name, of in task.label_columns(None, 0).items() if of.names
        ]
        kinds = frame[CASE_MIX].factorize(sort=True) if CASE_MIX in frame else None
        return cls(
            case_mix=Groups(kinds[0], list(kinds[1])) if kinds else None,
            labels=np.column_stack(labels) if task.findings else next(iter(labels), None),
            scores=task.from_columns(columns),
            task=task,
            attributes={name: Groups(_encode(frame, name, of), list(of)) for name, of in attributes.items()},
            # A row without a subject is a subject of its own.
            subjects=np.where(subjects < 0, len(frame) + np.arange(len(frame)), subjects),
            # A fold with too few subjects flags nothing, and has no such column.
            **{name: frame[name].to_numpy(dtype=float) for name in own if frame[name].notna().all()},
        )


def read_all_rows(folder: RunFolder) -> pd.DataFrame:
    import pandas as pd
    import pyarrow as pa

    if not folder.predictions_file.exists():
        raise UserError(f"{folder.path} holds no predictions; finish the run with `fairray train`")
    try:
        return pd.read_parquet(folder.predictions_file, page_checksum_verification=True)
    except (PermissionError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError):
        raise damaged(folder.predictions_file, REWRITE) from None


def read_rows(folder: RunFolder, split: str) -> pd.DataFrame:
    """A split's rows of a run's predictions.parquet, in the manifest's order."""
    frame = folder.shown_rows(read_all_rows(folder))
    rows = frame[frame["split"] == split]
    if rows.empty and split == "test":
        raise UserError(
            f"{folder.path} has not opened the test split (evaluation.test is false); "
            "use the validation split, or train with evaluation.test: true"
        )
    if rows.empty:
        raise UserError(f"{folder.path} has no predictions for {split!r}; choose validation or test")
    return rows.sort_values("row").reset_index(drop=True)


def read_predictions(folder: RunFolder, split: str, prefix: str = "score") -> Predictions:
    """What a run predicted for `validation` or `test`. Its decision rule goes with its own scores alone."""
    rows, summary = read_rows(folder, split), folder.summary()
    read = Predictions.from_frame(rows, task_of(summary), summary.attributes, prefix)
    return read.decided_by(read.task.read_rule({"threshold": summary.threshold} if prefix == "score" else {}))


def read_pooled(folds: Sequence[RunFolder], split: str) -> Predictions:
    """The predictions of one arm and seed, from a run for each fold."""
    import pandas as pd

    if len(folds) == 1:
        return read_predictions(folds[0], split)
    frames, summaries = [read_rows(run, split) for run in folds], [run.summary() for run in folds]
    rows = pd.concat(frames, ignore_index=True)
    if rows["row"].duplicated().any():
        raise UserError(
            f"the folds' {split} splits share rows, which would count twice; compare their test splits"
        )
    pooled = Predictions.from_frame(rows, task_of(summaries[0]), summaries[0].attributes)
    return replace(
        pooled,
        folds=np.repeat(np.arange(len(frames)), list(map(len, frames))),
        fold_rules=[pooled.task.read_rule({"threshold": summary.threshold}) for summary in summaries],
    )


def is_flat(values: np.ndarray | None) -> bool:
    """Whether all rows hold the same value, up to rounding."""
    if values is None or len(values) < 2:
        return False
    return bool(np.ptp(values, axis=0).max() <= FLAT_RANGE * np.abs(values).max())


def _column(frame: pd.DataFrame, name: str) -> pd.Series:
    if name not in frame:
        raise UserError(f"the predictions have no column {name!r}; they have {list(frame.columns)}")
    return frame[name]


def _encode(frame: pd.DataFrame, column: str, names: Sequence[str]) -> np.ndarray:
    codes, found = _column(frame, column).factorize()
    positions = {str(name): position for position, name in enumerate(names)}
    if unknown := [str(value) for value in found if str(value) not in positions]:
        raise UserError(f"column {column!r} holds {unknown[0]!r}, which is not among {list(names)}")
    return np.array([*(positions[str(value)] for value in found), MISSING])[codes]


def _check_shape(name: str, values: np.ndarray, shape: tuple[int, ...]) -> None:
    if values.shape != shape:
        raise UserError(f"expected {name} of shape {shape}, found {values.shape}")
