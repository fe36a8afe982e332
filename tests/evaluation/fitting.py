"""Simulated studies whose models and thresholds are really fitted, in each of five folds."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from fairray.data.groups import Groups
from fairray.evaluation.comparison import compare
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.rules import Threshold
from fairray.evaluation.tasks import task_for
from tests.evaluation.simulation import Cohort

FOLDS, FEATURES = 5, 8


class FoldedCohort(Cohort):
    """As many subjects as ODIR has. A method's bias is added to the scores of a fitted linear classifier."""

    def __init__(self, seed, subjects=2660, **options):
        super().__init__(seed, subjects, **options)
        noise = self.random.normal(size=(subjects, FEATURES))[self.subjects]
        noise = (noise + self.random.normal(size=noise.shape)) / 2**0.5
        self.features = noise + 1.1 * (self.labels[:, None] - 0.5) / FEATURES**0.5
        self.folds = self.random.integers(FOLDS, size=subjects)[self.subjects]

    def train(self, method, labelled=True):
        random, groups = self.random, len(self.names)
        shifts = (np.array(method.positions or np.linspace(0, 1, groups)) - 0.5) * method.bias
        # A seed's luck is the same in all its folds, as a first draw of weights is: the hardest case.
        shifts = (shifts + random.normal(0, method.seed_noise, groups))[self.codes]
        scores, rules = np.empty(len(self.labels)), []
        for fold in range(FOLDS):
            test, validation = self.folds == fold, self.folds == (fold - 1) % FOLDS
            rows = random.choice(train := np.flatnonzero(~test & ~validation), len(train))
            weights = np.linalg.lstsq(self.features[rows], self.labels[rows] - 0.5)[0]
            fitted = expit(self.features @ weights / np.linalg.norm(weights) + shifts)
            scores[test] = fitted[test]
            rules.append(Threshold.fit(fitted[validation], self.labels[validation]))
        attributes = {"age": Groups(self.codes, self.names)}
        pooled = Predictions(
            subjects=self.subjects,
            attributes=attributes,
            labels=self.labels,
            scores=scores,
            task=task_for(self.classes),
        )
        return replace(pooled, folds=self.folds, fold_rules=rules)

    def compare(self, control, candidate, seeds=5):
        arms = [[self.train(method) for _ in range(seeds)] for method in (control, candidate)]
        return compare(*arms, attribute="age", resamples=100)
