"""The embeddings of some of a run's rows, and what the prompts alone make of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.errors import RunError
from fairray.evaluation.head import Probe
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.requirements import holding_requirements
from fairray.evaluation.tasks import Task
from fairray.model.encoder import DualEncoder
from fairray.model.kernels import for_encoding
from fairray.training.embedding import Embedder
from fairray.training.inputs import Inputs

RANK_ROWS = 256
# Without gradients, so many take about the memory that one row takes in training.
CAUTIOUS_ROWS = 16


@dataclass(frozen=True)
class EmbeddedRows:
    """Unit vectors. `rows` and `text_ids` are sorted, and say whose `images` and `texts` are."""

    rows: np.ndarray
    images: np.ndarray
    text_ids: np.ndarray
    texts: np.ndarray
    # The id of each row's text.
    row_texts: np.ndarray
    classes: Tensor
    logit_scale: float
    # What the tower trained towards, if not the prompts.
    notes: Probe | None = None

    @classmethod
    def by(cls, embedder: Embedder, rows: np.ndarray, *, rough: bool = False) -> "EmbeddedRows":
        rows = np.sort(rows)
        row_texts = embedder.inputs.text_ids[rows]
        images, texts, classes = embedder.embed_rows(rows, text_ids := np.unique(row_texts), rough=rough)
        scale = embedder.encoder.log_scale.exp().item()
        notes = Probe(*of.plain(), of.classes.cpu()) if (of := embedder.encoder.notes) else None
        return cls(
            rows, images.float().numpy(), text_ids, texts.float().numpy(), row_texts, classes, scale, notes
        )

    @classmethod
    def joined(cls, parts: Sequence["EmbeddedRows"]) -> "EmbeddedRows":
        """Of consecutive stretches of rows."""
        names = ("rows", "images", "text_ids", "texts", "row_texts")
        whole = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        text_ids, first = np.unique(whole["text_ids"], return_index=True)
        return replace(parts[0], **whole | {"text_ids": text_ids, "texts": whole["texts"][first]})  # type: ignore[arg-type]

    def images_of(self, rows: np.ndarray) -> np.ndarray:
        return self.images[np.searchsorted(self.rows, rows)]

    def zero_shot(self, task: Task, dataset: Dataset, rows: np.ndarray) -> Predictions:
        """Scores by the prompts or notes, and how well each image finds its own text among the rows'."""
        text_ids, own_text = np.unique(self.row_texts[np.searchsorted(self.rows, rows)], return_inverse=True)
        # In float64, which keeps confident scores apart.
        images = torch.from_numpy(self.images_of(rows)).double()
        texts = torch.from_numpy(self.texts[np.searchsorted(self.text_ids, text_ids)]).double()
        # Filled in place: small results kept between the large products stop their memory from being reused.
        similarities, ranks = np.empty(len(rows)), np.empty(len(rows), np.int64)
        for start in range(0, len(rows), RANK_ROWS):
            chunk = slice(start, start + RANK_ROWS)
            to_every_text = (images[chunk] @ texts.T).numpy()
            similarities[chunk] = to_every_text[np.arange(len(to_every_text)), own_text[chunk]]
            # A tie counts against the model, or one that has collapsed would retrieve perfectly.
            ranks[chunk] = (to_every_text >= similarities[chunk, None]).sum(axis=1)
        part, logits = (
            dataset.take(rows),
            self.notes(images) if self.notes else self.logit_scale * images @ self.classes.T,
        )
        return Predictions(
            task=task,
            labels=part.label_codes,
            scores=task.from_probabilities(task.probabilities(logits)),
            attributes=part.attributes,
            subjects=part.subjects,
            similarity=similarities,
            rank=ranks,
        )


@dataclass(frozen=True)
class EmbeddingTask:
    """`weights` are those that trained, if any did. `advance` counts the images that the tower has run on."""

    job: Job
    encoder: DualEncoder
    weights: Mapping[str, Tensor] | None
    inputs: Inputs
    rows: np.ndarray
    advance: Callable[[int], None] | None = None


def embed_rows(task: EmbeddingTask, device: str) -> EmbeddedRows:
    encoder = task.encoder.copy_to(torch.device(device))
    if task.weights:
        encoder.load_trainable(task.weights)
    embedder = Embedder(task.job, for_encoding(encoder, device), task.inputs)
    if (advance := task.advance) and (body := embedder.encoder.image.body):
        body.register_forward_hook(lambda body, inputs, features: advance(len(features)))
    if task.job.train.micro_batch_size == "auto":
        embedder.micro_batch_size = CAUTIOUS_ROWS
    try:
        return EmbeddedRows.by(embedder, task.rows)
    except FloatingPointError as error:
        raise RunError(f"the model cannot score these images: {error}") from None


def decided(job: Job, splits: dict[str, Predictions]) -> dict[str, Predictions]:
    """Each split by the job's rule, which is fitted on validation."""
    rule = next(iter(splits.values())).task.fit_rule(splits.get("validation"), job.evaluation.threshold)
    if validation := splits.get("validation"):
        rule = holding_requirements(job, rule, validation)
    return {split: predictions.decided_by(rule) for split, predictions in splits.items()}
