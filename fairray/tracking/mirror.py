"""Copies a folder's records to MLflow. Doing it twice, or after an outage, adds only what is missing."""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from fairray.config import without_password
from fairray.files import read_json, write_json
from fairray.folder import HistoryReader, RunFolder, position
from fairray.tracking import keys
from fairray.tracking.client import artifact_root, import_mlflow, open_client

STATUSES = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "failed": "FAILED",
    "interrupted": "KILLED",
    "stopped": "KILLED",
}
# Never predictions.parquet, which names images and subjects, nor the model.
ARTIFACTS = (
    "job.yaml",
    "run.json",
    "metrics.json",
    "comparison.json",
    "*.html",
    "best.yaml",
    "trials.csv",
    "events.log",
    "*.png",
)
SUMMARY_FIGURES = ("selected_epoch", "steps", "unconverged_steps", "seconds")
RECORDS_A_REQUEST = 200


class Mirror:
    """Of a folder and the runs inside it, which become its children."""

    def __init__(self, folder: RunFolder, uri: str, experiment: str) -> None:
        self._folder, self._uri, self._experiment = folder, uri, experiment
        self._runs: dict[RunFolder, _MirroredRun] = {}

    @cached_property
    def _client(self) -> Any:
        return open_client(self._uri)

    @cached_property
    def _experiment_id(self) -> str:
        if found := self._client.get_experiment_by_name(self._experiment):
            return found.experiment_id
        tags = {"mlflow.experimentKind": "finetuning"}
        try:
            return self._client.create_experiment(self._experiment, artifact_root(self._uri), tags)
        except import_mlflow().MlflowException:
            # A job that started at the same moment may have made it.
            if found := self._client.get_experiment_by_name(self._experiment):
                return found.experiment_id
            raise

    def sync(self) -> None:
        parent = self._run(self._folder, None)
        for child in self._folder.children():
            self._run(child, parent.run_id).sync()
        parent.sync()

    def _run(self, folder: RunFolder, parent_id: str | None) -> "_MirroredRun":
        if folder not in self._runs:
            self._runs[folder] = _MirroredRun(self._client, self._uri, self._experiment_id, folder, parent_id)
        return self._runs[folder]


def recorded_at(folder: RunFolder) -> dict[str, Any]:
    """The store and the run that `folder` is mirrored to, and how far; empty if it is not yet."""
    return read_json(folder.tracking_file) if folder.tracking_file.exists() else {}


class _MirroredRun:
    def __init__(
        self, client: Any, uri: str, experiment_id: str, folder: RunFolder, parent_id: str | None
    ) -> None:
        self._client, self._folder, self._entities = client, folder, import_mlflow().entities
        self.run_id = self._find_or_create(experiment_id, parent_id)
        self._state = recorded_at(folder)
        if self._state.get("run_id") != self.run_id:
            self._state = {"run_id": self.run_id, "sent": (-1, False), "summary": None}
        self._remember(uri=without_password(uri))
        self._reader = HistoryReader(folder, tuple(self._state["sent"]))
        self._unsent: list[dict[str, Any]] = []

    def sync(self) -> None:
        # Read before the history, so that a run is never closed with steps unsent.
        summary = self._folder.summary()
        self._send_history()
        version = hashlib.sha256(json.dumps(summary).encode()).hexdigest()
        if version != self._state["summary"] and self._folder.job_file.exists():
            self._send_summary(summary)
            self._remember(summary=version)

    def _find_or_create(self, experiment_id: str, parent_id: str | None) -> str:
        """Found by the folder's own id, since the answer to an earlier request may have been lost."""
        summary = self._folder.summary()
        for run in self._client.search_runs([experiment_id], f"tags.`fairray.id` = '{summary['id']}'"):
            return run.info.run_id
        tags = {"fairray.id": summary["id"]} | ({"mlflow.parentRunId": parent_id} if parent_id else {})
        return self._client.create_run(
            experiment_id, _ms(summary["started"]), tags, summary["name"]
        ).info.run_id

    def _send_history(self) -> None:
        self._unsent += self._reader.new_records()
        while records := self._unsent[:RECORDS_A_REQUEST]:
            self._log(
                (key, value, step, record["time"])
                for record in records
                for key, value, step in keys.history_figures(record)
            )
            del self._unsent[: len(records)]
            self._remember(sent=position(records[-1]))

    def _send_summary(self, summary: dict[str, Any]) -> None:
        client, entities, job = self._client, self._entities, self._folder.job()
        parameters, tags = keys.settings(job)
        tags |= keys.summary_tags(summary) | {"fairray.folder": str(self._folder)}
        client.log_batch(
            self.run_id,
            params=[entities.Param(key, value) for key, value in parameters.items()],
            tags=[entities.RunTag(key, value) for key, value in tags.items()],
        )
        source = json.dumps({"uri": tags["data.manifest"]})
        dataset = entities.Dataset(
            "manifest", summary["fingerprint"], "local", source, profile=json.dumps(summary["data"])
        )
        client.log_inputs(
            self.run_id,
            [entities.DatasetInput(dataset, [entities.InputTag("mlflow.data.context", "training")])],
        )
        if summary["status"] == "running":
            client.update_run(self.run_id, status="RUNNING")
            return
        if summary["status"] in ("finished", "stopped"):
            # MLflow shows the latest value, and drops one that it already has with the same time and step.
            time = summary.get("claimed", summary["started"])
            self._log((key, value, 0, time) for key, value in self._final_figures(summary))
        for path in (path for pattern in ARTIFACTS for path in self._folder.path.glob(pattern)):
            client.log_artifact(self.run_id, str(path))
        client.set_terminated(self.run_id, STATUSES[summary["status"]], _ms(summary["updated"]))

    def _final_figures(self, summary: dict[str, Any]) -> Iterable[tuple[str, float]]:
        yield from keys.figures({key: summary.get(key) for key in SUMMARY_FIGURES}, "run")
        if self._folder.metrics_file.exists():
            for split, audit in self._folder.metrics().items():
                yield from keys.figures(audit, split)
        if self._folder.comparison_file.exists():
            comparison = read_json(self._folder.comparison_file)
            yield from keys.figures(comparison, f"comparison/{comparison['split']}")

    def _log(self, figures: Iterable[tuple[str, float, int, float]]) -> None:
        metrics = [self._entities.Metric(key, value, _ms(time), step) for key, value, step, time in figures]
        self._client.log_batch(self.run_id, metrics)

    def _remember(self, **changes: Any) -> None:
        self._state |= changes
        write_json(self._folder.tracking_file, self._state)


def _ms(seconds: float) -> int:
    return int(seconds * 1000)
