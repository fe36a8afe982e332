"""The penalty's worst error against a converged dense float64 solution. About a minute.

    OMP_NUM_THREADS=1 python -m benchmarks.solver_accuracy [--predictions RUN/predictions.parquet]

`sqrt(epsilon)` runs from 1/100 to 10 times the scores' spread. Exits with 1 if an error exceeds 1e-3.
"""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np
import pyarrow.parquet

from fairray.objective import ConvergenceWarning, FairnessPenalty
from tests.objective import reference
from tests.objective.scores import BLURS, SHAPES, differentiate, draw

TARGET = 1e-3
Batches = dict[str, tuple[np.ndarray, np.ndarray]]


def real_batches(path: Path, attribute: str, size: int) -> Batches:
    """A seeded batch of a run's validation rows."""
    columns = ["similarity", "score", attribute]
    table = pyarrow.parquet.read_table(
        path, columns=columns, filters=[("split", "=", "validation")]
    ).drop_null()
    table = table.take(np.random.default_rng(0).permutation(len(table))[:size])
    groups = np.unique(table[attribute].to_pylist(), return_inverse=True)[1]
    return {
        f"{name} ({len(table)} rows)": (table[name].to_numpy().astype(float), groups) for name in columns[:2]
    }


def worst_errors(scores: np.ndarray, groups: np.ndarray, cost: str) -> np.ndarray:
    errors = []
    for blur in BLURS:
        epsilon = (blur * scores.std()) ** 2
        found = differentiate(FairnessPenalty(epsilon, False, cost=cost), scores, groups=groups)
        errors.append(
            list(map(reference.relative_error, found, reference.penalty(scores, groups, epsilon, cost)))
        )
    return np.max(errors, axis=0)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--predictions", type=Path, help="use a run's scores instead of simulated ones")
    parser.add_argument("--attribute", default="age", help="the column of groups in the predictions")
    parser.add_argument(
        "--size", type=int, default=512, help="rows in a batch; the reference's time is cubic"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("error", ConvergenceWarning)
    if arguments.predictions:
        batches = real_batches(arguments.predictions, arguments.attribute, arguments.size)
    else:
        batches = {shape: draw(shape, arguments.size) for shape in SHAPES}

    print("| scores | squared: value | gradient | absolute: value | gradient |\n|---|---|---|---|---|")
    is_met = True
    for name, batch in batches.items():
        errors = np.concatenate([worst_errors(*batch, cost) for cost in ("squared", "absolute")])
        print(
            f"| {name} |",
            " | ".join(f"{error:.0e}" if error else "< floor" for error in errors),
            "|",
            flush=True,
        )
        is_met = is_met and bool((errors <= TARGET).all())
    print(f"target {TARGET:g}: {'met' if is_met else 'MISSED'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
