"""Writes a run's `model/`, and shows that it gives the scores that were judged."""

import numpy as np
import torch

from fairray.config.training import Model
from fairray.data.images import ImageStore
from fairray.errors import RunError
from fairray.files import atomically
from fairray.model.export import export_model
from fairray.model.trainable import TrainableModel
from fairray.report import write_model_card
from fairray.run.worker import Outcome, Plan
from fairray.serving.classifier import Classifier
from fairray.tracking.models import describe_for_mlflow

CHECKED_ROWS = 16
TOLERANCE = 1e-3


def hand_over(plan: Plan, model: TrainableModel, outcome: Outcome, threshold: float | None) -> None:
    """`model` holds the selected weights."""
    data = plan.job.data
    usage = {
        "prompts": data.prompts,
        "positive": data.positive,
        "threshold": threshold,
        "decoding": data.decoding.model_dump(mode="json"),
    }
    shaped_by = plan.dataset.rows_of("train", "validation") if outcome.progress.step else np.empty(0, int)
    seen = np.concatenate([plan.dataset.digests[shaped_by], plan.dataset.pictures[shaped_by]])
    with atomically(plan.folder.model_folder) as folder:
        export_model(model, folder, usage, seen, plan.job.model)
        reloaded = Classifier(Model(name=f"local-dir:{folder}"))
        difference = _difference(reloaded, plan, outcome)
        if not difference <= TOLERANCE:
            raise RunError(
                f"the exported model's scores differ from the run's by {difference:.2g}, so it is withheld. "
                "The checkpoints and predictions are kept; please report this with the job file."
            )
        write_model_card(plan.folder, folder, difference, model.backend.loading_example())
        if data.classes:
            describe_for_mlflow(folder, reloaded.score_columns)


def _difference(reloaded: Classifier, plan: Plan, outcome: Outcome) -> float:
    """The largest, between the run's figures and those of the reloaded model on the original files."""
    split = next(iter(outcome.initial))
    judged, rows = outcome.selected[split].predictions, plan.dataset.rows_of(split)
    checked = np.linspace(0, len(rows) - 1, min(CHECKED_ROWS, len(rows))).astype(int)
    sample = plan.dataset.take(rows[checked])
    store = ImageStore(sample.store.location, reloaded.decoding)
    images = reloaded.embed_images(list(map(store.load, sample.images, sample.digests)))
    similarity = torch.linalg.vecdot(images, reloaded.embed_texts(list(sample.texts))).numpy()
    assert judged.similarity is not None
    differences = [similarity - judged.similarity[checked]]
    if judged.scores is not None:
        scores = reloaded.probabilities(images)
        differences.append(((scores if judged.multiclass else scores[:, 1]) - judged.scores[checked]).ravel())
    return float(np.abs(np.concatenate(differences)).max())
