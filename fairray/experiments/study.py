"""A study trains arms by folds by seeds, and compares the arms: for `study`, `demo` and the end of `tune`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median_low
from typing import Any, Literal

from fairray.config import Job, job_differences, override_job
from fairray.config.arms import OWN_ARM
from fairray.errors import UserError
from fairray.experiments.checking import check_dataset, seed_warnings
from fairray.experiments.comparison import compare_runs
from fairray.experiments.conclusion import conclude, public_comparison, write_comparisons
from fairray.experiments.folds import FINAL, Fold, final_fold
from fairray.experiments.lifecycle import claimed, is_done
from fairray.experiments.public import PublicFolder
from fairray.experiments.run import perform_all
from fairray.experiments.workspace import Run, Workspace
from fairray.results import ArmMetrics, Comparison
from fairray.storage.folder import ARMS, RunFolder, arm_folder


def arms_of(job: Job) -> dict[str, Job]:
    """The job of each of `comparison.arms`, judged on the terms of `job`."""
    jobs, fairness = {OWN_ARM: job}, job.fairness
    # Stated, since their defaults hang on each other, and an arm is to differ only in what it says.
    recipe: dict[str, Any] = {"fairness.method": fairness.method, "fairness.lambda": fairness.lambda_}
    recipe |= {"fairness.max_loss": fairness.max_loss, "train.epochs": job.train.epochs}
    for name, settings in (job.comparison.arms or {}).items():
        try:
            arm = override_job(job, recipe | settings | _terms(job))
        except UserError as error:
            raise UserError(f"comparison.arms: {name!r} cannot be trained: {error}") from None
        if twin := next((other for other, of in jobs.items() if not job_differences(of, arm)), None):
            raise UserError(
                f"comparison.arms: {name!r} trains just what {twin!r} does; change it, or remove it"
            )
        if job.comparison.gap == "recall_gap" and arm.data.text != job.data.text:
            raise UserError(
                f"comparison.arms: {name!r} cannot set data.text, by which recall judges all arms"
            )
        jobs[name] = arm
    return {name: jobs[name] for name in job.comparison.arms or {}}


def _terms(candidate: Job) -> dict[str, Any]:
    return {
        "comparison": candidate.comparison.model_dump(exclude={"arms"}),
        "requirements": candidate.requirements.model_dump(),
        "evaluation.test": candidate.evaluation.test,
        "data.case_mix": candidate.data.case_mix and candidate.data.case_mix.model_dump(),
        "data.validation": candidate.data.validation,
        "data.site": candidate.data.site,
    }


@dataclass(frozen=True)
class Study:
    """The candidate's job states the seeds and the terms of the comparison, for every arm."""

    folder: RunFolder
    control: Job
    candidate: Job
    folds: Sequence[Fold] = ()
    arms: Mapping[str, Job] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*ARMS, *self.arms]

    def job_of(self, arm: str) -> Job:
        if arm == "control":
            return override_job(self.control, _terms(self.candidate))
        job = self.arms.get(arm, self.candidate)
        return override_job(job, {"comparison.arms": None}) if job.comparison.arms else job

    def judged_runs(self, arm: str) -> list[Run]:
        job, first = self.job_of(arm), self.candidate.train.seed
        # An untouched control is the same on every seed, unless some of its weights are drawn at random.
        fixed = arm == "control" and not job.learns and not job.model.has_random_weights
        seeds = range(first, first + (1 if fixed else job.comparison.seeds))
        folds: list[Fold | None] = [*self.folds] or [None]
        return [self._run(arm, seed, fold) for seed in seeds for fold in folds]

    def final_run(self, arm: str) -> Run:
        """On the first seed: to pick the best one would be to choose on the test rows."""
        return self._run(arm, self.candidate.train.seed, final_fold(self.candidate) if self.folds else None)

    def all_judged_runs(self) -> list[Run]:
        """By seed and fold, so that runs which share a stage follow each other."""
        return sorted(
            (run for arm in self.names for run in self.judged_runs(arm)),
            key=lambda run: (run.job.train.seed, run.folder.path.name),
        )

    def handed_over(self, arm: str, figures: ArmMetrics) -> Run:
        """The final run of a study with folds, which has no test rows and so stands on theirs.

        Its head has the median of their strengths: chosen anew, it could be one that most refused.
        """
        run, strengths = self.final_run(arm), defaultdict(list)
        for judged in self.judged_runs(arm) if run.job.fairness.max_loss is not None else ():
            for finding, refit in judged.folder.summary().each_refit.items():
                strengths[finding].append(refit.strength)
        middle = {finding: median_low(kept) for finding, kept in strengths.items()}
        return replace(run, strengths=middle, details={**run.details, "study": figures})

    def run(self, workspace: Workspace) -> Comparison:
        """In a folder of its own. It goes on from where an earlier command stopped."""
        dataset = workspace.dataset(self.candidate, rehearsed=not self.folder.finished)
        is_done(self.folder, self.candidate, dataset, "study")
        # Before the claim, or a refusal would mark a finished study as failed.
        self.check(workspace)
        with claimed(self.folder, self.candidate, dataset, "study"):
            comparison = self.train_and_compare(workspace, self.folder.report_file)
            conclude(self.folder, comparison)
        return self.with_places(comparison, self.folder.report_file)

    def check(self, workspace: Workspace) -> None:
        """Find out before training what a later run, or the comparison, would refuse after it."""
        if self.control.evaluation.threshold != self.candidate.evaluation.threshold:
            raise UserError("the control and the candidate need the same evaluation.threshold")
        self._check_none_dropped()
        judged = {}
        for arm in self.names:
            workspace.executor.check(job := self.job_of(arm))
            dataset = workspace.dataset(job, rehearsed=not self.folder.finished)
            columns = (
                dataset.splits,
                dataset.labels,
                dataset.attributes[job.comparison.first_attribute],
                *dataset.findings.values(),
            )
            rows = (dataset.images.tolist(), dataset.digests.tolist(), dataset.subjects.tolist())
            judged[arm] = [job.data.classes, *rows, *(column.values() for column in columns if column)]
            judged[arm].append(job.data.split_seed if self.folds else None)
            for run in [*self.judged_runs(arm), self.final_run(arm)]:
                if arm in self.arms and run.folder.job_file.exists():
                    _check_unchanged(arm, run)
                is_done(run.folder, run.job, dataset := workspace.dataset(run.job), "run")
                if run.job.train.seed == self.candidate.train.seed:
                    check_dataset(run.job, dataset)
        if odd := [arm for arm in self.names if judged[arm] != judged["control"]]:
            raise UserError(
                f"the control and the {_title(odd[0])} need the same rows, images, splits, classes and groups"
            )
        workspace.warn(seed_warnings(self.candidate))

    def train_and_compare(self, workspace: Workspace, page: Path) -> Comparison:
        """In a folder that the caller has claimed."""
        perform_all(self.all_judged_runs(), workspace)
        runs = {arm: [run.folder for run in self.judged_runs(arm)] for arm in self.names}
        control, split = (
            runs["control"],
            "test" if self.folds or self.candidate.evaluation.test else "validation",
        )
        found = {
            arm: compare_runs(control, runs[arm], split, len(runs) - 1, workspace.executor)
            for arm in self.names[1:]
        }
        if self.folds:
            # These go into the models' cards.
            public = PublicFolder.of(self.folder, runs["candidate"])
            shown = {
                arm: public_comparison(public, of, control, runs[arm], workspace.executor)
                for arm, of in found.items()
            }
            figures = {"control": shown["candidate"].control} | {
                arm: of.candidate for arm, of in shown.items()
            }
            perform_all([self.handed_over(arm, figures[arm]) for arm in self.names], workspace)
        found = {arm: own.replace(model_rows=self._describe_model(arm)) for arm, own in found.items()}
        for arm, job in self.arms.items():
            settings = {key: own for key, (_, own) in job_differences(self.candidate, job).items()}
            found[arm] = found[arm].replace(
                candidate=found[arm].candidate.replace(name=arm), settings=settings
            )
        return write_comparisons(found, runs, self.folder, page, workspace.executor)

    def with_places(self, comparison: Comparison, page: Path, arm: str = "candidate") -> Comparison:
        model = self.final_run(arm).folder.model_folder
        placed = comparison.replace(
            report=self.folder.location_of(page), model=self.folder.location_of(model)
        )
        if arms := comparison.arms:
            arms = {
                name: self.with_places(own, self.folder.arm_report_file(name), name)
                for name, own in arms.items()
            }
            placed = placed.replace(arms=arms)
        return placed

    def _check_none_dropped(self) -> None:
        """Or the arms that lost could be hidden, and the intervals of the rest would narrow."""
        if dropped := [arm for arm in self.folder.summary().arms or {} if arm not in self.arms]:
            raise UserError(
                f"{self.folder} has judged the arm {dropped[0]!r}, which counts among its comparisons; "
                "keep it in comparison.arms, or choose another folder with --out"
            )

    def _run(self, arm: str, seed: int, fold: Fold | None) -> Run:
        settings, folder = {"train.seed": seed}, arm_folder(arm)
        place, title = f"{folder}/seed-{seed}", f"{_title(arm)}, seed {seed}"
        final = fold is not None and fold.name == FINAL
        if fold:
            settings |= fold.settings | (fold.searched if arm == "candidate" else {})
            place, title = f"{FINAL}/{folder}" if final else f"{place}-{fold.name}", f"{title}, {fold.name}"
        job = override_job(self.job_of(arm), settings)
        details = {"role": arm, "name": f"{job.name} {title}"}
        details |= {"role": "arm", "arm": arm} if arm in self.arms else {}
        last_stage: Literal["score", "export"] = "score" if fold and not final else "export"
        return Run(job, self.folder.child(place), title, last_stage, tracked=False, details=details)

    def _describe_model(self, arm: str) -> str:
        run = self.final_run(arm)
        summary = run.folder.summary()
        train, validation = (summary.data["splits"][split]["rows"] for split in ("train", "validation"))
        origin = "It learnt from the rows that judged the folds' models, so it has no test rows of its own. "
        rows = f"Its last layer was fitted on {train + validation:,} rows."
        if any(refit.has_stand_ins for refit in summary.each_refit.values()):
            rows += f" {train:,} of them trained its towers; its predictions.parquet lists the others."
        elif run.job.train.epochs or not run.job.refits:
            choices = "epoch and last layer" if run.job.refits else "epoch and decision rule"
            rows = (
                f"{train:,} rows trained it, and {validation:,} others, listed in its predictions.parquet, "
                f"chose its {choices}."
            )
        return f"The model to hand over is the {run.title}. {origin * bool(self.folds)}{rows}"


def _title(arm: str) -> str:
    return arm if arm in ARMS else f'arm "{arm}"'


def _check_unchanged(arm: str, run: Run) -> None:
    for key, (before, now) in job_differences(run.folder.job(), run.job).items():
        raise UserError(
            f"the arm {arm!r} was begun with {key} {before!r}, not {now!r}; "
            "add the new settings as an arm of another name, or choose another folder with --out"
        )
