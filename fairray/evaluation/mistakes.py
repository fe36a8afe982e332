"""The rows that a model got most wrong, and those on which two models disagree."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fairray.data.groups import Groups
from fairray.evaluation.predictions import Predictions

MOST_SHOWN = 6
# By whether the row is a case, whether the model selects it, and whether the control must disagree.
KINDS = {
    "Missed cases": (True, False, False),
    "False alarms": (False, True, False),
    "Cases that only the control finds": (True, False, True),
    "Cases that only the candidate finds": (True, True, True),
    "False alarms of the candidate alone": (False, True, True),
    "False alarms of the control alone": (False, False, True),
}


@dataclass(frozen=True)
class Mistakes:
    """`count` of a group's `among` cases or other rows. The `worst` are in order, and one for a subject."""

    target: int
    kind: str
    group: str
    count: int
    among: int
    worst: list[int]


def find_mistakes(model: Predictions, control: Predictions | None, groups: Groups) -> Iterator[Mistakes]:
    """For each judged target. The worst lie furthest from their fold's threshold, or from the control."""
    task = model.task
    selected, margins = task.selected(np.asarray(model.decisions)), _margins(model)
    for target, truth in enumerate(task.outcomes(np.asarray(model.labels))):
        if task.findings and task.findings[target] not in task.judged:
            continue
        for kind, (is_case, is_selected, changed) in KINDS.items():
            rows, size = (truth == is_case) & (selected[:, target] == is_selected), margins[:, target]
            if changed and not control:
                continue
            if changed and control:
                rows &= task.selected(np.asarray(control.decisions))[:, target] != is_selected
                size = size - _margins(control)[:, target]
            for code, name in enumerate(groups.names):
                own = np.flatnonzero(rows & (members := groups.codes == code))
                own = own[np.argsort(-np.abs(size[own]), kind="stable")]
                worst = own[np.sort(np.unique(model.subjects[own], return_index=True)[1])[:MOST_SHOWN]]
                among = int((members & (truth == is_case)).sum())
                yield Mistakes(target, kind, name, len(own), among, worst.tolist())


def thresholds_by_row(model: Predictions) -> np.ndarray:
    """For each row and target, the score to exceed: its fold's threshold, or the best other class's score."""
    scores = np.asarray(model.scores).reshape(len(model), -1)
    if model.task.scores_each_class:
        ordered = np.sort(scores)
        return np.where(scores == ordered[:, -1:], ordered[:, -2:-1], ordered[:, -1:])
    names, rules = model.task.finding_names, model.fold_rules or [model.rule]
    return np.array([[rule.of_finding(name).threshold for name in names] for rule in rules])[model.fold_codes]


def _margins(model: Predictions) -> np.ndarray:
    from scipy.special import logit

    scores = np.asarray(model.scores).reshape(len(model), -1)
    ours, theirs = (logit(of.clip(1e-15, 1 - 1e-15)) for of in (scores, thresholds_by_row(model)))
    return ours - theirs
