"""Scores images by prompts or a head, through the model's own library and nothing of the training path."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL.Image import Image

from fairray.config.data import Decoding
from fairray.config.towers import Model
from fairray.data.images.decoding import decode
from fairray.errors import UserError
from fairray.evaluation.familiarity import are_blank, read_familiarity
from fairray.evaluation.head import Head, read_head
from fairray.evaluation.rules import EVEN_THRESHOLD
from fairray.evaluation.tasks import task_of
from fairray.model.blocks import recording_means
from fairray.model.encoder import class_embeddings
from fairray.model.loading import load_backend
from fairray.model.usage import model_settings, read_usage
from fairray.results import Threshold

Prompts = Mapping[str, str | Sequence[str]]
BATCH_SIZE = 32
# How far the scores of a model that is handed over may lie from those that were judged.
TOLERANCE = 1e-3
# The prediction for an image that is unlike the model's own. A blank would read as "no finding".
UNFAMILIAR = "(unfamiliar)"


def load_model(model: str | Path, prompts: Prompts | None = None, *, device: str = "cpu") -> "Classifier":
    """Load a study, run or model folder, an id on the hub, or `NAME:TAG`.

    A model that fairray trained brings its prompts, head and threshold. With other `prompts`, the last of two
    classes is the positive one, the threshold is 0.5, and no image is flagged as unfamiliar.
    """
    classifier = Classifier(Model.model_validate(model_settings(str(model))), prompts, device)
    if len(classifier.classes) < 2:
        raise UserError(
            f"{model} needs prompts for two classes or more, as in "
            "--prompt 'no=normal fundus' --prompt 'yes=glaucoma'"
        )
    return classifier


class Classifier:
    """A loaded model. Its `rule` is the one judged: of two `classes`, the second above `threshold`."""

    def __init__(self, settings: Model, prompts: Prompts | None = None, device: str = "cpu") -> None:
        usage = read_usage(settings)
        self.decoding = Decoding.model_validate(usage.get("decoding", {}))
        if prompts:
            usage = {"prompts": prompts}
        given = usage.get("prompts", {})
        self.classes: list[str] = sorted(given, key=lambda name: name == usage.get("positive"))
        self.prompts = {c: [given[c]] if isinstance(given[c], str) else list(given[c]) for c in self.classes}
        self.task = task_of(usage | {"classes": self.classes if len(self.classes) > 1 else []})
        self.rule = self.task.read_rule({"threshold": EVEN_THRESHOLD} | usage)
        self.familiarity = read_familiarity(usage)
        self.backend = load_backend(settings, seed=0)
        self.backend.module.to(device)
        self.head = read_head(usage) or self._head_of_prompts()

    def _head_of_prompts(self) -> Head:
        texts = [text for texts in self.prompts.values() for text in texts]
        codes = [code for code, texts in enumerate(self.prompts.values()) for _ in texts]
        classes = torch.empty(0, self.backend.embedding_size).double()
        if texts:
            classes = class_embeddings(self.embed_texts(texts), torch.tensor(codes), len(self.classes))
        return Head(self.backend.module.logit_scale.exp().item() * classes, classes.new_zeros(len(classes)))

    @property
    def threshold(self) -> Threshold:
        """Of findings, one for each."""
        return self.rule.stored()["threshold"]

    @threshold.setter
    def threshold(self, threshold: Threshold) -> None:
        self.rule = self.task.read_rule({"threshold": threshold})

    @property
    def attribute(self) -> str | None:
        """The attribute whose groups it needs, if it has thresholds by group."""
        return self.head.attribute

    @property
    def score_columns(self) -> list[str]:
        """As in predictions.parquet."""
        return self.task.score_columns()

    @property
    def columns(self) -> list[str]:
        """Those that `predict` gives."""
        return [*self.score_columns, "prediction", *["unfamiliar"] * bool(self.familiarity)]

    def decode(self, content: bytes) -> Image:
        """A file's bytes as the picture that training would have seen."""
        return decode(content, self.decoding).image

    def predict(self, images: Sequence[Image], groups: Sequence[str | None] | None = None) -> pd.DataFrame:
        """A row for each image, with its scores and its `prediction`: a class, or findings as in `A|B`.

        An image that is `unfamiliar` keeps its scores, and its prediction is `(unfamiliar)`.
        `groups` are those of `attribute`.
        """
        scores, chosen = self.decide(read := self.read_images(images), groups)
        table = pd.DataFrame(self.task.to_columns(scores)).assign(prediction=self.task.decision_names(chosen))
        if not self.familiarity:
            return table
        blank = [are_blank(torch.from_numpy(np.array(of.convert("RGB")))[None]).item() for of in images]
        flags = self.familiarity.flags(read).numpy() | np.array(blank, dtype=bool)
        return table.assign(prediction=np.where(flags, UNFAMILIAR, table["prediction"]), unfamiliar=flags)

    def decide(
        self, read: torch.Tensor, groups: Sequence[str | None] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The scores and the decisions that were judged, from what `read_images` gives."""
        probabilities = self.probabilities(read, groups)
        scores = self.task.from_probabilities(probabilities)
        assert scores is not None
        if (chosen := self.rule.decide(scores)) is None:
            chosen = scores > EVEN_THRESHOLD if self.task.findings else probabilities.argmax(axis=1)
        return scores, chosen

    def probabilities(self, read: torch.Tensor, groups: Sequence[str | None] | None = None) -> np.ndarray:
        """Each class's, from what `read_images` gives."""
        if groups is not None and not self.attribute:
            raise UserError("this model has no thresholds by group; give no group")
        return self.task.probabilities(self.head.logits(read, groups))

    def read_images(self, images: Sequence[Image]) -> torch.Tensor:
        """Each one's embedding, followed by the layers that the head reads."""
        if not (layers := self.head.layers):
            return self.embed_images(images)
        with recording_means(self.backend.body("image"), layers) as means:
            embeddings = self.embed_images(images)
        batches = [
            torch.cat(means[start : start + len(layers)], dim=1)
            for start in range(0, len(means), len(layers))
        ]
        none = torch.empty(0, self.head.probes[0].weights.shape[1] - embeddings.shape[1])
        return torch.cat([embeddings, torch.cat([none, *batches])], dim=1)

    def embed_images(self, images: Sequence[Image]) -> torch.Tensor:
        """Unit vectors."""
        batches = (images[start : start + BATCH_SIZE] for start in range(0, len(images), BATCH_SIZE))
        none = torch.empty(0, self.backend.embedding_size)
        return torch.cat([none, *map(self.backend.embed_images, batches)]).double()

    def embed_texts(self, texts: Sequence[str]) -> torch.Tensor:
        """Unit vectors."""
        return self.backend.embed_texts(texts).double()
