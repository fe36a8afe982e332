"""Time and memory of a whole audit, beside fairlearn's bootstrap on the same table.

    OMP_NUM_THREADS=1 python benchmarks/bootstrap.py

fairlearn's cost per resample is measured on a few resamples and scaled up; `--fairlearn-resamples 1000`
runs them all. It computes four metrics per group. The audit computes more, and also noise floors and
distances.
"""

import argparse
import resource
import sys
import time

import numpy as np

from fairray.data.groups import Groups
from fairray.evaluation.auditing import audit
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.rules import Threshold
from fairray.evaluation.tasks import Binary

SHARES = (0.08, 0.15, 0.27, 0.5)
THRESHOLD = 0.5


def simulate(rows: int) -> Predictions:
    """Every row is a subject of its own: the dearest case for the audit, and fairlearn's only one."""
    random = np.random.default_rng(0)
    labels, codes = random.integers(2, size=rows), random.choice(len(SHARES), rows, p=SHARES)
    scores = 1 / (1 + np.exp(0.8 - labels - 0.1 * codes - random.normal(size=rows)))
    groups = Groups(codes, [f"group {code}" for code in range(len(SHARES))])
    return Predictions(
        labels=labels,
        scores=scores,
        task=Binary(["no", "yes"]),
        rule=Threshold(THRESHOLD),
        attributes={"a": groups},
        subjects=np.arange(rows),
    )


def time_fairlearn(predictions: Predictions, resamples: int) -> tuple[float, float]:
    """Seconds for the estimates alone, and for each resample."""
    from fairlearn.metrics import MetricFrame, false_positive_rate, selection_rate, true_positive_rate
    from sklearn.metrics import roc_auc_score

    metrics = {
        "auc": roc_auc_score,
        "sensitivity": lambda labels, scores: true_positive_rate(labels, scores > THRESHOLD),
        "false_positive_rate": lambda labels, scores: false_positive_rate(labels, scores > THRESHOLD),
        "selection_rate": lambda labels, scores: selection_rate(labels, scores > THRESHOLD),
    }
    seconds = []
    for options in {}, {"n_boot": resamples, "ci_quantiles": [0.025, 0.975], "random_state": 0}:
        start = time.perf_counter()
        MetricFrame(
            metrics=metrics,
            y_true=predictions.labels,
            y_pred=predictions.scores,
            sensitive_features=predictions.attributes["a"].codes,
            **options,
        )
        seconds.append(time.perf_counter() - start)
    return seconds[0], (seconds[1] - seconds[0]) / resamples


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e6 / 1024
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--resamples", type=int, default=1000)
    parser.add_argument("--fairlearn-resamples", type=int, default=50)
    arguments = parser.parse_args()
    predictions, small = simulate(arguments.rows), simulate(1000)

    start = time.perf_counter()
    audit(small, resamples=10)
    imports, loaded = time.perf_counter() - start, peak_megabytes()
    start = time.perf_counter()
    audit(predictions, resamples=arguments.resamples)
    ours, peak = time.perf_counter() - start, peak_megabytes()
    start = time.perf_counter()
    for _ in range(100):
        audit(small, resamples=0)
    quick = (time.perf_counter() - start) / 100
    estimates, each = time_fairlearn(predictions, arguments.fairlearn_resamples)
    theirs = estimates + each * arguments.resamples

    print(f"{arguments.rows:,} rows, {len(SHARES)} groups, {arguments.resamples:,} resamples")
    print(f"audit      {ours:7.1f} s, after {imports:.1f} s of imports")
    print(f"fairlearn  {theirs:7.1f} s, scaled from {arguments.fairlearn_resamples} resamples")
    print(f"ratio      {theirs / ours:7.1f}")
    print(f"peak memory of the process {peak:.0f} MB, of which {loaded:.0f} MB before the audit")
    print(f"estimates alone, 1,000 rows: {quick * 1000:.1f} ms")


if __name__ == "__main__":
    main()
