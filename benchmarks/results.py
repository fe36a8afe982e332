"""The tables of docs/results.md: the recipe and its baselines against one control, on five folds.

    python -m benchmarks.results [odir] [fairface] [ham10000] [shards] [--out runs/results]

The same command resumes. Runs are made in this process, which gives the predictions that Ray's workers give.
A study that `fairray study JOB --out OUT/NAME/recipe` has finished is not made again.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fairray import Comparison, Job, RunFolder, load_job, override_job, study
from fairray.config.schema import CONTROL
from fairray.data.dataset import Dataset
from fairray.evaluation.wording import in_points, points
from fairray.experiments.comparison import compare_runs
from fairray.experiments.folds import folds_of
from fairray.experiments.run import perform_all
from fairray.experiments.study import Study
from fairray.experiments.workspace import Workspace

JOBS = Path(__file__).parents[1] / "jobs"
# What trained each data set's text projection best, on validation.
TRAINING = {
    "odir": {"train.epochs": 20, "train.learning_rate": 1e-3},
    "fairface": {"train.epochs": 10, "train.learning_rate": 3e-4},
    "ham10000": {"train.epochs": 20, "train.learning_rate": 1e-3},
}
BATCH_SIZE, SHARD_ROWS = 512, (128, 32, 8)
RARE_GROUP, RARE_SHARE = "Black", 0.02
SHARD_STRENGTHS = (10, 40)
HEADER = ("EOdds", "its floor", "change", "excess removed", "AUC", "change", "balanced accuracy's change")


def trained(data_set: str, **fairness: Any) -> dict[str, Any]:
    """The settings that train the text projection, with no refit."""
    penalty = {f"fairness.{key.rstrip('_')}": value for key, value in fairness.items()}
    towers = {"model.train_image": "none", "model.train_text": "projection", "train.batch_size": BATCH_SIZE}
    return {
        "fairness.method": "training",
        "fairness.max_loss": None,
        **towers,
        **TRAINING[data_set],
        **penalty,
    }


def baselines(data_set: str) -> dict[str, dict[str, Any]]:
    by_group, unlimited = {"fairness.method": "group_thresholds"}, {"fairness.max_loss": None}
    return {
        "thresholds by group": by_group,
        "the recipe, at any price": unlimited,
        "thresholds by group, at any price": by_group | unlimited,
        "balanced rows": {"fairness.method": "balanced_rows"} | unlimited,
        "FairCLIP as published": trained(data_set, lambda_=1, epsilon=0.01, score="pair"),
        "the label loss, no refit": trained(data_set, lambda_=0) | {"train.label_loss": 20},
    }


def folds(workspace: Workspace, job: Job, out: Path, name: str, seeds: int = 1) -> list[RunFolder]:
    print(name, file=sys.stderr, flush=True)
    job = override_job(job, {"comparison.seeds": seeds})
    folder = RunFolder(out / "-".join("".join(filter(str.isalnum, word)) for word in name.split()))
    runs = Study(folder, job, job, folds_of(job, workspace.dataset(job))).judged_runs("candidate")
    perform_all([replace(run, title="") for run in runs], workspace)
    return [run.folder for run in runs]


def row(name: str, comparison: Comparison, arm: str = "candidate") -> str:
    own, control, change = getattr(comparison, arm), comparison.control, comparison.change
    excess, before = (of.gap - of.gap_floor.mean for of in (own, control))
    gap, auc, accuracy = (
        in_points(change.estimate(key), True) for key in ("gap", "auc", "balanced_accuracy")
    )
    removed, verdict = f"{1 - excess / before:.0%}", f"`{comparison.verdict}`"
    if arm == "control":
        gap = auc = accuracy = removed = verdict = ""
    cells = [name, points(own.gap), points(own.gap_floor.mean), gap, removed, points(own.auc), auc, accuracy]
    return f"| {' | '.join([*cells, verdict])} |"


def print_header(title: str) -> None:
    print(f"\n| {title} | {' | '.join(HEADER)} | verdict |\n{'|---' * (len(HEADER) + 2)}|")


def data_set_table(data_set: str, out: Path) -> None:
    job, workspace = load_job(JOBS / f"{data_set}-siglip.yaml"), Workspace()
    recipe = study(job, out / "recipe", local=True)
    control = [RunFolder(path) for path in sorted(out.glob("recipe/control/seed-0-fold-*"))]
    print_header(data_set)
    print(row("control", recipe, "control"), row("**the recipe**", recipe), sep="\n")
    for name, settings in baselines(data_set).items():
        print(
            row(name, compare_runs(control, folds(workspace, override_job(job, settings), out, name))),
            flush=True,
        )
    print(f"\n{recipe.reason}")


class WithRareGroup(Workspace):
    """One group is rare among the training rows. The rows that judge keep all of it."""

    def dataset(self, job: Job, *, rehearsed: bool = False) -> Dataset:
        dataset = super().dataset(job, rehearsed=rehearsed)
        groups, train = dataset.attributes["race"], dataset.rows_of("train")
        members = train[groups.codes[train] == groups.names.index(RARE_GROUP)]
        kept = round(RARE_SHARE / (1 - RARE_SHARE) * (len(train) - len(members)))
        return dataset.without(np.isin(np.arange(len(dataset)), members[kept:]), "made rare")


def shard_table(out: Path) -> None:
    settings = trained("fairface", score="decision", given_label=True, epsilon=1, warmup_fraction=0.5)
    settings |= {"train.label_loss": 20, "evaluation.select": "last"}
    job, workspace = load_job(JOBS / "fairface-siglip.yaml", settings), WithRareGroup()
    control = folds(workspace, override_job(job, CONTROL), out, "control")
    scopes: dict[str, dict[str, Any]] = {f"the global batch of {BATCH_SIZE}": {}}
    for rows in SHARD_ROWS:
        scopes[f"shards of {rows}"] = {"fairness.scope": "shard", "cluster.workers": BATCH_SIZE // rows}
    comparisons = {}
    for strength in SHARD_STRENGTHS:
        for scope, change in scopes.items():
            name, penalised = (
                f"lambda {strength}, {scope}",
                override_job(job, change | {"fairness.lambda": strength}),
            )
            comparisons[name] = compare_runs(control, folds(workspace, penalised, out, name))
    print_header("fairface, one group rare")
    print(row("control", next(iter(comparisons.values())), "control"))
    print(*(row(name, comparison) for name, comparison in comparisons.items()), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tables", nargs="*", default=[*TRAINING, "shards"], metavar="|".join([*TRAINING, "shards"])
    )
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    arguments = parser.parse_args()
    for name in arguments.tables:
        out = arguments.out.absolute() / name
        shard_table(out) if name == "shards" else data_set_table(name, out)


if __name__ == "__main__":
    main()
