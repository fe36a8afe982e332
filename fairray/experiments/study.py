"""A study trains each arm on each seed and compares the arms: for `study`, `demo` and the end of `tune`."""

from dataclasses import dataclass
from pathlib import Path

from fairray.config import Job, override_job
from fairray.errors import UserError
from fairray.experiments.checking import check_dataset
from fairray.experiments.comparison import compare_runs, write_comparison
from fairray.experiments.lifecycle import claimed, is_done
from fairray.experiments.run import Runner
from fairray.results import Comparison
from fairray.storage.folder import RunFolder

ARMS = ("control", "candidate")


@dataclass(frozen=True)
class StudyRun:
    arm: str
    job: Job
    folder: RunFolder


@dataclass(frozen=True)
class Study:
    """The candidate's job states the seeds and the terms of the comparison, for both arms."""

    folder: RunFolder
    control: Job
    candidate: Job

    def job_of(self, arm: str) -> Job:
        terms = {
            "comparison": self.candidate.comparison.model_dump(),
            "evaluation.test": self.candidate.evaluation.test,
        }
        return self.candidate if arm == "candidate" else override_job(self.control, terms)

    def runs(self, arm: str) -> list[StudyRun]:
        job, first = self.job_of(arm), self.candidate.train.seed
        # An untouched control is the same on every seed, unless some of its weights are drawn at random.
        fixed = (
            arm == "control" and not job.train.epochs and job.model.name and job.model.pretrained != "random"
        )
        return [
            StudyRun(arm, override_job(job, {"train.seed": seed}), self.folder.child(f"{arm}/seed-{seed}"))
            for seed in range(first, first + (1 if fixed else job.comparison.seeds))
        ]

    def run(self, runner: Runner) -> Comparison:
        """In a folder of its own. It goes on from where an earlier command stopped."""
        self._check_comparable(runner)
        dataset = runner.dataset(self.candidate, self.folder)
        is_done(self.folder, self.candidate, dataset, "study")
        # Before the claim, or a refusal would mark a finished study as failed.
        for run in self.runs("control"):
            is_done(run.folder, run.job, runner.dataset(run.job, self.folder), "run")
        with claimed(self.folder, self.candidate, dataset, "study"):
            comparison = self.train_and_compare(runner, self.folder.report_file)
            self.folder.update_summary(
                status="finished", verdict=comparison.verdict, description=comparison.reason
            )
        return self.with_places(comparison, self.folder.report_file)

    def train_and_compare(self, runner: Runner, page: Path) -> Comparison:
        """In a folder that the caller has claimed."""
        for run in (run for arm in ARMS for run in self.runs(arm)):
            title = f"{run.arm}, seed {run.job.train.seed}"
            runner.listener.say(f"The {title}")
            runner.train(run.job, run.folder, tracked=False, role=run.arm, name=f"{run.job.name} {title}")
        control, candidate = ([run.folder for run in self.runs(arm)] for arm in ARMS)
        comparison = compare_runs(
            control, candidate, "test" if self.candidate.evaluation.test else "validation"
        )
        write_comparison(comparison, control, candidate, self.folder, page)
        return comparison

    def with_places(self, comparison: Comparison, page: Path) -> Comparison:
        """The model is that of the first seed: to pick the best one would be to choose on the test split."""
        model = self.runs("candidate")[0].folder.model_folder
        return Comparison(
            comparison, report=self.folder.location_of(page), model=self.folder.location_of(model)
        )

    def _check_comparable(self, runner: Runner) -> None:
        """Find out before training what the comparison would refuse after it."""
        if self.control.evaluation.threshold != self.candidate.evaluation.threshold:
            raise UserError("the control and the candidate need the same evaluation.threshold")
        judged = []
        for job in map(self.job_of, ARMS):
            runner.launcher.check(job)
            dataset = runner.dataset(job, self.folder)
            check_dataset(job, dataset)
            columns = (dataset.splits, dataset.labels, dataset.attributes[str(job.comparison.attribute)])
            rows = (dataset.images.tolist(), dataset.digests.tolist(), dataset.subjects.tolist())
            judged.append([job.data.classes, *rows, *(column.values() for column in columns if column)])
        if judged[0] != judged[1]:
            raise UserError(
                "the control and the candidate need the same rows, images, splits, classes and groups"
            )
