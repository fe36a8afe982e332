"""Zero-shot scores and retrieval ranks for rows of the dataset."""

from dataclasses import dataclass

import numpy as np
import torch

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.evaluation import Predictions, choose_threshold
from fairray.training.embedding import Embedder
from fairray.training.inputs import Inputs

RANK_ROWS = 1024


@dataclass(frozen=True)
class Scored:
    predictions: Predictions
    image_embeddings: np.ndarray


def score_split(embedder: Embedder, dataset: Dataset, inputs: Inputs, split: str) -> Scored:
    """Every worker must call this, and each gets the whole split."""
    rows = dataset.rows_of(split)
    text_ids, own_text = np.unique(inputs.text_ids[rows], return_inverse=True)
    images, texts, classes = embedder.embed_rows(rows, text_ids)
    scores = None
    if dataset.labels:
        probabilities = (embedder.encoder.log_scale.exp().item() * images @ classes.T).softmax(dim=1).numpy()
        scores = probabilities[:, 1] if len(classes) == 2 else probabilities
    similarities, ranks = [], []
    for chunk, own in zip(images.split(RANK_ROWS), torch.from_numpy(own_text).split(RANK_ROWS), strict=True):
        to_every_text = chunk @ texts.T
        similarities.append(to_every_text.gather(1, own[:, None]))
        # A tie counts against the model, or one that has collapsed would retrieve perfectly.
        ranks.append((to_every_text >= similarities[-1]).sum(dim=1))
    part = dataset.take(rows)
    predictions = Predictions(
        labels=part.labels.codes if part.labels else None,
        scores=scores,
        classes=part.labels.names if part.labels else [],
        attributes=part.attributes,
        subjects=part.subjects,
        similarity=torch.cat(similarities)[:, 0].numpy(),
        rank=torch.cat(ranks).numpy(),
    )
    return Scored(predictions, images.numpy())


def threshold_for(job: Job, validation: Predictions | None) -> float | None:
    """The job's fixed threshold, or the best one on validation. None unless there are two classes."""
    if len(job.data.classes) != 2:
        return None
    if job.evaluation.threshold is not None or validation is None:
        return job.evaluation.threshold
    return choose_threshold(validation)
