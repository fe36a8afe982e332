"""Small tables of predictions, written out or drawn at random."""

import numpy as np
from scipy.special import expit, softmax

from fairray.data.groups import Groups
from fairray.evaluation.auditing import audit
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.tasks import task_for


def table(labels, scores, groups, subjects=None, names=None, **others):
    scores = np.asarray(scores)
    return Predictions(
        labels=labels,
        scores=scores,
        task=task_for(["no", "yes"] if scores.ndim == 1 else [f"c{code}" for code in range(scores.shape[1])]),
        attributes={
            "a": Groups(groups, [f"g{n}" for n in range(max(groups) + 1)] if names is None else names)
        },
        subjects=np.arange(len(scores)) if subjects is None else subjects,
        **others,
    )


def random_table(seed, rows=300, classes=2, digits=12, groups=3, **others):
    """Few digits make ties."""
    random = np.random.default_rng(seed)
    labels, codes = random.integers(classes, size=rows), random.integers(groups, size=rows)
    logits = random.normal(size=(rows, classes)) + np.eye(classes)[labels]
    logits[:, 1] += 0.3 * codes
    scores = expit(logits[:, 1] - 0.8) if classes == 2 else softmax(logits, axis=1)
    return table(labels, scores.round(digits), codes, **others)


def at(predictions, threshold):
    return predictions.decided_by(predictions.task.read_rule({"threshold": threshold}))


def audit_at(predictions, threshold, **options):
    return audit(at(predictions, threshold), **options)


def choose_threshold(predictions):
    return predictions.task.fit_rule(predictions).threshold
