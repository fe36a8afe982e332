"""Simulated cohorts and models whose true gaps are known."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from fairray.data.groups import Groups
from fairray.evaluation.comparison import compare
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.tasks import task_for
from tests.evaluation.tables import at

FOUR_GROUPS = (0.2, 0.33, 0.32, 0.15)
SEVEN_GROUPS = (0.19, 0.14, 0.14, 0.14, 0.15, 0.13, 0.11)


@dataclass(frozen=True)
class Method:
    """A way to train. Effects are in units of the scores' spread within a class."""

    separation: float = 1.1
    # Between the first group's scores and the last's.
    bias: float = 0.0
    # Where each group lies between the two ends, if not evenly.
    positions: tuple[float, ...] = ()
    # How much one seed differs from another, in each group's shift and in the separation.
    seed_noise: float = 0.08
    # Takes so much of the first group's separation away.
    harm: float = 0.0
    # Likewise of women's, and of those with no group.
    harm_to_women: float = 0.0
    harm_to_ungrouped: float = 0.0
    # Added to every score, which is to lower the threshold.
    shift: float = 0.0


class Cohort:
    """Subjects with one or two rows each. All models find the same subjects hard."""

    def __init__(
        self, seed, subjects=750, shares=FOUR_GROUPS, classes=2, names=None, ungrouped=0.0, sexes=False
    ):
        self.random = random = np.random.default_rng(seed)
        self.subjects = np.repeat(np.arange(subjects), 1 + (random.random(subjects) < 0.6))
        rows = len(self.subjects)
        self.codes = random.choice(len(shares), subjects, p=shares)[self.subjects]
        own = random.integers(classes, size=subjects)[self.subjects]
        self.labels = np.where(random.random(rows) < 0.2, random.integers(classes, size=rows), own)
        self.classes = ["no", "yes"] if classes == 2 else [f"class {code}" for code in range(classes)]
        self.names = names or [f"group {code}" for code in range(len(shares))]
        shape = (subjects, classes), (rows, classes)
        self.difficulty = 0.67 * (random.normal(size=shape[0])[self.subjects] + random.normal(size=shape[1]))
        self.ungrouped, self.sexes = (
            self.subjects < ungrouped * subjects,
            self.subjects % 2 if sexes else None,
        )

    def train(self, method, labelled=True):
        random, groups = self.random, len(self.names)
        positions = np.array(method.positions or np.linspace(0, 1, groups))
        shifts = (positions - 0.5) * method.bias + random.normal(0, method.seed_noise, groups)
        separation = method.separation + random.normal(0, method.seed_noise / 4)
        separation = separation - method.harm * (self.codes == 0)
        separation = separation - method.harm_to_ungrouped * self.ungrouped
        others = {}
        if self.sexes is not None:
            # Men gain what women lose.
            separation = separation + method.harm_to_women * (2 * self.sexes - 1)
            others["sex"] = Groups(self.sexes, ["f", "m"])
        shifts += method.shift
        noise = self.difficulty + random.normal(0, 0.32, self.difficulty.shape)
        if len(self.classes) == 2:
            scores = expit(noise[:, 1] + separation * (self.labels - 0.5) + shifts[self.codes])
        else:
            noise[np.arange(len(noise)), self.labels] += separation
            noise[:, 1] += shifts[self.codes]
            scores = softmax(noise, axis=1)
        match = self.difficulty[:, 0] + random.normal(0, 0.32, len(noise)) + separation + shifts[self.codes]
        task = {"labels": self.labels, "scores": scores, "task": task_for(self.classes)} if labelled else {}
        return Predictions(
            subjects=self.subjects,
            attributes={"age": Groups(np.where(self.ungrouped, -1, self.codes), self.names), **others},
            similarity=0.3 + 0.03 * match,
            rank=np.ceil(np.exp(2.5 - match)),
            **task,
        )

    def compare(self, control, candidate, seeds=5, labelled=True, **options):
        arms = [[self.train(method, labelled) for _ in range(seeds)] for method in (control, candidate)]
        return compare_at_half(*arms, **options)


def compare_at_half(control, candidate, **options):
    options = {"attribute": "age", "resamples": 200} | options
    return compare(*([at(run, 0.5) for run in arm] for arm in (control, candidate)), **options)
