"""How scores become decisions. A rule is fitted on held-out rows and stored with the model."""

import math
from typing import Any

import numpy as np

from fairray.errors import UserError

# For probabilities that come with no threshold of their own.
EVEN_THRESHOLD = 0.5


class DecisionRule:
    """Evaluation and serving both call `decide`. This base rule makes no decisions."""

    threshold: float | None = None

    def decide(self, scores: np.ndarray) -> np.ndarray | None:
        """Each row's class, as its position among the task's."""
        return None

    def stored(self) -> dict[str, Any]:
        """Its keys in fairray.json, run.json and metrics.json, which `Task.read_rule` reads back."""
        return {"threshold": self.threshold}


class HighestScore(DecisionRule):
    def decide(self, scores: np.ndarray) -> np.ndarray:
        return scores.argmax(axis=1)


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
    def fit(cls, scores: np.ndarray, labels: np.ndarray) -> DecisionRule:
        """For the best balanced accuracy, halfway between two neighbouring scores. It needs both classes."""
        labelled = labels >= 0
        levels, level = np.unique(scores[labelled], return_inverse=True)
        negatives, positives = (
            np.bincount(level[labels[labelled] == code], minlength=len(levels)).cumsum() for code in (0, 1)
        )
        if not (negatives.any() and positives.any()):
            return DecisionRule()
        # Youden's index up to scale, in whole numbers so that ties are exact.
        youden = negatives * positives[-1] - positives * negatives[-1]
        if len(levels) == 1 or youden[:-1].max() < 0:
            return cls(levels[-1])
        best = np.flatnonzero(youden[:-1] == youden.max())
        cut = best[len(best) // 2]
        halfway = levels[cut] / 2 + levels[cut + 1] / 2
        return cls(halfway if halfway < levels[cut + 1] else levels[cut])
