"""How often a study with several arms calls any of them improved, with and without the allowance.

OMP_NUM_THREADS=1 python -m tests.evaluation.arm_calibration

Each count is of 200 studies of five arms on one split. `levelled up` counts as improved.
"""

from collections import Counter

from fairray.evaluation.verdict import GOOD
from tests.evaluation.calibration import SCENARIOS, SIMULATIONS
from tests.evaluation.simulation import compare_at_half

ARMS = 5
MIDDLE = "same gap, five of 7 groups move to the middle"
# With their numbers of seeds.
UNCHANGED = (("no change, one seed", 1), ("no change, erratic seeds", 3), (MIDDLE, 3), (MIDDLE, 5))


def studies(name, seeds, count, arms):
    """Each is a control, and so many arms of one kind."""
    scenario = SCENARIOS[name]
    for cohort in (scenario.kind(20_000 + seed, **scenario.cohort) for seed in range(count)):
        methods = [scenario.control, *[scenario.candidate] * arms]
        yield [[cohort.train(method) for _ in range(seeds)] for method in methods]


def improved(control, arm, comparisons):
    return compare_at_half(control, arm, comparisons=comparisons).verdict in GOOD


def any_improved(name, seeds, count=SIMULATIONS):
    """Studies with such an arm. The allowance only takes verdicts away, as `one_arm` shows."""
    found = Counter(alone=0, allowed=0)
    for control, *arms in studies(name, seeds, count, ARMS):
        passed = [arm for arm in arms if improved(control, arm, 1)]
        found.update(alone=bool(passed), allowed=any(improved(control, arm, ARMS) for arm in passed))
    return found


def one_arm(name, seeds, count=SIMULATIONS):
    """Studies by whether an arm is improved alone, and as one of several."""
    return Counter(
        (improved(control, arm, 1), improved(control, arm, ARMS))
        for control, arm in studies(name, seeds, count, 1)
    )


if __name__ == "__main__":
    for name, seeds in UNCHANGED:
        print(f"{name}, {seeds} seeds: {dict(any_improved(name, seeds))}", flush=True)
    for seeds in (3, 5):
        print(
            f"gap halved, {seeds} seeds, (alone, allowed): {dict(one_arm('gap halved', seeds))}", flush=True
        )
