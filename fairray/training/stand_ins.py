"""Stand-ins for a tower's scores of the rows that it has memorised, so that a head can use those rows too.

It is stochastic regression imputation (Little and Rubin, 2019). The probes' scores are real for every row,
and say most of what the tower says. Held-out rows show how the rest goes with the label and the groups.
"""

import numpy as np
from sklearn.linear_model import Ridge

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.data.hold_outs import inner_folds
from fairray.training.regression import FOLDS

# Of the held-out rows in each inner fold.
FEWEST_ROWS_A_WEIGHT, FEWEST_OF_A_CLASS = 5, 5


def with_stand_ins(
    job: Job, rows: Dataset, by_tower: np.ndarray, by_probes: np.ndarray, held_out: np.ndarray
) -> np.ndarray | None:
    """The tower's scores of all `rows`, from those of the `held_out` ones; None if those are too few.

    The first of `by_probes` are the classes' scores. Each inner fold is filled from its own rows alone, so a
    head that is fitted without a fold has still seen nothing of it.
    """
    assert rows.labels
    labels, folds = rows.labels.codes, inner_folds(rows, job, FOLDS)
    groups = [rows.attributes[name].codes for name, weight in job.fairness.attributes.items() if weight]
    classes = labels[:, None] == np.arange(len(rows.labels.names))
    members = np.hstack([np.ones((len(rows), 1)), *(of[:, None] == np.unique(of[of >= 0]) for of in groups)])
    known = np.hstack([by_probes, *(members * of[:, None] for of in classes.T)])
    counts = np.array([classes[held_out[folds[held_out] == fold]].sum(axis=0) for fold in range(FOLDS)])
    if counts.min() < FEWEST_OF_A_CLASS or counts.sum(axis=1).min() < FEWEST_ROWS_A_WEIGHT * known.shape[1]:
        return None
    scores, is_held_out = np.zeros((len(rows), by_tower.shape[1])), np.isin(np.arange(len(rows)), held_out)
    scores[held_out] = by_tower
    # Easy rows scatter more widely than doubtful ones, so a row borrows from one that is about as easy.
    by_ease = np.argsort(by_probes[np.arange(len(rows)), labels.clip(min=0)], kind="stable")
    for own in (by_ease[folds[by_ease] == fold] for fold in range(FOLDS)):
        lenders, borrowers = own[is_held_out[own]], own[~is_held_out[own]]
        if not len(borrowers):
            continue
        predict = Ridge().fit(known[lenders], scores[lenders]).predict
        scores[borrowers] = predict(known[borrowers])
        for label in np.intersect1d(labels[lenders], labels[borrowers]):
            giving, taking = (of[labels[of] == label] for of in (lenders, borrowers))
            paired = giving[np.arange(len(taking)) * len(giving) // len(taking)]
            scores[taking] += scores[paired] - predict(known[paired])
    return scores
