"""A linear probe: how much of the label the image features hold, whatever the prompts."""

from collections.abc import Callable

import numpy as np

from fairray.errors import UserError
from fairray.evaluation.predictions import MISSING

# scikit-learn's C, from the strongest regularisation to the weakest.
INVERSE_STRENGTHS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)


def linear_probe(
    train_features: np.ndarray,
    train_labels: np.ndarray,
    validation_features: np.ndarray,
    validation_labels: np.ndarray,
    class_count: int,
) -> Callable[[np.ndarray], np.ndarray]:
    """Fit a logistic regression on the training rows, with the regularisation of lowest validation log loss.

    Rows labelled -1 are ignored. The result maps features to each class's probability.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss
    from sklearn.preprocessing import StandardScaler

    train_labels, validation_labels = np.asarray(train_labels), np.asarray(validation_labels)
    labelled = train_labels != MISSING
    seen = np.unique(train_labels[labelled])
    judged = np.isin(validation_labels, seen)
    if len(seen) < 2 or not judged.any():
        raise UserError(
            "the linear probe needs two classes among the training rows and labelled validation rows; "
            "add labels, or set evaluation.probe: false"
        )
    scaler = StandardScaler()
    train = scaler.fit_transform(np.asarray(train_features, dtype=float)[labelled])
    validation = scaler.transform(np.asarray(validation_features, dtype=float)[judged])
    best, lowest = None, np.inf
    for strength in INVERSE_STRENGTHS:
        model = LogisticRegression(C=strength, max_iter=2000).fit(train, train_labels[labelled])
        loss = log_loss(validation_labels[judged], model.predict_proba(validation), labels=seen)
        if loss >= lowest:
            # Past the best, weaker regularisation only overfits more, and is the slowest to fit.
            break
        best, lowest = model, loss

    def score(features: np.ndarray) -> np.ndarray:
        assert best is not None
        scores = np.zeros((len(features), class_count))
        scores[:, seen] = best.predict_proba(scaler.transform(np.asarray(features, dtype=float)))
        return scores

    return score
