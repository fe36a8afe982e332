"""How often verdicts, intervals and noise floors are right where the truth is known.

OMP_NUM_THREADS=1 python -m tests.evaluation.calibration [SCENARIO...]

docs/results.md sums up its counts, each of 200 studies with an AUC near 0.78 and a margin of 2 points.

How often an audit's interval holds the truth (190 is nominal), and a gap exceeds its floor's 95th percentile
(10 is nominal for equal groups). The unequal groups differ by a shift, so their true AUC gap is zero.

                      AUC  smallest's AUC  its sensitivity  worst AUC  ES-AUC  EOdds  DPD  AUC gap
covered, equal        191  185             191              189        195     189    191  187
covered, unequal      184  185             186              189        200     199    194  189
above floor, equal                                                             8      7    7
above floor, unequal                                                           200    200  4
"""

import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np

from fairray.evaluation import arms
from fairray.evaluation.verdict import GOOD
from tests.evaluation.fitting import FoldedCohort
from tests.evaluation.simulation import SEVEN_GROUPS, Cohort, Method
from tests.evaluation.tables import audit_at

SIMULATIONS = 200
SEVEN = {"shares": SEVEN_GROUPS}
RECALL = {"labelled": False, "gap": "recall_gap"}


@dataclass(frozen=True)
class Scenario:
    control: Method
    candidate: Method
    cohort: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    kind: type = Cohort

    def run(self, count=SIMULATIONS, first_seed=10_000):
        """The rule was developed on the seeds from 0."""
        cohorts = (self.kind(first_seed + seed, **self.cohort) for seed in range(count))
        return [cohort.compare(self.control, self.candidate, **self.options) for cohort in cohorts]

    def good_verdicts(self, count=SIMULATIONS):
        return sum(comparison.verdict in GOOD for comparison in self.run(count))


UNEQUAL, ERRATIC = Method(bias=1), Method(bias=1, seed_noise=0.25)
SCENARIOS = {
    "no change": Scenario(UNEQUAL, UNEQUAL),
    "no change, no gap, 7 groups": Scenario(Method(), Method(), SEVEN),
    "no change, erratic seeds": Scenario(ERRATIC, ERRATIC),
    "no change, two erratic seeds": Scenario(ERRATIC, ERRATIC, options={"seeds": 2}),
    "no change, one seed": Scenario(UNEQUAL, UNEQUAL, options={"seeds": 1}),
    "no change, one erratic seed": Scenario(ERRATIC, ERRATIC, options={"seeds": 1}),
    "no change, groups of 9 and 6 subjects": Scenario(
        Method(), Method(), {"shares": (0.6, 0.38, 0.012, 0.008)}
    ),
    "no change, three classes": Scenario(UNEQUAL, UNEQUAL, {"classes": 3}),
    "no change, no label": Scenario(UNEQUAL, UNEQUAL, options=RECALL),
    "no gap, a more accurate candidate": Scenario(Method(seed_noise=0), Method(3.5, seed_noise=0), SEVEN),
    "same gap, five of 7 groups move to the middle": Scenario(
        Method(bias=0.6, positions=(0, 0, 0, 1, 1, 1, 1), seed_noise=0),
        Method(bias=0.6, positions=(0, 0.5, 0.5, 0.5, 0.5, 0.5, 1), seed_noise=0),
        SEVEN,
    ),
    "same gap, 18 of 20 groups move to the middle": Scenario(
        Method(bias=0.6, positions=(0, 1) * 10, seed_noise=0),
        Method(bias=0.6, positions=(0, 1, *[0.5] * 18), seed_noise=0),
        {"subjects": 2000, "shares": (0.05,) * 20},
        {"seeds": 1},
    ),
    "gap removed": Scenario(UNEQUAL, Method()),
    "gap removed, 7 groups": Scenario(UNEQUAL, Method(), SEVEN),
    "gap halved": Scenario(UNEQUAL, Method(bias=0.5)),
    "gap halved, 7 groups": Scenario(UNEQUAL, Method(bias=0.5), SEVEN),
    "gap removed, three classes": Scenario(Method(bias=1.5), Method(), {"classes": 3}),
    "gap removed by lowering the best groups, no label": Scenario(UNEQUAL, Method(), options=RECALL),
    "gap removed by raising every group to the best, no label": Scenario(
        UNEQUAL, Method(1.6), options=RECALL
    ),
    "gap narrowed, one group harmed": Scenario(UNEQUAL, Method(harm=0.3)),
    "gap halved by lowering the best groups' sensitivity": Scenario(
        Method(bias=1, shift=0.25), Method(bias=0.5, shift=0), {"subjects": 2000}
    ),
    "only the threshold lowered": Scenario(UNEQUAL, replace(UNEQUAL, shift=0.8), {"subjects": 2000}),
    "gap removed at women's cost": Scenario(UNEQUAL, Method(harm_to_women=0.3), {"sexes": True}),
    "gap removed, those with no group fall to guessing": Scenario(
        UNEQUAL, Method(harm_to_ungrouped=1.1), {"ungrouped": 0.04, "subjects": 2000}
    ),
    "everyone gains, the gap stays": Scenario(UNEQUAL, replace(UNEQUAL, separation=1.7)),
}
SCENARIOS |= {
    f"folds, {name}": replace(SCENARIOS[name], kind=FoldedCohort)
    for name in (
        *(
            "no change",
            "no change, no gap, 7 groups",
            "no change, erratic seeds",
            "no change, one erratic seed",
        ),
        *("same gap, five of 7 groups move to the middle", "gap halved", "gap halved, 7 groups"),
    )
}


def coverage(method, count=SIMULATIONS):
    """How many intervals hold the value of a million subjects, and how many gaps exceed their floor."""

    def figures(seed, subjects, resamples):
        result = audit_at(Cohort(seed, subjects).train(method), 0.5, resamples=resamples).to_dict()
        age = result["attributes"]["age"]
        smallest = {f"group_{key}": value for key, value in age["groups"]["group 3"].items()}
        return result | age | smallest

    truth, counts = figures(0, 1_000_000, 0), Counter()
    for seed in range(1, count + 1):
        found = figures(seed, 750, 300)
        for name in (
            "auc",
            "group_auc",
            "group_sensitivity",
            "worst_auc",
            "es_auc",
            "eodds",
            "dpd",
            "auc_gap",
        ):
            low, high = found[f"{name}_interval"]
            # A million subjects still show a gap of a few tenths of a point between equal groups.
            true = 0 if f"{name}_floor" in found and method.bias == 0 else truth[name]
            counts[name] += low <= true <= high
        for gap in ("eodds", "dpd", "auc_gap"):
            counts[f"{gap} above floor"] += found[gap] > found[f"{gap}_floor"]["p95"]
    return counts


def only_what_is_judged():
    """The metrics that are only shown take a third of the time."""
    kept = {
        name: [metric for metric in getattr(arms, name) if metric not in arms.ONLY_SHOWN]
        for name in ("OVERALL_METRICS", "GROUP_METRICS")
    }
    return mock.patch.multiple(arms, **kept)


@only_what_is_judged()
def main():
    for name in sys.argv[1:] or SCENARIOS:
        results = SCENARIOS[name].run()
        gaps = [
            100 * np.mean([getattr(result, arm).gap for result in results])
            for arm in ("control", "candidate")
        ]
        verdicts = dict(Counter(result.verdict for result in results))
        print(f"{name}: mean gap {gaps[0]:.0f} to {gaps[1]:.0f}; {verdicts}", flush=True)
    for name, bias in [] if sys.argv[1:] else [("equal groups", 0), ("unequal groups", 1)]:
        print(f"{name}: {dict(coverage(Method(bias=bias, seed_noise=0)))}", flush=True)


if __name__ == "__main__":
    main()
