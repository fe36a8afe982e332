"""Time and memory of the penalty, with GeomLoss and POT in the same run. About two minutes.

    OMP_NUM_THREADS=1 python -m benchmarks.solver_speed

Three groups, scores 0.3 +- 0.03, epsilon 1e-4, value and gradient. Exits with 1 if a target is missed.
"""

import resource
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import ot
import psutil
import torch
from geomloss import SamplesLoss

from fairray.objective import FairnessPenalty
from fairray.objective.penalty import Cases
from tests.objective import reference
from tests.objective.scores import draw, findings

EPSILON = 1e-4
SPEEDUP_TARGETS = {32: 3, 256: 20, 1024: 20, 4096: 200}
Answer = tuple[float, np.ndarray]
Task = Callable[[], Answer]


def ours(scores: np.ndarray, groups: np.ndarray, **options: str) -> Task:
    return through_torch(
        partial(FairnessPenalty(EPSILON, False, **options), groups=torch.tensor(groups)), scores
    )


def geomloss_default(scores: np.ndarray, groups: np.ndarray) -> Task:
    distance, masks = SamplesLoss(blur=EPSILON**0.5), [torch.tensor(groups == code) for code in range(3)]
    return through_torch(lambda x: sum(distance(x[:, None], x[mask, None]) for mask in masks), scores)


def through_torch(loss: Callable, scores: np.ndarray) -> Task:
    tensor = torch.tensor(scores, dtype=torch.float32, requires_grad=True)

    def task() -> Answer:
        value = loss(tensor)
        return value.item(), torch.autograd.grad(value, tensor)[0].numpy()

    return task


def plain_pot(scores: np.ndarray, groups: np.ndarray, steps: int) -> Answer:
    """POT's fastest Sinkhorn, with the batch's self term solved once and no autograd."""
    everyone = np.arange(len(scores))
    members = [everyone[groups == code] for code in range(3)]
    terms = [(everyone, rows, 1.0) for rows in members] + [(rows, rows, -0.5) for rows in members]
    value, gradient = 0.0, np.zeros(len(scores))
    for first, second, factor in [*terms, (everyone, everyone, -1.5)]:
        p, q, moves = ot.unif(len(first)), ot.unif(len(second)), scores[first, None] - scores[second]
        plan, log = ot.sinkhorn(p, q, moves**2 / 2, EPSILON, numItermax=steps, log=True, warn=False)
        value += factor * EPSILON * (p @ np.log(log["u"] / p) + q @ np.log(log["v"] / q))
        plan *= factor * moves
        gradient[first] += plan.sum(axis=1)
        gradient[second] -= plan.sum(axis=0)
    return value, gradient


def milliseconds(*tasks: Callable[[], object], rounds: int = 7) -> list[float]:
    """The median processor time of each task. They take turns, so that a busy machine slows them alike."""
    times: list[list[float]] = [[] for _ in tasks]
    for _ in range(rounds):
        for task, record in zip(tasks, times, strict=True):
            start, calls = time.process_time(), 0
            while (elapsed := time.process_time() - start) < 0.1:
                task()
                calls += 1
            record.append(1e3 * elapsed / calls)
    return [float(np.median(record)) for record in times]


def error(found: Answer, expected: Answer) -> float:
    return max(map(reference.relative_error, found, expected))


def batch(size: int) -> tuple[np.ndarray, np.ndarray]:
    scores, groups = draw("normal", size)
    return scores.astype(np.float32).astype(np.float64), groups


def report(text: str, is_met: bool) -> bool:
    print(f"{text}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def memory(cost: str) -> bool:
    task, baseline = ours(*batch(65_536), cost=cost), psutil.Process().memory_info().rss
    task()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    megabytes = (peak - baseline) / 1e6
    return report(f"{cost} cost, 65,536: peak {megabytes:.0f} MB above baseline; target 300", megabytes < 300)


def growth(cost: str) -> bool:
    small, large = milliseconds(ours(*batch(4096), cost=cost), ours(*batch(65_536), cost=cost))
    text = f"{cost} cost: {small:.1f} ms at 4,096, {large:.1f} ms at 65,536, {large / small:.1f} times"
    return report(f"{text}; target 30", large <= 30 * small)


def against_geomloss(size: int) -> bool:
    scores, groups = batch(size)
    expected, tasks = (
        reference.penalty(scores, groups, EPSILON),
        (ours(scores, groups), geomloss_default(scores, groups)),
    )
    errors = [reference.relative_error(task()[1], expected[1]) for task in tasks]
    fast, slow = milliseconds(*tasks, rounds=7 if size < 4096 else 3)
    return report(
        f"{size:,}: {fast:.2f} ms (gradient error {errors[0]:.0e}), "
        f"GeomLoss {slow:.1f} ms ({errors[1]:.0%}), {slow / fast:.1f} times; target {SPEEDUP_TARGETS[size]}",
        slow >= SPEEDUP_TARGETS[size] * fast,
    )


def against_pot() -> bool:
    """POT gets the fewest steps that bring it within 1e-3, which asks less of it than we deliver."""
    scores, groups = batch(1024)
    expected, steps = reference.penalty(scores, groups, EPSILON), 10
    while error(plain_pot(scores, groups, steps), expected) > 1e-3:
        steps = int(steps * 1.3)
    tasks = ours(scores, groups), partial(plain_pot, scores, groups, steps)
    (fast, slow), errors = milliseconds(*tasks), [error(task(), expected) for task in tasks]
    return report(
        f"1,024: {fast:.2f} ms (error {errors[0]:.0e}), "
        f"POT with {steps} steps {slow:.0f} ms ({errors[1]:.0e}), {slow / fast:.0f} times; target 1",
        fast < slow,
    )


def findings_against_one() -> bool:
    penalty, (scores, cases) = FairnessPenalty(), findings(14, 256)
    each = [
        partial(
            penalty.solve_cases, scores[[k]], Cases(cases.groups[[k]], cases.labels[[k]], cases.masses[[k]])
        )
        for k in range(len(scores))
    ]
    together, apart = milliseconds(
        partial(penalty.solve_cases, scores, cases), lambda: [one() for one in each]
    )
    one = apart / len(each)
    text = f"14 findings by 7 groups, 256: {together:.1f} ms, one {one:.1f} ms, {together / one:.1f} times"
    return report(f"{text}; target 4", together < 4 * one)


def in_training() -> None:
    print("Standardised scores, 4 groups within 2 labels; ms at 64, 256 and 3,000 rows")
    settings: list[dict] = [{"epsilon": epsilon} for epsilon in (1e-3, 1e-2, 1.0)]
    settings += [{"cost": "absolute"}, {"solver": "pot"}]
    settings += [{"distance": name} for name in ("wasserstein", "kl", "mmd_gaussian", "mmd_laplacian")]
    for options in settings:
        random, tasks = np.random.default_rng(0), []
        for size in (64, 256) if "solver" in options else (64, 256, 3000):
            codes = {"groups": random.integers(4, size=size), "labels": random.integers(2, size=size)}
            tasks.append(
                through_torch(partial(FairnessPenalty(**options), **codes), random.normal(size=size))
            )
        print(
            f"  {options}:", ", ".join(f"{value:.1f}" for value in milliseconds(*tasks, rounds=3)), flush=True
        )


def main() -> int:
    torch.set_num_threads(1)
    warnings.filterwarnings("error", message=".*solve did not converge")
    # Memory comes first, because a process's peak never falls.
    results = [check(cost) for check in (memory, growth) for cost in ("squared", "absolute")]
    results += [against_geomloss(size) for size in SPEEDUP_TARGETS] + [against_pot()]
    results.append(findings_against_one())
    in_training()
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
