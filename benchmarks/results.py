"""The tables of docs/results.md: every baseline and variant against plain fine-tuning, on five seeds.

    python -m benchmarks.results [odir] [fairface] [--split validation] [--out runs/results]

The same command resumes. Runs are made in this process, which gives the predictions that Ray's workers give.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from fairray import Job, RunFolder, load_job, override_job
from fairray.evaluation.wording import in_points, points
from fairray.experiments.comparison import compare_runs
from fairray.experiments.run import Launcher, Runner

JOBS = Path(__file__).parents[1] / "jobs"
PLAIN_AND_FAIR = {"odir": ("odir", "odir-fair"), "fairface": ("fairface-plain", "fairface")}
SEEDS = range(5)
SHARD_ROWS = 32
PLAIN, OWN_CONTROL, SHIPPED = "plain fine-tuning", "shipped job at lambda 0 (label loss)", "**shipped job**"
Record = dict[str, Any]


def variants(data_set: str) -> dict[str, Job]:
    """Each differs in what its name says from plain fine-tuning or from the shipped job, and is not tuned."""
    plain_name, fair_name = PLAIN_AND_FAIR[data_set]
    plain, fair = (
        load_job(JOBS / f"{plain_name}.yaml", ["fairness.lambda=0"]),
        load_job(JOBS / f"{fair_name}.yaml"),
    )
    shards = f"cluster.workers={fair.train.batch_size // SHARD_ROWS}"
    changes = {
        PLAIN: (plain,),
        OWN_CONTROL: (fair, "fairness.lambda=0"),
        SHIPPED: (fair,),
        "untouched model": (plain, "train.epochs=0"),
        "balanced sampling": (plain, "train.sampling=balanced"),
        "GroupDRO": (plain, "train.group_dro=0.01"),
        "FairCLIP, pair scores, lambda 1": (plain, "fairness.lambda=1"),
        "FairCLIP, raw pair scores, lambda 100": (
            *(plain, "fairness.lambda=100", "fairness.epsilon=1e-3", "fairness.standardize=false"),
        ),
        f"shipped job on shards of {SHARD_ROWS}": (fair, "fairness.scope=shard", shards),
        "shipped job without the label loss": (fair, "train.label_loss=0"),
        "shipped job without `given_label`": (fair, "fairness.given_label=false"),
        "shipped job on pair scores": (fair, "fairness.score=pair"),
    }
    return {name: override_job(job, settings) for name, (job, *settings) in changes.items()}


def train(runner: Runner, name: str, job: Job, out: Path, split: str) -> list[RunFolder]:
    print(name, file=sys.stderr, flush=True)
    stem = "-".join("".join(filter(str.isalnum, word)) for word in name.split())
    return [
        runner.train(
            override_job(job, {"train.seed": seed, "evaluation.test": split == "test"}),
            RunFolder(out / stem / f"seed-{seed}"),
            tracked=False,
        )
        for seed in SEEDS
    ]


def row(name: str, arm: Record, comparison: Record | None = None) -> str:
    floor = arm.get("gap_floor") or {}
    cells = [name, in_points(arm.estimate("auc")), points(arm["worst_auc"]), in_points(arm.estimate("gap"))]
    cells.append(f"{points(floor.get('mean'))} / {points(floor.get('p95'))}")
    changes = [
        in_points(comparison.change.estimate(key), True) if comparison else ""
        for key in ("auc", "worst_auc", "gap")
    ]
    return f"| {' | '.join([*cells, *changes, comparison['verdict'] if comparison else ''])} |"


def table(data_set: str, out: Path, split: str) -> None:
    runner = Runner(Launcher(), brief=True)
    runs = {name: train(runner, name, job, out / data_set, split) for name, job in variants(data_set).items()}
    against_plain = {name: compare_runs(runs[PLAIN], runs[name], split) for name in runs if name != PLAIN}
    header = [
        "AUC",
        "worst group",
        "EOdds",
        "its floor",
        "AUC change",
        "worst group's change",
        "EOdds change",
    ]
    print(f"\n| {data_set}, {split} split | {' | '.join(header)} | verdict |\n{'|---' * 9}|")
    print(row(PLAIN, against_plain[SHIPPED]["control"]))
    for name, comparison in against_plain.items():
        print(row(name, comparison["candidate"], comparison))
    own = compare_runs(runs[OWN_CONTROL], runs[SHIPPED], split)
    print(row(f"{SHIPPED}, against itself at lambda 0", own["candidate"], own))
    print(
        f"\nAgainst plain: {against_plain[SHIPPED]['reason']}\n\nAgainst itself at lambda 0: {own['reason']}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=list(PLAIN_AND_FAIR), metavar="odir|fairface")
    parser.add_argument("--split", choices=("test", "validation"), default="test")
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    arguments = parser.parse_args()
    for data_set in arguments.data_sets:
        table(data_set, arguments.out.absolute(), arguments.split)


if __name__ == "__main__":
    main()
