"""Scores a model on held-out rows and fits its decision rule: all of `evaluate`, and the end of `train`."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.probe import linear_probe
from fairray.evaluation.tasks import task_of
from fairray.training.embedding import Embedder

RANK_ROWS = 1024
BySplit = dict[str, Predictions]


@dataclass(frozen=True)
class Scores:
    """Of the model, of the one that training began with, and of the linear probe if the job asks for one."""

    model: BySplit
    initial: BySplit
    probe: BySplit = field(default_factory=dict)


@dataclass(frozen=True)
class Scorer:
    """Uses the encoder's weights as they are. Every worker must make the same calls."""

    job: Job
    dataset: Dataset
    embedder: Embedder

    def score(self) -> Scores:
        embedded = {split: self._embed(split) for split in self._held_out()}
        model = self._decided({split: predictions for split, (predictions, _) in embedded.items()})
        return Scores(model, model, self._probe(embedded) if self.job.evaluation.probe else {})

    def predictions(self) -> BySplit:
        return self._decided({split: self._embed(split)[0] for split in self._held_out()})

    def after_epoch(self) -> tuple[Predictions, Predictions]:
        """Of some training rows, and of validation. They are as many, so chance widens both gaps alike."""
        train, validation = (self.dataset.rows_of(split) for split in ("train", "validation"))
        clusters = self.dataset.clusters[train]
        order = np.random.default_rng(0).permutation(clusters.max() + 1)[clusters].argsort(kind="stable")
        rows = {"train": train[order[: len(validation)]], "validation": validation}
        decided = self._decided({split: self._embed_rows(of)[0] for split, of in rows.items()})
        return decided["train"], decided["validation"]

    def _held_out(self) -> list[str]:
        return [split for split in ("validation", "test") if len(self.dataset.rows_of(split))]

    def _decided(self, splits: BySplit) -> BySplit:
        rule = task_of(self.job.data).fit_rule(splits.get("validation"), self.job.evaluation.threshold)
        return {split: predictions.decided_by(rule) for split, predictions in splits.items()}

    def _embed(self, split: str) -> tuple[Predictions, np.ndarray]:
        return self._embed_rows(self.dataset.rows_of(split))

    def _embed_rows(self, rows: np.ndarray) -> tuple[Predictions, np.ndarray]:
        """Zero-shot scores and retrieval ranks, and the images' embeddings."""
        task = task_of(self.job.data)
        text_ids, own_text = np.unique(self.embedder.inputs.text_ids[rows], return_inverse=True)
        images, texts, classes = self.embedder.embed_rows(rows, text_ids)
        logits = self.embedder.encoder.log_scale.exp().item() * images @ classes.T
        similarities, ranks = [], []
        for chunk, own in zip(
            images.split(RANK_ROWS), torch.from_numpy(own_text).split(RANK_ROWS), strict=True
        ):
            to_every_text = chunk @ texts.T
            similarities.append(to_every_text.gather(1, own[:, None]))
            # A tie counts against the model, or one that has collapsed would retrieve perfectly.
            ranks.append((to_every_text >= similarities[-1]).sum(dim=1))
        part = self.dataset.take(rows)
        return Predictions(
            task=task,
            labels=part.labels.codes if part.labels else None,
            scores=task.from_probabilities(task.probabilities(logits)),
            attributes=part.attributes,
            subjects=part.subjects,
            similarity=torch.cat(similarities)[:, 0].numpy(),
            rank=torch.cat(ranks).numpy(),
        ), images.numpy()

    def _probe(self, embedded: dict[str, tuple[Predictions, np.ndarray]]) -> BySplit:
        """Every worker fits it: one that only waited for the first could time out."""
        (train, train_images), (validation, validation_images) = self._embed("train"), embedded["validation"]
        assert train.labels is not None and validation.labels is not None
        task = train.task
        probe = linear_probe(
            train_images, train.labels, validation_images, validation.labels, len(task.classes)
        )
        return self._decided(
            {
                split: replace(of, scores=task.from_probabilities(probe(images)), similarity=None, rank=None)
                for split, (of, images) in embedded.items()
            }
        )
