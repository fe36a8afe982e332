"""A run's folder: the one record of a run, which the report, the terminal and MLflow all read."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairray.config import FORMAT_VERSION, Job, load_job
from fairray.errors import UserError
from fairray.files import read_json, write_json, write_text


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def job_file(self) -> Path:
        return self.path / "job.yaml"

    @property
    def summary_file(self) -> Path:
        return self.path / "run.json"

    @property
    def history_file(self) -> Path:
        return self.path / "history.jsonl"

    @property
    def predictions_file(self) -> Path:
        return self.path / "predictions.parquet"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.json"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    @property
    def model_folder(self) -> Path:
        return self.path / "model"

    @property
    def checkpoint_folder(self) -> Path:
        return self.path / "checkpoints"

    def job(self) -> Job:
        return load_job(self.job_file)

    def metrics(self) -> dict[str, Any]:
        return read_json(self.metrics_file)

    def summary(self) -> dict[str, Any]:
        """Status, data counts, versions and what was selected; empty before the run begins."""
        summary = read_json(self.summary_file) if self.summary_file.exists() else {}
        if summary.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer fairray; upgrade to read it")
        return summary

    def update_summary(self, **changes: Any) -> None:
        write_json(self.summary_file, {"format_version": FORMAT_VERSION, **self.summary(), **changes})

    @property
    def finished(self) -> bool:
        return self.summary().get("status") == "finished"

    def history(self) -> list[dict[str, Any]]:
        """A record for each step and each validation, oldest first."""
        text = self.history_file.read_text(encoding="utf-8") if self.history_file.exists() else ""
        # What follows the last line break is still being written, or was cut off by a crash.
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def append_history(self, record: dict[str, Any]) -> None:
        with self.history_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps({**record, "time": time.time()}) + "\n")

    def rewind_history(self, step: int) -> None:
        """Drop the records after `step`, which a resumed run is about to repeat."""
        kept = [json.dumps(record) + "\n" for record in self.history() if record["step"] <= step]
        write_text(self.history_file, "".join(kept))
