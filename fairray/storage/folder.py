"""A run's folder: the one record of a run, which the report, the terminal and MLflow all read.

- `job.yaml` is the resolved job.
- `run.json` has the status, the data's counts and fingerprint, versions, the selected epoch and threshold,
  and warnings. Under `refit`, or by finding under `refits`, is each strength that was tried.
- `metrics.json` has an audit of each split.
- `predictions.parquet` has a row for each validation and test image: `row`, `image`, `subject`, `split`,
  `label`, `score`, the `decision` at this run's threshold, `unfamiliar`, the untouched model's
  `initial_score`, `probe_score`, `similarity`, `rank`, `case_mix` and each attribute. With three classes or
  more each score has a column for each class, and with findings there are `label_NAME` and `score_NAME`.
  After a refit, validation's scores come from heads that never saw those subjects, so they differ from the
  exported model's.
- `history.jsonl` has a line for each step and validation, and `events.log` for each start, resume and lost
  worker.
- `report.html` is the page for a reader, `model/` the model, and `checkpoints/` what a run resumes from.
- `seen_images.npy` and `seen_sketches.npy` recognise the images that shaped the model, so that `evaluate`
  can refuse them. They would tell anyone whether an image was used, so they stay out of `model/`.
- `ray.log` is Ray's output, and `private/` holds `mistakes.html` and what was withheld from Ray jobs' logs.
- `public/` has the figures and pages without groups that are too small to show, if there are any. MLflow
  gets these.
- `tracking.json` says which MLflow run this is, and how much of it has been sent.

A study holds `comparison.json`, `control/seed-N/` and `candidate/seed-N/`. With folds these are
`seed-N-fold-K/`, which have no report or model, and `final/` has the models. Further arms add `arm-NAME/` and
`comparison-NAME.html`. A search adds `trials/NNN/`, `trials.csv`, `best.yaml` and `comparison.html`.
`adapt` writes a study of one seed, and `monitor` writes `monitoring.json` and its `report.html`.
"""

import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import BaseFileLock, FileLock

from fairray.config import Job, dump_job
from fairray.config.arms import plain_name
from fairray.errors import UserError
from fairray.results import Audit, Comparison, HistoryEntry, Monitoring, Result, RunSummary, Status
from fairray.storage.files import (
    PARTIAL,
    REWRITE,
    damaged,
    private_folder,
    read_json,
    remove,
    warn_once,
    write_json,
    write_text,
)
from fairray.storage.history import entries_in, unbroken_until
from fairray.storage.migrations import (
    SUMMARY_FORMAT,
    current_comparison,
    current_summary,
    refuse_newer,
    stored_job,
)

if TYPE_CHECKING:
    import pandas as pd

SUMMARY_NAME = "run.json"
SEEN_IMAGES_FILE, SEEN_SKETCHES_FILE = "seen_images.npy", "seen_sketches.npy"
# The folders in which a search or a study keeps its runs, as patterns.
RUN_SUBFOLDERS = ("candidate", "control", "arm-*", "final", "trials")
# What was withheld from the logs of Ray jobs, even of those that were refused before their run began.
PRIVATE_FOLDER = "private"
ARMS = ("control", "candidate")
# A job file that is cut short is mostly still valid YAML, so one with the first line must have the last.
JOB_START, JOB_END = "# The resolved job, down to the line that says so.\n", "# End of the job.\n"


@dataclass(frozen=True)
class _Entry:
    """An attribute of a `RunFolder` that is the path of this name in it."""

    name: str

    def __get__(self, folder: "RunFolder | None", owner: type) -> Path:
        return folder.path / self.name if folder else Path(self.name)


@dataclass(frozen=True)
class RunFolder:
    """A run's files. With a `uri`, the run is kept there, and `path` is this machine's copy."""

    path: Path
    uri: str | None = field(default=None, compare=False)

    job_file = _Entry("job.yaml")
    summary_file = _Entry(SUMMARY_NAME)
    history_file = _Entry("history.jsonl")
    events_file = _Entry("events.log")
    predictions_file = _Entry("predictions.parquet")
    metrics_file = _Entry("metrics.json")
    report_file = _Entry("report.html")
    comparison_file = _Entry("comparison.json")
    # The candidate's report, where the folder's own is about trials or several arms.
    comparison_report_file = _Entry("comparison.html")
    monitoring_file = _Entry("monitoring.json")
    # It shows patients' images, so it lies where nothing is sent or exported from.
    mistakes_file = _Entry(f"{PRIVATE_FOLDER}/mistakes.html")
    best_job_file = _Entry("best.yaml")
    trials_file = _Entry("trials.csv")
    ray_log = _Entry("ray.log")
    tracking_file = _Entry("tracking.json")
    model_folder = _Entry("model")
    checkpoint_folder = _Entry("checkpoints")

    def __str__(self) -> str:
        return self.uri or str(self.path)

    def location_of(self, path: Path) -> str:
        """Where a user finds one of this folder's files."""
        return f"{self.uri}/{path.relative_to(self.path).as_posix()}" if self.uri else str(path)

    def child(self, name: str | Path) -> "RunFolder":
        return RunFolder(self.path / name, self.uri and self.location_of(self.path / name))

    @property
    def public_copy(self) -> "RunFolder":
        return self.child("public")

    def shown_rows(self, rows: "pd.DataFrame") -> "pd.DataFrame":
        """Of predictions.parquet, what a reader of this folder gets."""
        return rows

    def arm_report_file(self, arm: str) -> Path:
        return self.path / f"comparison-{plain_name(arm)}.html"

    def job(self) -> Job:
        text = self.job_file.read_text(encoding="utf-8", errors="replace") if self.job_file.is_file() else ""
        if "\0" in text or (text.startswith(JOB_START) and JOB_END.strip() not in text):
            raise damaged(self.job_file)
        return _parsed_job(self.job_file, text).model_copy(deep=True)

    def write_job(self, job: Job) -> None:
        write_text(self.job_file, JOB_START + dump_job(job) + JOB_END)

    def metrics(self) -> dict[str, Audit]:
        """The audit of each split."""
        return {split: Audit(**audit) for split, audit in read_json(self.metrics_file, REWRITE).items()}

    def comparison(self) -> Comparison:
        """The comparison of a study, of a search with a winner, or of an evaluation of one of those."""
        return Comparison(**current_comparison(read_json(self.comparison_file, REWRITE)))

    def monitoring(self) -> Monitoring:
        return Monitoring(**read_json(self.monitoring_file, REWRITE))

    def seed(self) -> int:
        """The seed that the model was trained with, even if this folder only evaluates it."""
        return origin.seed if (origin := self.summary().origin) else self.job().train.seed

    def summary(self) -> RunSummary:
        """Status, data counts, versions and what was selected; empty before the run begins."""
        if not self.summary_file.exists():
            return RunSummary()
        try:
            summary = read_json(self.summary_file)
            stored_format = int(summary["format_version"])
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self} is not a fairray folder, or its {SUMMARY_NAME} is damaged") from None
        refuse_newer(stored_format, SUMMARY_FORMAT, self)
        return RunSummary(**current_summary(summary))

    def update_summary(self, **changes: Any) -> None:
        summary = {
            "format_version": SUMMARY_FORMAT,
            **self.summary().to_dict(),
            **changes,
            "updated": time.time(),
        }
        write_json(self.summary_file, summary)

    def close_abandoned(self, status: Status = "interrupted") -> None:
        """Give `status` to runs that still say `running`. Only the holder of the lock knows they are dead."""
        for folder in (*self.children(), self):
            if folder.summary().status == "running":
                folder.update_summary(status=status)

    @property
    def finished(self) -> bool:
        return self.summary().status == "finished"

    def history(self) -> list[HistoryEntry]:
        """An entry for each step and each validation, oldest first."""
        if not self.history_file.exists():
            return []
        # Read first: a run that ends meanwhile has more steps than were read.
        summary = self.summary()
        with self.history_file.open("rb") as file:
            entries = list(entries_in(file))
        if summary.steps and (whole := unbroken_until(entries)) < (summary.steps, True):
            warn_once(self.history_warning(whole[0]))
        return entries

    def history_warning(self, step: int) -> str:
        return (
            f"{self.location_of(self.history_file)} is damaged and lacks records from step {step:,} on, "
            "so the training curves are incomplete."
        )

    def append_history(self, record: dict[str, Any]) -> None:
        with self.history_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps({**record, "time": time.time()}, default=Result.to_dict) + "\n")

    def note(self, event: str) -> None:
        """Keep a line on a start or a lost worker; the command that follows the run shows it."""
        with self.events_file.open("a", encoding="utf-8") as file:
            file.write(f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {' '.join(event.split())}\n")

    def events(self) -> list[str]:
        text = self.events_file.read_text("utf-8", "replace") if self.events_file.exists() else ""
        return [line.partition(" ")[2] for line in text.split("\n")[:-1]]

    def rewind_history(self, step: int) -> None:
        """Drop the entries after `step`, which a resumed run is about to repeat."""
        kept = [json.dumps(entry.to_dict()) + "\n" for entry in self.history() if entry.step <= step]
        write_text(self.history_file, "".join(kept))

    def remove_partial_files(self) -> None:
        """Remove what killed writes left here and in the runs inside. Only the lock's holder may."""
        for place in ("", "checkpoints/", *(f"{name}/**/" for name in RUN_SUBFOLDERS)):
            for path in list(self.path.glob(f"{place}{PARTIAL}*")):
                remove(path)

    def is_empty(self) -> bool:
        entries = [*self.path.glob("[!.]*"), *self.path.glob(f"{PRIVATE_FOLDER}/[!.]*")]
        ours = [self.path / PRIVATE_FOLDER, *self.path.glob(f"{PRIVATE_FOLDER}/*.log")]
        return not self.path.is_file() and set(entries) <= set(ours)

    def children(self) -> list["RunFolder"]:
        """The runs of a search or a study."""
        summaries = (
            file for name in RUN_SUBFOLDERS for file in sorted(self.path.glob(f"{name}/*/{SUMMARY_NAME}"))
        )
        return [self.child(file.parent.relative_to(self.path)) for file in summaries]

    def handed_over(self) -> "RunFolder":
        """The run whose model a study, a search or an adaptation hands over; any other folder itself."""
        if (kind := self.summary().kind) not in ("study", "search", "comparison"):
            return self
        if not (self.finished and self.comparison_file.exists()):
            raise UserError(
                f"{self} has no verdict, and so no model to hand over; finish it, or give one run"
            )
        comparison = self.comparison()
        # The first seed: to pick the best one would be to choose on the test rows.
        places = "final/candidate", f"candidate/seed-{min(comparison.candidate.seeds)}"
        if not (run := next((of for of in map(self.child, places) if of.model_folder.is_dir()), None)):
            raise UserError(f"{self} holds a {kind} with no model of its own; give the model's run or study")
        if comparison.failure:
            warn_once(comparison.failure)
        # An adaptation is not made to narrow a gap, which is what a verdict asks.
        if comparison.verdict in ("levelled down", "worse") and not run.summary().adapted_on:
            warn_once(f"The study's verdict on this model was: {comparison.verdict}.")
        return run

    def own_files(self) -> Iterator[Path]:
        """This folder's files, without those of the runs inside, locks and unfinished writes."""
        for entry in self.path.glob("[!.]*"):
            if not _holds_runs(entry.name):
                yield from filter(Path.is_file, entry.rglob("[!.]*") if entry.is_dir() else [entry])

    def lock(self) -> BaseFileLock:
        """Held by the command that writes here; the system frees it when that process dies.

        Taking it for a new run closes the folder to other accounts, since it will hold patients' rows.
        """
        if not self.summary_file.exists():
            private_folder(self.path)
        return FileLock(self.path / ".lock", timeout=0)


@lru_cache(maxsize=512)
def _parsed_job(path: Path, text: str) -> Job:
    """A comparison asks for each run's job many times. `text` tells when the file has changed."""
    return stored_job(path)


def arm_folder(arm: str) -> str:
    return arm if arm in ARMS else f"arm-{plain_name(arm)}"


def _holds_runs(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in RUN_SUBFOLDERS)


def by_seed(runs: Iterable[RunFolder]) -> dict[int, list[RunFolder]]:
    """An arm's runs: for each seed, those of its folds, in an order that is the same in every arm."""
    seeds: dict[int, list[RunFolder]] = {}
    for run in sorted(
        runs, key=lambda run: run.job().data.model_dump_json(include={"hold_out", "inner_hold_out"})
    ):
        seeds.setdefault(run.seed(), []).append(run)
    return dict(sorted(seeds.items()))


def run_of(name: str) -> str:
    """The run to which a file in a folder belongs, as the start of its name: `trials/003/`, or nothing."""
    parts = name.split("/")
    return f"{parts[0]}/{parts[1]}/" if _holds_runs(parts[0]) and len(parts) > 2 else ""
