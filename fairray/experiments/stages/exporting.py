"""Stage 6: write the model, check that it gives the scores that were judged, and write the report."""

from typing import Any

import numpy as np
import torch

from fairray.config import Job
from fairray.config.towers import Model
from fairray.data.dataset import Dataset
from fairray.data.images.store import ImageStore
from fairray.errors import RunError
from fairray.evaluation.head import Head
from fairray.evaluation.predictions import Predictions
from fairray.experiments.origin import describe_origin
from fairray.experiments.public import PublicFolder
from fairray.experiments.stages.preparation import Prepared, load_model
from fairray.experiments.stages.scoring import Scores
from fairray.experiments.stages.training import Trained
from fairray.experiments.workspace import Workspace
from fairray.model.trainable import export_model
from fairray.model.usage import read_usage, scores_alike, seen_by
from fairray.report.card import write_model_card
from fairray.report.pages import write_run_report
from fairray.serving.classifier import TOLERANCE, Classifier
from fairray.storage.files import atomically, write_json
from fairray.storage.folder import SEEN_IMAGES_FILE, SEEN_SKETCHES_FILE, RunFolder
from fairray.tracking.models import describe_for_mlflow

CHECKED_ROWS = 16


def export(
    run: RunFolder, prepared: Prepared, trained: Trained, scores: Scores, workspace: Workspace
) -> None:
    with workspace.one_at_a_time:
        _write_seen_images(run, prepared)
        public = PublicFolder.of(run)
        _write_model(public, prepared, trained, scores)
        write_run_report(run)
        if run.summary().small_groups and public.has_figures:
            write_json(run.public_copy.metrics_file, public.metrics())
            write_run_report(public, run.public_copy.report_file)
            write_json(run.public_copy.summary_file, public.summary().replace(status="finished"))


def _write_seen_images(run: RunFolder, prepared: Prepared) -> None:
    """With those that shaped the model which this one began from."""
    job, dataset = prepared.job, prepared.dataset
    has_learnt = job.learns or run.summary().adapted_on
    rows = dataset.rows_of("train", "validation") if has_learnt else np.empty(0, int)
    seen = {
        SEEN_IMAGES_FILE: np.concatenate([dataset.digests[rows], dataset.pictures[rows]]),
        SEEN_SKETCHES_FILE: dataset.sketches[rows],
    }
    for name, found in seen.items():
        earlier = seen_by(job.model, name)
        with atomically(run.path / name, private=True) as scratch:
            np.save(
                scratch, np.unique(found if earlier is None else np.concatenate([found, earlier]), axis=0)
            )


def _write_model(run: PublicFolder, prepared: Prepared, trained: Trained, scores: Scores) -> None:
    job, dataset, judged, head = prepared.job, prepared.dataset, scores.served, scores.head
    # Loaded again, since other runs share the prepared one, and saving merges LoRA's adapters.
    model = load_model(job, run)
    if weights := trained.weights():
        model.encoder.load_trainable(weights)
    usage: dict[str, Any] = {"prompts": job.data.class_prompts, "positive": job.data.positive}
    usage |= judged.task.stored() | judged.rule.stored()
    usage |= {"decoding": job.data.decoding.model_dump(mode="json"), "origin": describe_origin(run)}
    usage |= head.stored() if head else {}
    usage |= scores.familiarity.stored() if scores.familiarity else {}
    is_adapted = run.summary().adapted_on
    if reference := scores.reference or (None if is_adapted else _unchanged_reference(job, usage)):
        usage["reference"] = reference
    with atomically(run.model_folder) as folder:
        export_model(model, folder, usage)
        reloaded = Classifier(Model(name=f"local-dir:{folder}"))
        difference = _difference(reloaded, head, judged, dataset.take(scores.rows))
        if not difference <= TOLERANCE:
            raise RunError(
                f"the exported model's scores differ from the run's by {difference:.2g}, so it is "
                "withheld. The checkpoints and predictions are kept; please report this with the job."
            )
        write_model_card(run, folder, reloaded, difference)
        if job.data.classes:
            describe_for_mlflow(folder, reloaded.columns, by_group=bool(reloaded.attribute))


def _unchanged_reference(job: Job, usage: dict[str, Any]) -> Any:
    """That of a model which was only scored, if it still decides as it did."""
    before = read_usage(job.model)
    is_same = scores_alike(before, job.data) if before and not job.learns else False
    is_same &= all(before.get(key) == usage[key] for key in ("classes", "threshold"))
    return before.get("reference") if is_same else None


def _difference(reloaded: Classifier, head: Head | None, judged: Predictions, rows: Dataset) -> float:
    """The largest, between what was judged and what the reloaded model gives on the original files."""
    checked = np.linspace(0, len(rows) - 1, min(CHECKED_ROWS, len(rows))).astype(int)
    sample = rows.take(checked)
    store = ImageStore(sample.store.location, reloaded.decoding)
    images = reloaded.read_images(list(map(store.load, sample.images, sample.digests)))
    texts = reloaded.embed_texts(list(sample.texts))
    similarity = torch.linalg.vecdot(images[:, : texts.shape[1]], texts).numpy()
    assert judged.similarity is not None
    differences = [similarity - judged.similarity[checked]]
    if judged.scores is not None:
        groups = head.shifted_groups(sample.attributes) if head else None
        scores = judged.task.from_probabilities(reloaded.probabilities(images, groups))
        differences.append((scores - judged.scores[checked]).ravel())
    return float(np.abs(np.concatenate(differences)).max())
