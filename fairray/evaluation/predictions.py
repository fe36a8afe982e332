"""What a model said about the rows of one split."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fairray.data.groups import Groups
from fairray.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

    from fairray.folder import RunFolder

MISSING = -1


@dataclass(frozen=True, eq=False, kw_only=True)
class Predictions:
    """One split's labels, scores and groups, a row per sample.

    labels: positions in `classes`, -1 where missing. Of two classes, 1 is the positive one.
    scores: (rows,) for the positive class, or (rows, classes) for three classes or more.
    subjects: rows with the same code are resampled together.
    similarity: the cosine of the row's own image and text.
    rank: where the row's own text comes among the split's distinct texts, from 1.
    """

    subjects: np.ndarray
    attributes: dict[str, Groups]
    labels: np.ndarray | None = None
    scores: np.ndarray | None = None
    classes: list[str] = field(default_factory=list)
    similarity: np.ndarray | None = None
    rank: np.ndarray | None = None

    def __post_init__(self) -> None:
        # Codes without holes index the bootstrap's weights.
        object.__setattr__(self, "subjects", np.unique(self.subjects, return_inverse=True)[1])
        object.__setattr__(self, "classes", [str(name) for name in self.classes])
        if len(self) == 0:
            raise UserError("there are no rows to evaluate")
        if (self.labels is None) != (self.scores is None):
            raise UserError("give labels and scores together, or neither")
        if self.labels is not None:
            if len(self.classes) < 2:
                raise UserError(f"a label needs two classes or more; found {self.classes}")
            object.__setattr__(self, "labels", Groups(self.labels, self.classes).codes)
            _check_shape("labels", self.labels, (len(self),))
        for name, groups in self.attributes.items():
            _check_shape(f"attribute {name!r}", groups.codes, (len(self),))
        self._store_numbers("scores", (len(self), len(self.classes)) if self.multiclass else (len(self),))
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

    @property
    def multiclass(self) -> bool:
        return len(self.classes) > 2

    @cached_property
    def subject_count(self) -> int:
        return int(self.subjects.max()) + 1

    @cached_property
    def everyone(self) -> Groups:
        """The whole split as a single group."""
        return Groups(np.zeros(len(self), dtype=np.int64), ["everyone"])

    @property
    def targets(self) -> list[int]:
        """The classes that are each judged against the rest, in the order of the columns of scores."""
        return list(range(len(self.classes))) if self.multiclass else [1]

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        classes: Sequence[str],
        attributes: Mapping[str, Sequence[str]] | Iterable[str],
        prefix: str = "score",
    ) -> Predictions:
        """Read rows laid out as in predictions.parquet.

        `attributes` maps each column to its groups in display order; bare column names sort the groups.
        `prefix` chooses the scores: `score`, `initial_score` or `probe_score`.
        """
        if not isinstance(attributes, Mapping):
            attributes = {name: sorted(set(map(str, _column(frame, name).dropna()))) for name in attributes}
        labels = scores = None
        if classes:
            labels = _encode(frame, "label", classes)
            columns = [f"{prefix}_{name}" for name in classes] if len(classes) > 2 else [prefix]
            scores = np.column_stack([_column(frame, name).to_numpy(dtype=float) for name in columns])
            scores = scores if len(classes) > 2 else scores[:, 0]
        subjects = frame["subject"].factorize(sort=True)[0] if "subject" in frame else np.full(len(frame), -1)
        # These describe the trained model, so they do not go with another model's scores.
        retrieval = [name for name in ("similarity", "rank") if prefix == "score" and name in frame]
        return cls(
            labels=labels,
            scores=scores,
            classes=list(classes),
            attributes={name: Groups(_encode(frame, name, of), list(of)) for name, of in attributes.items()},
            # A row without a subject is a subject of its own.
            subjects=np.where(subjects < 0, len(frame) + np.arange(len(frame)), subjects),
            **{name: frame[name].to_numpy(dtype=float) for name in retrieval},
        )


def read_rows(folder: RunFolder, split: str) -> pd.DataFrame:
    """A split's rows of a run's predictions.parquet, in the manifest's order."""
    import pandas as pd

    if not folder.predictions_file.exists():
        raise UserError(f"{folder.path} holds no predictions; finish the run with `fairray train`")
    frame = pd.read_parquet(folder.predictions_file)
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
    """The predictions that a run made for `validation` or `test`."""
    rows, summary = read_rows(folder, split), folder.summary()
    return Predictions.from_frame(rows, summary.get("classes") or [], summary["attributes"], prefix)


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
