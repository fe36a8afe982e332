"""The tables of docs/results.md, on five folds: what fairness did, and what a user gains over a plain probe.

    python -m benchmarks.results [ham10000] [odir] [fairface] [sites] [penalty] [shards] [--out runs/results]

The same command resumes. Runs are made in this process, which gives the predictions that Ray's workers give.
"""

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fairray import Audit, Comparison, Job, RunFolder, load_job, override_job
from fairray.config.schema import CONTROL
from fairray.data.dataset import Dataset
from fairray.evaluation.auditing import audit
from fairray.evaluation.tasks import task_of
from fairray.evaluation.wording import in_points, points
from fairray.experiments import stages
from fairray.experiments.comparison import compare_runs
from fairray.experiments.folds import folds_of
from fairray.experiments.run import perform_all
from fairray.experiments.study import Study
from fairray.experiments.workspace import Run, Workspace
from fairray.training.embedded import decided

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
PUBLISHED, GENTLE = "FairCLIP as published", 1
# The larger batch has the rate times about the square root of eight.
IN_TRAINING: dict[str, dict[str, Any]] = {
    "none": {},
    "lambda 1, batch 64": {"fairness.training_lambda": GENTLE, "fairness.warmup_fraction": 0.3},
    "lambda 8, batch 64": {"fairness.training_lambda": 8, "fairness.warmup_fraction": 0.3},
    "lambda 3, batch 512": {
        "fairness.training_lambda": 3,
        "fairness.warmup_fraction": 0.3,
        "train.batch_size": 512,
        "train.learning_rate": 3e-4,
    },
}
SITE_FIGURES = {"AUC": "auc", "sensitivity": "sensitivity", "specificity": "specificity", "gap": "eodds"}
Runs = list[RunFolder]


def shipped(name: str, settings: dict[str, Any] | None = None) -> Job:
    """With the sites of HAM10000, which not every copy of its table names."""
    sites = {"data.site": "dataset"} if name.startswith("ham10000") else {}
    return load_job(JOBS / f"{name}.yaml", sites | (settings or {}))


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


def as_published(data_set: str, settings: dict[str, Any] | None = None) -> Job:
    penalty = trained(data_set, lambda_=1, epsilon=0.01, score="pair")
    return shipped(f"{data_set}-siglip", penalty | (settings or {}))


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


def print_table(against: str, control: Runs, arms: dict[str, Runs]) -> None:
    found = {name: compare_runs(control, runs) for name, runs in arms.items()}
    print(f"\n| against {against} | {' | '.join(HEADER)} |\n{'|---' * (len(HEADER) + 1)}|")
    print(row(against, next(iter(found.values())), "control"))
    print(*(row(name, comparison) for name, comparison in found.items()), sep="\n")
    for name, comparison in found.items():
        print(f"\n{name}: {comparison.headline} {comparison.reason}", flush=True)
        for site, within in (comparison.sites or {}).items():
            print(f"- AUC within {site}: {points(within.control.auc)} to {points(within.candidate.auc)}")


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


def recipe_tables(data_set: str, out: Path) -> None:
    job, frozen, workspace = shipped(f"{data_set}-finetune"), shipped(f"{data_set}-siglip"), Workspace()
    heads = {
        "**the recipe**": {},
        "lambda 0": CONTROL,
        f"lambda {GENTLE}": {"fairness.lambda": GENTLE},
        "thresholds by group": {"fairness.method": "group_thresholds"},
        "balanced rows": {"fairness.method": "balanced_rows"},
    }
    tuned = folds(workspace, {name: override_job(job, keys) for name, keys in heads.items()}, out / "tuned")
    others = {
        "plain probe": override_job(frozen, LINEAR | CONTROL),
        "frozen at lambda 0": override_job(frozen, CONTROL),
        "frozen, choosing its lambda": frozen,
        "frozen, at the recipe's lambda": override_job(frozen, {"fairness": job.fairness.model_dump()}),
        PUBLISHED: as_published(data_set),
    }
    rest, control = folds(workspace, others, out), tuned.pop("lambda 0")
    print_table("lambda 0", control, tuned | {PUBLISHED: rest[PUBLISHED]})
    probe, arms = rest.pop("plain probe"), {"**the recipe**": tuned["**the recipe**"], "lambda 0": control}
    print_table("the plain probe", probe, arms | rest)


def site_table(out: Path) -> None:
    """Each site is judged alone, by a model that never saw it."""
    by_site, workspace = {"comparison.folds": "site"}, Workspace()
    job, frozen = (shipped(f"ham10000-{name}", by_site) for name in ("finetune", "siglip"))
    jobs = {
        "plain probe": override_job(frozen, LINEAR | CONTROL),
        "lambda 0": override_job(job, CONTROL),
        "**the recipe**": job,
        "frozen, at the recipe's lambda": override_job(
            frozen, {"fairness": job.fairness.model_dump(), "data.validation": job.data.validation}
        ),
        PUBLISHED: as_published("ham10000", by_site),
    }
    runs = folds(workspace, jobs, out)
    controls = ("lambda 0", "plain probe")
    header = ("site left out", "model", *SITE_FIGURES, *(f"against {name}" for name in controls))
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for at_site in (dict(zip(runs, of, strict=True)) for of in zip(*runs.values(), strict=True)):
        for name, run in at_site.items():
            cells = [points(run.metrics()["test"].metric(key, "age")) for key in SITE_FIGURES.values()]
            for control in controls:
                judged = name not in (control, "plain probe")
                cells.append(f"`{compare_runs([at_site[control]], [run]).verdict}`" if judged else "")
            print(f"| {run.job().data.hold_out.site} | {name} | {' | '.join(cells)} |")


def penalty_table(out: Path) -> None:
    """The penalty in training, in the head, and in both, on validation rows alone."""
    one_split, workspace = {"comparison.folds": None, "evaluation.test": False}, Workspace()
    job = shipped("ham10000-finetune", one_split)

    def finished(own: Job, name: str) -> Run:
        perform_all([run := Run(own, RunFolder(out / name), last_stage="score", tracked=False)], workspace)
        return run

    in_head = (0, GENTLE, job.fairness.lambda_)
    titles = " | ".join(f"head at {strength:g}" for strength in in_head)
    print(f"\n| the penalty in training | no head | {titles} |\n{'|---' * (len(in_head) + 2)}|")
    for number, (name, settings) in enumerate(IN_TRAINING.items()):
        runs = [
            finished(override_job(job, settings | {"fairness.lambda": strength}), f"{number}-{strength}")
            for strength in in_head
        ]
        audits = [tower_alone(runs[0], workspace), *(run.folder.metrics()["validation"] for run in runs)]
        print(f"| {name} | {' | '.join(map(auc_and_gaps, audits))} |", flush=True)
    published = finished(as_published("ham10000", one_split), "published").folder.metrics()["validation"]
    print(f"| {PUBLISHED} | {auc_and_gaps(published)} |{' |' * len(in_head)}")


def tower_alone(run: Run, workspace: Workspace) -> Audit:
    """A finished run's validation rows by the scores that it trained on, without its head."""
    prepared = stages.prepare(run.job, workspace.rows_of(run), workspace, run.folder)
    embedded = stages.embed(prepared, stages.train(run, prepared, workspace, workspace.listener), workspace)
    rows = prepared.dataset.rows_of("validation")
    scored = embedded.selected.zero_shot(task_of(run.job), prepared.dataset, rows)
    return audit(decided(run.job, {"validation": scored})["validation"], resamples=0)


def auc_and_gaps(figures: Audit) -> str:
    """The gap in sensitivity is far noisier than that in specificity, and would hide it."""
    groups = figures.attributes["age"].groups.values()
    spreads = (np.ptp([getattr(of, rate) for of in groups]) for rate in ("sensitivity", "specificity"))
    return ", ".join(map(points, (figures.auc, *spreads)))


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
    print_table("the control", control, folds(workspace, jobs, out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    others = {"sites": site_table, "penalty": penalty_table, "shards": shard_table}
    names = [*TRAINING, *others]
    parser.add_argument("tables", nargs="*", default=names, metavar="|".join(names))
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    for name in arguments.tables:
        print(f"\n## {name}")
        others.get(name, partial(recipe_tables, name))(out / name)


if __name__ == "__main__":
    main()
