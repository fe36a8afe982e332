"""The tables of docs/results.md, on five folds: what fairness did, and what a user gains over a plain probe.

    python -m benchmarks.results [ham10000] [odir] [fairface] [finetune] [shards] [--out runs/results]

The same command resumes. Runs are made in this process, which gives the predictions that Ray's workers give.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fairray import Comparison, Job, RunFolder, load_job, override_job
from fairray.config.schema import CONTROL
from fairray.data.dataset import Dataset
from fairray.evaluation.wording import in_points, points
from fairray.experiments.comparison import compare_runs
from fairray.experiments.folds import folds_of
from fairray.experiments.run import perform_all
from fairray.experiments.study import Study
from fairray.experiments.workspace import Workspace
from fairray.storage.folder import ARMS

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
HEADER = ("gap", "its change", "noise floor", "AUC", "its change", "lowest sensitivity", "verdict")
LINEAR = {"fairness.head": "linear"}
Runs = list[RunFolder]


def shipped(name: str, settings: dict[str, Any] | None = None) -> Job:
    """On three seeds, and with the sites of HAM10000, which not every copy of its table names."""
    sites = {"data.site": "dataset"} if name.startswith("ham10000") else {}
    return load_job(JOBS / f"{name}.yaml", {"comparison.seeds": 3} | sites | (settings or {}))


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


def folds(workspace: Workspace, jobs: dict[str, Job], out: Path) -> dict[str, Runs]:
    """Each job's runs on one seed, made in such an order that they share what they can."""
    runs = {}
    for name, given in jobs.items():
        job = override_job(given, {"comparison.seeds": 1})
        folder = RunFolder(out / "-".join("".join(filter(str.isalnum, word)) for word in name.split()))
        runs[name] = Study(folder, job, job, folds_of(job, workspace.dataset(job))).judged_runs("candidate")
    for together in zip(*runs.values(), strict=True):
        print(*runs, together[0].folder.path.name, sep="; ", file=sys.stderr, flush=True)
        perform_all([replace(run, title="") for run in together], workspace)
    return {name: [run.folder for run in own] for name, own in runs.items()}


def print_table(title: str, control: Runs, arms: dict[str, Runs]) -> None:
    """Where one side has a single seed, only the other's first is taken."""
    found = {name: compare_runs(control[: len(runs)], runs[: len(control)]) for name, runs in arms.items()}
    print(f"\n| {title} | {' | '.join(HEADER)} |\n{'|---' * (len(HEADER) + 1)}|")
    print(row("the control", next(iter(found.values())), "control"))
    print(*(row(name, comparison) for name, comparison in found.items()), sep="\n")
    for name, comparison in found.items():
        print(f"\n{name}: {comparison.headline} {comparison.reason}", flush=True)


def row(name: str, comparison: Comparison, arm: str = "candidate") -> str:
    own = getattr(comparison, arm)
    gap, auc = (in_points(comparison.change.estimate(key), True) for key in ("gap", "auc"))
    verdict, lowest = (
        f"`{comparison.verdict}`",
        min(own.groups[group].sensitivity for group in comparison.counts),
    )
    if arm == "control":
        gap = auc = verdict = ""
    cells = [points(own.gap), gap, points(own.gap_floor.mean), points(own.auc), auc, points(lowest)]
    return f"| {' | '.join([name, *cells, verdict])} |"


def plain_probes(workspace: Workspace, job: Job, out: Path) -> dict[str, Runs]:
    jobs = {
        "plain probe": override_job(job, LINEAR | CONTROL),
        "with a fair linear head": override_job(job, LINEAR),
    }
    return folds(workspace, jobs, out)


def fairclip(workspace: Workspace, data_set: str, out: Path) -> dict[str, Runs]:
    job = shipped(f"{data_set}-siglip", trained(data_set, lambda_=1, epsilon=0.01, score="pair"))
    return folds(workspace, {"FairCLIP as published": job}, out)


def frozen_tables(data_set: str, out: Path) -> None:
    job, workspace = shipped(f"{data_set}-siglip"), Workspace()
    study = Study(
        RunFolder(out / "recipe"), override_job(job, CONTROL), job, folds_of(job, workspace.dataset(job))
    )
    study.run(workspace)
    control, recipe = ([run.folder for run in study.judged_runs(arm)] for arm in ARMS)
    baselines = {
        "thresholds by group": override_job(job, {"fairness.method": "group_thresholds"}),
        "balanced rows": override_job(job, {"fairness.method": "balanced_rows", "fairness.max_loss": None}),
    }
    others = folds(workspace, baselines, out) | (published := fairclip(workspace, data_set, out))
    print_table(f"{data_set}: against lambda 0", control, {"**the recipe**": recipe} | others)
    probes = plain_probes(workspace, job, out)
    arms = {"**the recipe**": recipe, "the recipe at lambda 0": control}
    print_table(f"{data_set}: against the plain probe", probes.pop("plain probe"), arms | probes | published)


def fine_tuning_tables(out: Path) -> None:
    job, workspace = shipped("ham10000-finetune"), Workspace()
    jobs = {
        "**fine-tuned**": job,
        "fine-tuned, at lambda 1": override_job(job, {"fairness.lambda": 1}),
        "fine-tuned, at lambda 0": override_job(job, CONTROL),
    }
    arms = folds(workspace, jobs, out)
    published = fairclip(workspace, "ham10000", out)
    *fair, (_, control) = arms.items()
    print_table("ham10000: against fine-tuning at lambda 0", control, dict(fair) | published)
    probe = plain_probes(workspace, shipped("ham10000-siglip"), out)["plain probe"]
    print_table("ham10000: against the plain probe", probe, arms | published)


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
    control = folds(workspace, {"control": override_job(job, CONTROL)}, out)["control"]
    scopes: dict[str, dict[str, Any]] = {f"the global batch of {BATCH_SIZE}": {}}
    for rows in SHARD_ROWS:
        scopes[f"shards of {rows}"] = {"fairness.scope": "shard", "cluster.workers": BATCH_SIZE // rows}
    jobs = {
        f"lambda {strength}, {scope}": override_job(job, change | {"fairness.lambda": strength})
        for strength in SHARD_STRENGTHS
        for scope, change in scopes.items()
    }
    print_table("fairface, one group rare", control, folds(workspace, jobs, out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*TRAINING, "finetune", "shards"]
    parser.add_argument("tables", nargs="*", default=names, metavar="|".join(names))
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    for name in arguments.tables:
        if name == "finetune":
            fine_tuning_tables(out / "ham10000")
        elif name == "shards":
            shard_table(out / name)
        else:
            frozen_tables(name, out / name)


if __name__ == "__main__":
    main()
