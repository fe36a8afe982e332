"""Scores finished models on a job's data, as at another site: one model, or both arms of a study."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fairray.config import Job, dump_job, override_job
from fairray.config.data import SPLITS
from fairray.config.fields import has_target
from fairray.config.schema import CONTROL
from fairray.data.dataset import Dataset
from fairray.data.groups import Groups
from fairray.errors import UserError
from fairray.evaluation.tasks import task_of
from fairray.experiments.checking import check_dataset, without_seen
from fairray.experiments.comparison import compare_runs
from fairray.experiments.conclusion import conclude, write_comparisons
from fairray.experiments.folds import FINAL
from fairray.experiments.lifecycle import claimed, is_done
from fairray.experiments.origin import origin_of
from fairray.experiments.run import perform
from fairray.experiments.workspace import Run, Workspace
from fairray.model.usage import model_settings, read_usage, scores_alike, weights_fingerprint
from fairray.results import Metrics, Origin
from fairray.storage.folder import ARMS, RunFolder


@dataclass(frozen=True)
class ExternalTest:
    """A finished model and the rows to score it on. `job` names both, and `origin` is how it was made."""

    job: Job
    dataset: Dataset
    origin: Origin | None
    # Whether its head is first fitted again, on the validation rows.
    adapts: bool = False

    @classmethod
    def prepared(cls, model: str, given: Job, workspace: Workspace, *, all_rows: bool) -> "ExternalTest":
        # In a run's folder, these are what mark a model that was only scored.
        scored = {"train.epochs": 0, "fairness.method": "training", "fairness.max_loss": None}
        scored |= CONTROL
        job = override_job(given, {"model": model_settings(model), **scored})
        usage, origin = read_usage(job.model), origin_of(job.model)
        if origin:
            job = override_job(
                job, {f"fairness.{key}": origin.fairness[key] for key in ("lambda", "epsilon")}
            )
        if "decoding" in usage and "decoding" not in given.data.model_fields_set:
            job = override_job(job, {"data.decoding": usage["decoding"]})
        stated = job.evaluation.threshold
        # The model's threshold was fitted for this target. To fit it again here would test another rule.
        own_target = origin and has_target(stated) and stated == origin.fixed_threshold
        if scores_alike(usage, job.data) and (stated is None or own_target):
            job = override_job(job, {"evaluation.threshold": _own_threshold(usage, job)})
        same_classes = set(usage.get("prompts", {})) == set(job.data.class_prompts)
        if origin and not (same_classes and usage.get("judged", []) == list(task_of(job).judged)):
            # Its metrics are those of another task.
            origin = origin.replace(metrics=Metrics())
        dataset = workspace.dataset(job, rehearsed=True)
        if all_rows:
            if task_of(job).fits_rule(job.evaluation.threshold):
                raise UserError(
                    "with --all-rows no threshold can be chosen on validation; give the job the model's own "
                    "prompts, or set evaluation.threshold to a number"
                )
            job = override_job(job, {"evaluation.test": True, "evaluation.probe": False})
            dataset = replace(dataset, splits=Groups(np.full(len(dataset), SPLITS.index("test")), SPLITS))
            dataset = without_seen(job, dataset)
        return cls(job, dataset, origin)

    def identity(self) -> str:
        return f"{dump_job(self.job)} {self.dataset.fingerprint()} {weights_fingerprint(self.job.model)}"

    def run(self, folder: RunFolder, **details: object) -> Run:
        details |= {"origin": self.origin}
        details |= {"adapted_on": len(self.dataset.rows_of("validation"))} if self.adapts else {}
        return Run(self.job, folder, details=details, dataset=self.dataset, adapts=self.adapts)


def _own_threshold(usage: dict[str, Any], job: Job) -> Any:
    """The model's, on the score of the class that the job takes as positive."""
    threshold = usage.get("threshold")
    return (
        1 - threshold
        if isinstance(threshold, float) and usage["positive"] != job.data.positive
        else threshold
    )


def folder_name(evaluations: list[ExternalTest], kind: str = "evaluation") -> str:
    identity = hashlib.sha256(" ".join(each.identity() for each in evaluations).encode())
    return f"{evaluations[0].job.name}-{kind}-{identity.hexdigest()[:8]}"


def study_models(study: RunFolder) -> dict[str, RunFolder]:
    """The runs with a model that a study or search compared, by `ARM/seed-N`. With folds, the final two."""
    if not (study.finished and study.comparison_file.exists()):
        raise UserError(f"{study} has no verdict, and so no two arms to score; finish it, or give one run")
    if study.job().comparison.folds:
        runs = [(arm, study.child(f"{FINAL}/{arm}")) for arm in ARMS]
    else:
        seeds = {arm: getattr(study.comparison(), arm).seeds for arm in ARMS}
        runs = [(arm, study.child(f"{arm}/seed-{seed}")) for arm in ARMS for seed in seeds[arm]]
    return {f"{arm}/seed-{run.seed()}": run for arm, run in runs}


def evaluate_arms(
    evaluations: dict[str, ExternalTest],
    workspace: Workspace,
    folder: RunFolder,
    model_rows: str | None = None,
) -> RunFolder:
    *_, last = evaluations.values()
    is_done(folder, last.job, last.dataset, "comparison")
    for each in evaluations.values():
        check_dataset(each.job, each.dataset)
    with claimed(folder, last.job, last.dataset, "comparison"):
        arms: dict[str, list[RunFolder]] = {arm: [] for arm in ARMS}
        for place, each in evaluations.items():
            arm, title = place.partition("/")[0], place.replace("/seed-", ", seed ")
            workspace.listener.say(f"The {title}")
            run = each.run(folder.child(place), role=arm, name=f"{each.job.name} {title}")
            run = replace(run, last_stage="export" if each.adapts else "score", tracked=False)
            arms[arm].append(perform(run, workspace))
        split = "test" if last.job.evaluation.test else "validation"
        comparison = compare_runs(arms["control"], arms["candidate"], split, executor=workspace.executor)
        comparison = comparison.replace(report=folder.location_of(folder.report_file))
        comparison = comparison.replace(model_rows=model_rows) if model_rows else comparison
        write_comparisons({"candidate": comparison}, arms, folder, folder.report_file, workspace.executor)
        conclude(folder, comparison)
    return folder
