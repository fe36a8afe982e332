"""Each worker embeds its shard; every worker ends up with the embeddings of all rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fairray import distributed
from fairray.config import Job
from fairray.model.encoder import DualEncoder, Tower
from fairray.objective.zero_shot import class_embeddings
from fairray.training.batches import Batch
from fairray.training.inputs import Inputs, Pixels, Source
from fairray.training.prefetch import read_ahead

PIXEL_ROWS, OTHER_ROWS = 32, 512


class Embeddings(NamedTuple):
    """Unit vectors. `classes` is empty for a job without labels."""

    images: Tensor
    texts: Tensor
    classes: Tensor


class Embedder(nn.Module):
    def __init__(self, job: Job, encoder: DualEncoder, inputs: Inputs) -> None:
        super().__init__()
        self.encoder = encoder
        self._inputs = inputs
        self._seed, self._dropout = job.train.seed, job.model.dropout
        self._bfloat16 = job.train.precision == "bfloat16"

    def forward(self, batch: Batch) -> Embeddings:
        """The global batch's embeddings, with gradients that reach this worker's shard."""
        size = len(batch.text_ids)
        image_features = self._features(self.encoder.image, batch.images)
        text_features = self._features(self.encoder.text, batch.texts)
        random = np.random.default_rng([self._seed, batch.step, 0, 1])
        images = self.encoder.image.project(self._drop(image_features, size, random))
        texts = self.encoder.text.project(self._drop(text_features[batch.text_index], size, random))
        pairs = distributed.gather(torch.stack([images, texts], dim=1), _sizes(size))
        classes = self._classes(self.encoder.text.project(text_features[batch.prompt_index]))
        return _finite(Embeddings(pairs[:, 0], pairs[:, 1], classes))

    @torch.no_grad()
    def embed_rows(self, rows: np.ndarray, text_ids: np.ndarray) -> Embeddings:
        """Embeddings for evaluation, on the host and in float64, which keeps confident scores apart."""
        self.eval()
        images = self._embed_all(self.encoder.image, self._inputs.images, rows)
        wanted_texts = np.concatenate([text_ids, self._inputs.prompt_ids])
        texts = self._embed_all(self.encoder.text, self._inputs.texts, wanted_texts)
        self.train()
        return _finite(Embeddings(images, texts[: len(text_ids)], self._classes(texts[len(text_ids) :])))

    def _embed_all(self, tower: Tower, source: Source, keys: np.ndarray) -> Tensor:
        # A worker whose shard is empty still needs the embeddings' width.
        shard = keys[distributed.own_shard(len(keys))]
        embedded = in_chunks(
            lambda inputs: tower.project(self._features(tower, inputs)),
            source,
            shard if len(shard) else keys[:1],
        )
        return distributed.gather(embedded[: len(shard)], _sizes(len(keys))).cpu().double()

    def _features(self, tower: Tower, inputs: Tensor) -> Tensor:
        """Only the body runs in reduced precision: projections and the loss never do."""
        like = self.encoder.log_scale
        inputs = inputs.to(like.device, like.dtype if inputs.is_floating_point() else None)
        with torch.autocast(like.device.type, torch.bfloat16, enabled=self._bfloat16):
            return tower.features(inputs).to(like.dtype)

    def _drop(self, features: Tensor, batch_size: int, random: np.random.Generator) -> Tensor:
        """The mask is drawn for the global batch, so a sample's does not depend on which worker has it."""
        if not self._dropout:
            return features
        draws = random.random((batch_size, features.shape[1]), dtype=np.float32)
        kept = torch.from_numpy(draws[distributed.own_shard(batch_size)] >= self._dropout)
        return features * kept.to(features.device) / (1 - self._dropout)

    def _classes(self, prompts: Tensor) -> Tensor:
        return (
            class_embeddings(prompts, torch.tensor(self._inputs.prompt_classes)) if len(prompts) else prompts
        )


def in_chunks(
    function: Callable[[Tensor], Tensor],
    source: Source,
    keys: np.ndarray,
    on_rows: Callable[[int], None] | None = None,
) -> Tensor:
    size = PIXEL_ROWS if isinstance(source, Pixels) else OTHER_ROWS
    outputs = []
    for inputs in read_ahead(source, np.split(keys, range(size, len(keys), size)), source):
        outputs.append(function(inputs))
        if on_rows:
            on_rows(len(inputs))
    return torch.cat(outputs)


def _sizes(rows: int) -> list[int]:
    return distributed.shard_sizes(rows, distributed.worker_count())


def _finite(embeddings: Embeddings) -> Embeddings:
    if not sum(part.detach().sum() for part in embeddings).isfinite():  # type: ignore[union-attr]
        raise FloatingPointError("the embeddings are not finite")
    return embeddings
