"""Each worker embeds its shard; every worker ends up with the embeddings of all rows."""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fairray.config import Job
from fairray.model.blocks import BlockBody
from fairray.model.encoder import DualEncoder, Tower, class_embeddings, full_precision
from fairray.objective import distributed
from fairray.objective.tensors import send
from fairray.training.augmentation import augmented
from fairray.training.batches import Batch, parallel_reader, read_ahead
from fairray.training.device import Stopwatch
from fairray.training.inputs import CachedFeatures, HiddenStates, Inputs, Pixels, Tokens, normalized

# Rows that evaluation embeds at once.
PIXEL_ROWS, OTHER_ROWS = {"cpu": 8, "cuda": 256}, 512
HALF_PRECISIONS = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class Embeddings(NamedTuple):
    """Unit vectors. `classes` is empty for a job without labels."""

    images: Tensor
    texts: Tensor
    classes: Tensor


class Embedder(nn.Module):
    def __init__(self, job: Job, encoder: DualEncoder, inputs: Inputs) -> None:
        super().__init__()
        self.encoder = encoder
        self.inputs = inputs
        self._seed, self._dropout, self._augment = job.train.seed, job.model.dropout, job.train.augment
        self._token_dropout = job.train.token_dropout
        self._half = HALF_PRECISIONS.get(job.train.precision)
        # `auto` is settled in memory.py.
        self.micro_batch_size = None if job.train.micro_batch_size == "auto" else job.train.micro_batch_size
        self._device = encoder.log_scale.device
        self.stopwatch = Stopwatch(self._device)
        for body in filter(None, (encoder.image.body, encoder.text.body)):
            body.configure(compiles=job.train.compile, recomputes=job.train.activation_checkpointing)

    def forward(self, batch: Batch) -> Embeddings:
        """The global batch's embeddings, with gradients that reach this worker's shard."""
        size, image_tower, text_tower = len(batch.text_ids), self.encoder.image, self.encoder.text
        # Images last, so that a GPU's backward pass starts with large kernels after the penalty's pause.
        distinct_texts = self._in_micro_batches(text_tower, batch.texts)
        text_features, prompt_features = (
            nn.functional.embedding(send(index, self._device), distinct_texts)
            for index in (batch.text_index, batch.prompt_index)
        )
        classes = self._classes(text_tower.project(prompt_features))
        pixels = send(batch.images, self._device)
        if self._augment:
            pixels = augmented(pixels, self._augment, self._seed, batch.step, size)
        seeds = np.random.default_rng([self._seed, batch.step, 0, 3]).integers(2**62, size=size)
        image_features = self._in_micro_batches(
            image_tower, pixels, torch.from_numpy(seeds[distributed.own_shard(size)])
        )
        random = np.random.default_rng([self._seed, batch.step, 0, 1])
        images = image_tower.project(self._drop(image_features, size, random))
        texts = text_tower.project(self._drop(text_features, size, random))
        images, texts = self._gather(torch.stack([images, texts], dim=1), size).unbind(dim=1)
        return Embeddings(images, texts, classes)

    @torch.no_grad()
    @full_precision()
    def embed_rows(self, rows: np.ndarray, text_ids: np.ndarray, *, rough: bool = False) -> Embeddings:
        """Embeddings for evaluation, on the host and in float64, which keeps confident scores apart.

        `rough` ones are computed as in training, in its precision and on its share of the tokens.
        """
        self.eval()
        images = self._embed_all(self.encoder.image, self.inputs.images, rows, rough)
        wanted_texts = np.concatenate([text_ids, self.inputs.prompt_ids])
        texts = self._embed_all(self.encoder.text, self.inputs.texts, wanted_texts, rough)
        self.train()
        return _finite(Embeddings(images, texts[: len(text_ids)], self._classes(texts[len(text_ids) :])))

    def _in_micro_batches(self, tower: Tower, *by_row: Tensor) -> Tensor:
        """Gradient caching (Gao et al., 2021), as checkpoints: only one micro-batch keeps activations.

        The backward pass computes each of the others again, with the same random numbers, once the loss
        has given its gradient. All of that is one graph, so DDP averages the gradients once.
        """
        inputs, *seeds = send(by_row[0], self._device), *by_row[1:]
        if tower.body is None or len(inputs) <= (self.micro_batch_size or len(inputs)):
            return self.features(tower, inputs, *seeds)
        kept, *others = zip(*(part.split(self.micro_batch_size) for part in (inputs, *seeds)), strict=True)
        features = [checkpoint(self.features, tower, *part, use_reentrant=False) for part in others]
        return torch.cat([self.features(tower, *kept), *features])

    def _gather(self, shard: Tensor, size: int) -> Tensor:
        self.stopwatch.lap("towers")
        whole = distributed.gather(shard, _sizes(size))
        self.stopwatch.lap("gather")
        self.stopwatch.lap_on_gradient(whole, "loss")
        self.stopwatch.lap_on_gradient(shard, "gather")
        return whole

    def _embed_all(
        self,
        tower: Tower,
        source: Pixels | Tokens | HiddenStates | CachedFeatures,
        keys: np.ndarray,
        rough: bool,
    ) -> Tensor:
        # A worker whose shard is empty still needs the embeddings' width.
        shard = keys[distributed.own_shard(len(keys))]
        wanted = shard if len(shard) else keys[:1]
        size = PIXEL_ROWS[self._device.type] if isinstance(source, Pixels | HiddenStates) else OTHER_ROWS
        drops = rough and tower is self.encoder.image
        if drops and self._device.type == "cpu":
            # As many tokens at once as without dropout, or casting the weights takes most of the time.
            size = round(size / (1 - self._token_dropout))
        size = min(size, self.micro_batch_size or size) if tower.body else size
        chunks = np.split(wanted, range(size, len(wanted), size))
        with ExitStack() as readers:
            if isinstance(source, Pixels):
                inputs = read_ahead(readers.enter_context(parallel_reader(source.read, self._device)), chunks)
            else:
                inputs = map(source, chunks)
            embedded = torch.cat(
                [
                    tower.project(
                        self.features(tower, each, torch.from_numpy(rows) if drops else None, rough=rough)
                    )
                    for each, rows in zip(inputs, chunks, strict=True)
                ]
            )
        return distributed.gather(embedded[: len(shard)], _sizes(len(keys))).cpu().double()

    def features(
        self, tower: Tower, given: Tensor, seeds: Tensor | None = None, *, rough: bool = True
    ) -> Tensor:
        """Only the body runs in reduced precision. `seeds` draw the tokens of each image that are kept."""
        like, images = self.encoder.log_scale, self.inputs.images
        inputs = send(given, like.device)
        # Here, so that pixels travel and wait in a quarter of the bytes.
        if inputs.dtype == torch.uint8 and isinstance(images, Pixels):
            inputs = normalized(inputs, images.mean, images.std)
        inputs = inputs.to(like.dtype) if inputs.is_floating_point() else inputs
        with torch.autocast(like.device.type, self._half, enabled=rough and self._half is not None):
            if self._token_dropout and seeds is not None and isinstance(tower.body, BlockBody):
                return tower.body.on_some_tokens(inputs, seeds, self._token_dropout).to(like.dtype)
            return tower.features(inputs).to(like.dtype)

    def _drop(self, features: Tensor, batch_size: int, random: np.random.Generator) -> Tensor:
        """The mask is drawn for the global batch, so a sample's does not depend on which worker has it."""
        if not self._dropout:
            return features
        draws = random.random((batch_size, features.shape[1]), dtype=np.float32)
        kept = send(draws[distributed.own_shard(batch_size)] >= self._dropout, features.device)
        return features * kept / (1 - self._dropout)

    def _classes(self, prompts: Tensor) -> Tensor:
        if not len(prompts):
            return prompts
        codes = self.inputs.prompt_classes
        return class_embeddings(prompts, send(codes, prompts.device), int(codes.max()) + 1)


def _sizes(rows: int) -> list[int]:
    return distributed.shard_sizes(rows, distributed.worker_count())


def _finite(embeddings: Embeddings) -> Embeddings:
    if not sum(part.detach().sum() for part in embeddings).isfinite():  # type: ignore[union-attr]
        raise FloatingPointError("the embeddings are not finite")
    return embeddings
