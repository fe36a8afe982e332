"""What a model predicts, and so its scores, its label loss, its decision rule and its metrics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from fairray.config import Job
from fairray.config.data import FINDING_SEPARATOR, SIDES, finding_classes
from fairray.data.groups import Groups
from fairray.errors import UserError
from fairray.evaluation.rules import (
    DecisionRule,
    EachFinding,
    HighestScore,
    Thresholds,
    fit_threshold,
    threshold_of,
)
from fairray.results import Audit, Evidence, RunSummary

if TYPE_CHECKING:
    from torch import Tensor

# A label is one finding, which has no name.
LABEL = ""


class ScoredRows(Protocol):
    @property
    def labels(self) -> np.ndarray | None: ...

    @property
    def scores(self) -> np.ndarray | None: ...


def task_of(source: Job | Audit | Evidence | RunSummary | Mapping[str, Any]) -> Task:
    """The task of a job, a result, a run, or a model's `Task.stored()`."""
    if isinstance(source, Job):
        data = source.data
        source = {"classes": data.classes, "findings": data.findings, "judged": source.comparison.findings}
    stored = dict(source)
    if findings := stored.get("findings"):
        return Findings(list(findings), stored.get("judged"))
    return task_for(stored["classes"])


def task_for(classes: Sequence[str]) -> Task:
    """Of two classes, the second is the positive one."""
    if len(classes) == 1:
        raise UserError(f"a label needs two classes or more; found {list(classes)}")
    return {0: Retrieval, 2: Binary}.get(len(classes), Multiclass)(classes)


class Task:
    """Scores are an array with a row for each image, and None where there are no classes."""

    # The overall metrics that may lose no more than the margin. The first one is the headline.
    guarded: tuple[str, ...]
    # The first one is the headline.
    gaps: tuple[str, ...]
    # What is shown of a group in short and in full, and of an attribute beside its gaps.
    group_metrics: tuple[str, ...]
    table_metrics: tuple[str, ...]
    attribute_metrics: tuple[str, ...]
    # Those that depend on how common the label is, and so go in a table of their own.
    predictive_metrics: tuple[str, ...] = ()
    has_threshold = False
    # Whether each class also has metrics of its own.
    scores_each_class = False
    # Of a task that has several: all of them, and those whose mean the overall figures are.
    findings: Sequence[str] = ()
    judged: Sequence[str] = ()

    def __init__(self, classes: Sequence[str] = ()) -> None:
        self.classes = [str(name) for name in classes]

    def stored(self) -> dict[str, Any]:
        return {"classes": self.classes}

    @property
    def finding_names(self) -> Sequence[str]:
        return self.findings or [LABEL]

    @property
    def judged_names(self) -> Sequence[str]:
        return self.judged or [LABEL]

    @property
    def headline(self) -> str:
        return self.guarded[0]

    @property
    def ranked_by(self) -> tuple[str, ...]:
        """What a search's trial must keep within the margin of the control."""
        return self.headline, f"worst_{self.headline}", *self.guarded[1:]

    @property
    def targets(self) -> list[int]:
        """The classes that are each set against the rest, in the order of the columns of scores."""
        return list(range(len(self.classes)))

    @property
    def target_names(self) -> list[str]:
        return list(self.findings) or [self.classes[target] for target in self.targets]

    @property
    def chance(self) -> dict[str, float]:
        """What guessing would reach."""
        return {}

    def score_columns(self, prefix: str = "score") -> list[str]:
        """As in predictions.parquet."""
        return [f"{prefix}_{name}" for name in self.classes]

    def label_columns(self, labels: np.ndarray | None, rows: int) -> dict[str, Groups]:
        """As in predictions.parquet."""
        return {"label": Groups(np.full(rows, -1) if labels is None else labels, self.classes)}

    def decision_names(self, decisions: np.ndarray) -> list[str]:
        return [self.classes[code] for code in decisions]

    def selected(self, decisions: np.ndarray) -> np.ndarray:
        """For each row and target, whether it was chosen."""
        return decisions == 1 if self.findings else decisions[:, None] == np.array(self.targets)

    def to_columns(self, scores: np.ndarray | None, prefix: str = "score") -> dict[str, np.ndarray]:
        columns = () if scores is None else scores.reshape(len(scores), len(self.targets)).T
        return dict(zip(self.score_columns(prefix), columns, strict=True))

    def from_columns(self, columns: Sequence[np.ndarray]) -> np.ndarray | None:
        return np.column_stack(columns) if len(columns) else None

    def from_probabilities(self, probabilities: np.ndarray) -> np.ndarray | None:
        return self.from_columns([probabilities[:, target] for target in self.targets])

    def probabilities(self, logits: Tensor) -> np.ndarray:
        """`logits` are the scaled similarities of images to the classes' prompts."""
        return self.softmax(logits).numpy()

    def softmax(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)

    def label_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Each row's cross-entropy, scaled so that their mean is the mean over the rows that have a label."""
        from torch.nn.functional import cross_entropy

        losses = cross_entropy(logits, labels, ignore_index=-1, reduction="none")
        return losses * len(labels) / (labels >= 0).sum(dim=0).clamp(min=1)

    def margins(self, similarities: Tensor) -> Tensor:
        """For each row and target, its similarity minus that of the best other class."""
        own_class = similarities.new_ones(len(self.classes)).diag().bool()
        rivals = similarities[:, None, :].masked_fill(own_class, -np.inf).amax(dim=2)
        return (similarities - rivals)[:, self.targets[0] :]

    def outcomes(self, labels: np.ndarray) -> list[np.ndarray]:
        """For each target, 1 in its rows, 0 in those of other classes, and -1 where the label is missing."""
        return [np.where(labels < 0, -1, labels == target) for target in self.targets]

    def fits_rule(self, fixed_threshold: Thresholds) -> bool:
        """Whether it needs held-out rows to decide."""
        return self.has_threshold and isinstance(fixed_threshold, str | None)

    def fit_rule(self, held_out: ScoredRows | None, fixed_threshold: Thresholds = None) -> DecisionRule:
        return DecisionRule()

    def read_rule(self, stored: Mapping[str, Any]) -> DecisionRule:
        return self.fit_rule(None, stored.get("threshold"))


class Retrieval(Task):
    """Without a label, an image is to find its own text."""

    guarded = ("recall",)
    gaps = ("recall_gap",)
    group_metrics = ("recall", "recall_at_1")
    table_metrics = ("recall_at_1", "recall_at_5", "recall_at_10", "recall")
    attribute_metrics = ("worst_recall",)


class Classification(Task):
    guarded = ("auc", "balanced_accuracy")
    gaps = ("eodds", "dpd", "auc_gap")
    group_metrics = ("auc", "sensitivity", "specificity")
    table_metrics: tuple[str, ...] = (*group_metrics, "calibration_error")
    attribute_metrics = ("worst_auc", "es_auc", "es_accuracy")
    predictive_metrics = ("ppv", "npv", "average_precision")

    @property
    def chance(self) -> dict[str, float]:
        return {"auc": 0.5, "balanced_accuracy": 1 / len(self.classes)}


class Binary(Classification):
    """One score a row: the positive class's."""

    table_metrics = (*Classification.group_metrics, "selection_rate", "calibration_error")
    has_threshold = True

    @property
    def targets(self) -> list[int]:
        return [1]

    def score_columns(self, prefix: str = "score") -> list[str]:
        return [prefix]

    def from_columns(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        return columns[0]

    def fit_rule(self, held_out: ScoredRows | None, fixed_threshold: Thresholds = None) -> DecisionRule:
        assert not isinstance(fixed_threshold, Mapping)
        return fit_threshold(fixed_threshold, *((held_out.scores, held_out.labels) if held_out else ()))

    def read_rule(self, stored: Mapping[str, Any]) -> DecisionRule:
        return fit_threshold(stored.get("threshold"))


class Multiclass(Classification):
    scores_each_class = True

    def fit_rule(self, held_out: ScoredRows | None, fixed_threshold: Thresholds = None) -> DecisionRule:
        return HighestScore()


class Findings(Classification):
    """Several binary tasks: labels and scores have a column for each, and classes come in pairs."""

    def __init__(self, findings: Sequence[str], judged: Sequence[str] | None = None) -> None:
        super().__init__(finding_classes(findings))
        self.findings, self.judged = list(findings), list(dict.fromkeys(judged or findings))
        self.binary = Binary(SIDES)

    def stored(self) -> dict[str, Any]:
        return {"classes": self.classes, "findings": self.findings, "judged": self.judged}

    @property
    def targets(self) -> list[int]:
        return list(range(1, len(self.classes), 2))

    @property
    def chance(self) -> dict[str, float]:
        return self.binary.chance

    def score_columns(self, prefix: str = "score") -> list[str]:
        return [f"{prefix}_{name}" for name in self.findings]

    def label_columns(self, labels: np.ndarray | None, rows: int) -> dict[str, Groups]:
        columns = np.full((len(self.findings), rows), -1) if labels is None else labels.T
        pairs = zip(self.score_columns("label"), columns, strict=True)
        return {name: Groups(codes, SIDES) for name, codes in pairs}

    def decision_names(self, decisions: np.ndarray) -> list[str]:
        return [FINDING_SEPARATOR.join(compress(self.findings, row)) for row in decisions]

    def softmax(self, logits: Tensor) -> Tensor:
        return logits.unflatten(1, (-1, 2)).softmax(dim=2).flatten(1)

    def label_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The mean over the findings, each over the rows in which it has a label."""
        return super().label_losses(logits.unflatten(1, (-1, 2)).mT, labels).mean(dim=1)

    def margins(self, similarities: Tensor) -> Tensor:
        return similarities[:, 1::2] - similarities[:, ::2]

    def outcomes(self, labels: np.ndarray) -> list[np.ndarray]:
        return list(labels.T)

    def fits_rule(self, fixed_threshold: Thresholds) -> bool:
        return any(self.binary.fits_rule(threshold_of(fixed_threshold, name)) for name in self.findings)

    def fit_rule(self, held_out: ScoredRows | None, fixed_threshold: Thresholds = None) -> DecisionRule:
        rules = {}
        for column, name in enumerate(self.findings):
            rows = (
                (np.asarray(of)[:, column] for of in (held_out.scores, held_out.labels)) if held_out else ()
            )
            rules[name] = fit_threshold(threshold_of(fixed_threshold, name), *rows)
        return EachFinding(rules)
