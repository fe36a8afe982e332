"""How scores become decisions. A rule is fitted on held-out rows and stored with the model."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fairray.config.fields import parse_target
from fairray.errors import UserError

# For probabilities that come with no threshold of their own.
EVEN_THRESHOLD = 0.5
# A number or a target such as `sensitivity=0.9`; or one for each of some findings.
Thresholds = float | str | Mapping[str, float | str | None] | None


def threshold_of(thresholds: Thresholds, finding: str) -> float | str | None:
    return thresholds.get(finding) if isinstance(thresholds, Mapping) else thresholds


class DecisionRule:
    """Evaluation and serving both call `decide`. This base rule makes no decisions."""

    threshold: float | None = None

    def decide(self, scores: np.ndarray) -> np.ndarray | None:
        """Each row's class, as its position among the task's."""
        return None

    def of_finding(self, name: str) -> "DecisionRule":
        return self

    def stored(self) -> dict[str, Any]:
        """Its keys in fairray.json, run.json and metrics.json, which `Task.read_rule` reads back."""
        return {"threshold": self.threshold}


class HighestScore(DecisionRule):
    def decide(self, scores: np.ndarray) -> np.ndarray:
        return scores.argmax(axis=1)


class EachFinding(DecisionRule):
    """A rule for each column of scores. Its stored `threshold` is a mapping from the findings' names."""

    def __init__(self, rules: Mapping[str, DecisionRule]) -> None:
        self.rules = rules

    def decide(self, scores: np.ndarray) -> np.ndarray | None:
        decided = [rule.decide(column) for rule, column in zip(self.rules.values(), scores.T, strict=True)]
        known = [column for column in decided if column is not None]
        return np.column_stack(known) if len(known) == len(decided) else None

    def of_finding(self, name: str) -> DecisionRule:
        return self.rules[name]

    def stored(self) -> dict[str, Any]:
        return {"threshold": {name: rule.threshold for name, rule in self.rules.items()}}


class Threshold(DecisionRule):
    """A row is selected when its score exceeds the threshold."""

    threshold: float

    def __init__(self, threshold: float) -> None:
        if not math.isfinite(threshold):
            raise UserError(f"the threshold must be a finite number, not {threshold}")
        self.threshold = float(threshold)

    def decide(self, scores: np.ndarray) -> np.ndarray:
        return (scores > self.threshold).astype(np.int64)

    @classmethod
    def fit(cls, scores: np.ndarray, labels: np.ndarray, target: str | None = None) -> DecisionRule:
        """For the `target`, or else the best balanced accuracy. It needs both classes."""
        labelled = labels >= 0
        levels, level = np.unique(scores[labelled], return_inverse=True)
        negatives, positives = (
            np.bincount(level[labels[labelled] == code], minlength=len(levels)).cumsum() for code in (0, 1)
        )
        if not (negatives.any() and positives.any()):
            return DecisionRule()
        if target:
            return cls._above(levels, _cut_reaching(target, negatives, positives))
        # Youden's index up to scale, in whole numbers so that ties are exact.
        youden = negatives * positives[-1] - positives * negatives[-1]
        if len(levels) == 1 or youden[:-1].max() < 0:
            return cls(levels[-1])
        best = np.flatnonzero(youden[:-1] == youden.max())
        return cls._above(levels, best[len(best) // 2])

    @classmethod
    def _above(cls, levels: np.ndarray, cut: int) -> "Threshold":
        """Halfway from this level to the next. -1 selects every row."""
        if cut < 0:
            return cls(np.nextafter(levels[0], -np.inf))
        if cut == len(levels) - 1:
            return cls(levels[-1])
        halfway = levels[cut] / 2 + levels[cut + 1] / 2
        return cls(halfway if halfway < levels[cut + 1] else levels[cut])


def fit_threshold(
    stated: float | str | None, scores: np.ndarray | None = None, labels: np.ndarray | None = None
) -> DecisionRule:
    """A number is taken as it is. Anything else needs held-out rows, and without them nothing is decided."""
    if not isinstance(stated, str | None):
        return Threshold(stated)
    return DecisionRule() if scores is None or labels is None else Threshold.fit(scores, labels, stated)


def _cut_reaching(target: str, negatives: np.ndarray, positives: np.ndarray) -> int:
    """Of the cuts that reach the target, that with the best other rate. The counts run up the levels."""
    rate, level = parse_target(target)
    sensitivity = (positives[-1] - np.append(0, positives)) / positives[-1]
    specificity = np.append(0, negatives) / negatives[-1]
    stated, other = (sensitivity, specificity) if rate == "sensitivity" else (specificity, sensitivity)
    return int(np.lexsort((stated, other, stated >= level))[-1]) - 1
