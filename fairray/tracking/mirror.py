"""Copies a folder's records to MLflow. Doing it twice, or after an outage, adds only what is missing."""

import hashlib
import json
import logging
import math
import shlex
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from fairray.config import without_password
from fairray.config.environment import RUN_LINE, ray_job_id, user_name
from fairray.config.services import Tracking
from fairray.errors import UserError
from fairray.results import HistoryEntry, RunSummary
from fairray.storage.files import read_json, warn_once, write_json
from fairray.storage.folder import RunFolder
from fairray.storage.migrations import small_groups_in
from fairray.storage.watching import HistoryReader, alongside
from fairray.tracking import keys, layouts
from fairray.tracking.client import artifact_root, import_mlflow, open_client, reason_for, resolve_uri
from fairray.tracking.layouts import VIEW_TAG

STATUSES = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "failed": "FAILED",
    "interrupted": "KILLED",
    "stopped": "KILLED",
}
# Never predictions.parquet, which names images and subjects, nor the model.
ARTIFACTS = ("job.yaml", "best.yaml", "trials.csv", "events.log", "*.png")
ARTIFACTS_BY_GROUP = ("run.json", "metrics.json", "comparison.json", "monitoring.json", "*.html")
SUMMARY_METRICS = ("selected_epoch", "steps", "unconverged_steps", "seconds")
ENTRIES_A_REQUEST = 200
INTERVAL_SECONDS = 3
LAST_WAIT_SECONDS = 60
# For so long, a server that has answered before is asked again to take the end of a run.
LAST_TRIES_SECONDS = 20
logger = logging.getLogger(__name__)


class Mirror:
    """Keeps an MLflow run in step with a folder, and a child run with each run inside it."""

    def __init__(self, folder: RunFolder, uri: str, experiment: str) -> None:
        self._folder, self._uri, self._experiment = folder, uri, experiment
        self._runs: dict[RunFolder, _MirroredRun] = {}

    @cached_property
    def _client(self) -> Any:
        return open_client(self._uri)

    @cached_property
    def _experiment_id(self) -> str:
        if found := self._client.get_experiment_by_name(self._experiment):
            if VIEW_TAG not in found.tags:
                # A user may have the right to add runs, and not to change the experiment.
                with suppress(import_mlflow().MlflowException):
                    self._client.set_experiment_tag(found.experiment_id, VIEW_TAG, layouts.runs_view())
            return found.experiment_id
        tags = {"mlflow.experimentKind": "finetuning", VIEW_TAG: layouts.runs_view()}
        try:
            return self._client.create_experiment(self._experiment, artifact_root(self._uri), tags)
        except import_mlflow().MlflowException:
            # A job that started at the same moment may have made it.
            if found := self._client.get_experiment_by_name(self._experiment):
                return found.experiment_id
            raise

    def sync(self) -> None:
        parent = self._run(self._folder, None)
        parent.close_if_cut_short()
        # An inner run's totals, less those that are shown of the whole, would give a small group's.
        small = _small_groups(self._folder)
        for child in self._folder.children():
            self._run(child, parent.run_id).sync(small)
        parent.sync({})

    def _run(self, folder: RunFolder, parent_id: str | None) -> "_MirroredRun":
        if folder not in self._runs:
            self._runs[folder] = _MirroredRun(self._client, self._uri, self._experiment_id, folder, parent_id)
        return self._runs[folder]


def recorded_at(folder: RunFolder) -> dict[str, Any]:
    """The store and the run that `folder` is mirrored to, and how far; empty if it is not yet.

    A damaged file counts as none: the next sync finds the run by the folder's id, and writes it again.
    """
    try:
        return read_json(folder.tracking_file, f"`fairray runs sync {shlex.quote(str(folder))}` rebuilds it")
    except FileNotFoundError:
        return {}
    except UserError as error:
        warn_once(str(error))
        return {}


def _small_groups(folder: RunFolder) -> dict[str, list[str]]:
    smallest = folder.job().tracking.smallest_group if folder.job_file.exists() else Tracking().smallest_group
    return small_groups_in(folder.summary(), smallest)


class _MirroredRun:
    def __init__(
        self, client: Any, uri: str, experiment_id: str, folder: RunFolder, parent_id: str | None
    ) -> None:
        self._client, self._folder, self._entities = client, folder, import_mlflow().entities
        self.run_id = self._find_or_create(experiment_id, parent_id)
        self._state = recorded_at(folder)
        if self._state.get("run_id") != self.run_id:
            self._state = {"run_id": self.run_id, "sent": (-1, False), "summary": None}
        self._stored_times: dict[str, dict[int, int]] = {}
        self._remember(uri=without_password(uri))
        self._reader = HistoryReader(folder, tuple(self._state["sent"]))
        self._unsent: list[HistoryEntry] = []
        self._small: dict[str, list[str]] = {}

    def sync(self, small_around: Mapping[str, list[str]]) -> None:
        # Read before the history, so that a run is never closed with steps unsent.
        summary = self._folder.summary()
        own = _small_groups(self._folder)
        self._small = {
            name: [*own.get(name, ()), *small_around.get(name, ())] for name in {*own, *small_around}
        }
        self._send_history()
        version = hashlib.sha256(json.dumps(summary.to_dict()).encode()).hexdigest()
        if version != self._state["summary"] and self._folder.job_file.exists():
            self._send_summary(summary, None if any(small_around.values()) else self._shown(summary))
            self._remember(summary=version)

    def close_if_cut_short(self) -> None:
        """Before a backlog of steps, which may take longer than a stopped job is given."""
        if (summary := self._folder.summary()).status in ("interrupted", "failed"):
            self._client.set_tag(self.run_id, "fairray.status", summary.status)
            self._close(summary)

    def _close(self, summary: RunSummary) -> None:
        self._client.set_terminated(self.run_id, STATUSES[str(summary.status)], _ms(summary.updated))

    def _find_or_create(self, experiment_id: str, parent_id: str | None) -> str:
        """Found by the folder's own id, since the answer to an earlier request may have been lost."""
        summary = self._folder.summary()
        for run in self._client.search_runs([experiment_id], f"tags.`fairray.id` = '{summary.id}'"):
            return run.info.run_id
        tags = {"fairray.id": summary.id, "mlflow.user": user_name()}
        tags |= {"mlflow.parentRunId": parent_id} if parent_id else {}
        return self._client.create_run(experiment_id, _ms(summary.started), tags, summary.name).info.run_id

    def _send_history(self) -> None:
        self._unsent += self._reader.new_entries()
        while entries := self._unsent[:ENTRIES_A_REQUEST]:
            self._log(
                (key, value, step, entry.time)
                for entry in entries
                if not self._is_repeat(entry)
                for key, value, step in keys.history_metrics(entry, self._small)
            )
            del self._unsent[: len(entries)]
            self._remember(sent=entries[-1].position)

    def _is_repeat(self, entry: HistoryEntry) -> bool:
        """Whether a resume made this entry anew after MLflow got it. Only a lost `tracking.json` hides that.

        An entry that is sent again with the same time does no harm, and may complete one that was cut off.
        """
        if not (first := next(keys.history_metrics(entry, self._small), None)):
            return False
        key, _, step = first
        if key not in self._stored_times:
            stored = self._client.get_metric_history(self.run_id, key)
            self._stored_times[key] = {metric.step: metric.timestamp for metric in stored}
        return self._stored_times[key].get(step, _ms(entry.time)) != _ms(entry.time)

    def _send_summary(self, summary: RunSummary, shown: RunFolder | None) -> None:
        client, entities, job = self._client, self._entities, self._folder.job()
        parameters, tags = keys.settings(job)
        told = shown.summary() if shown else RunSummary(data={"rows": summary.data.get("rows")})
        described = summary.replace(description=told.description, warnings=told.warnings)
        final = dict(self._final_metrics(summary, shown)) if summary.status in ("finished", "stopped") else {}
        leading, measured = layouts.leading({"status": summary.status, **parameters, **tags, **final})
        tags |= keys.summary_tags(described, leading, measured) | {"fairray.folder": str(self._folder)}
        if summary.status == "finished" and self._folder.comparison_file.exists():
            # Also when it is empty, to replace that of an earlier verdict.
            failure = shown and shown.comparison().failure
            tags["fairray.failure"] = (failure or "")[: keys.VALUE_LENGTH]
        # MLflow refuses another wording of a parameter, which a later release may have.
        sent = client.get_run(self.run_id).data.params
        client.log_batch(
            self.run_id,
            params=[entities.Param(key, value) for key, value in parameters.items() if key not in sent],
            tags=[entities.RunTag(key, value) for key, value in tags.items()],
        )
        source = json.dumps({"uri": tags["data.manifest"]})
        dataset = entities.Dataset(
            "manifest", summary.fingerprint, "local", source, profile=json.dumps(told.data)
        )
        client.log_inputs(
            self.run_id,
            [entities.DatasetInput(dataset, [entities.InputTag("mlflow.data.context", "training")])],
        )
        if summary.status == "running":
            client.update_run(self.run_id, status="RUNNING")
            return
        if final:
            # A metric cannot be deleted, and one of an earlier split must not pass for this one's.
            final = dict.fromkeys(self._state.get("leading", ()), math.nan) | leading | final
            self._remember(leading=list(leading))
            # MLflow shows the latest value, and drops one that it already has with the same time and step.
            moment = summary.claimed or summary.started
            self._log((key, value, 0, moment) for key, value in final.items())
        paths = [path for pattern in ARTIFACTS for path in self._folder.path.glob(pattern)]
        paths += [
            path for pattern in ARTIFACTS_BY_GROUP for path in (shown.path.glob(pattern) if shown else ())
        ]
        for path in paths:
            client.log_artifact(self.run_id, str(path))
        self._close(summary)

    def _shown(self, summary: RunSummary) -> RunFolder | None:
        """The folder whose figures by group may be sent, if there is one."""
        if summary.status != "running" and self._folder.public_copy.summary_file.exists():
            return self._folder.public_copy
        return None if self._small else self._folder

    def _final_metrics(self, summary: RunSummary, shown: RunFolder | None) -> Iterable[tuple[str, float]]:
        yield from keys.numbers_in({key: getattr(summary, key) for key in SUMMARY_METRICS}, "run")
        yield from keys.numbers_in(summary.refit or summary.refits or {}, "refit")
        is_shown = bool(shown and shown.metrics_file.exists())
        if (audited := shown if shown and is_shown else self._folder).metrics_file.exists():
            for split, audit in audited.metrics().items():
                yield from keys.audit_metrics(audit, split, {} if is_shown else self._small)
        if shown and shown.comparison_file.exists():
            yield from keys.comparison_metrics(shown.comparison())
        if shown and shown.monitoring_file.exists():
            yield from keys.monitoring_metrics(shown.monitoring())

    def _log(self, values: Iterable[tuple[str, float, int, float]]) -> None:
        metrics = [self._entities.Metric(key, value, _ms(at), step) for key, value, step, at in values]
        self._client.log_batch(self.run_id, metrics)

    def _remember(self, **changes: Any) -> None:
        self._state |= changes
        write_json(self._folder.tracking_file, self._state)


def _ms(seconds: float) -> int:
    return int(seconds * 1000)


@contextmanager
def mirrored(folder: RunFolder, settings: Tracking) -> Iterator[None]:
    """Mirror a folder from another thread, so that a slow or absent server never holds up training."""
    try:
        # On this thread: two threads that import large packages at once can trip over each other.
        import_mlflow()
    except ImportError:
        logger.warning("MLflow is not installed; the records stay in %s", folder.path)
        yield
        return
    uri = resolve_uri(settings.uri, recorded_at(folder).get("uri"))
    mirror, complete = Mirror(folder, uri, settings.experiment), threading.Event()

    def keep_mirroring(over: threading.Event) -> None:
        failing, announced, deadline = False, False, None
        while True:
            deadline = deadline or (time.monotonic() + LAST_TRIES_SECONDS if over.is_set() else None)
            try:
                mirror.sync()
                failing = False
                if not announced and ray_job_id():
                    # A Ray job's metadata is fixed before the run exists, so its log holds the link.
                    logger.info(RUN_LINE.format(**recorded_at(folder)))
                announced = True
            except Exception as error:
                if not failing:
                    logger.warning(
                        "Cannot write to MLflow at %s (%s). The run goes on.",
                        without_password(uri),
                        reason_for(error),
                    )
                failing = True
            if deadline is None:
                over.wait(INTERVAL_SECONDS)
            elif failing and announced and time.monotonic() < deadline:
                time.sleep(1)
            else:
                return None if failing else complete.set()

    try:
        with alongside(keep_mirroring, LAST_WAIT_SECONDS):
            yield
    finally:
        if not complete.is_set():
            logger.warning(
                "MLflow lacks some records; send them later with: fairray runs sync %s",
                shlex.quote(str(folder)),
            )
