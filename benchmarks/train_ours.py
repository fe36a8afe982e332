"""fairray's training loop on made-up rows, for the training benchmarks."""

import os
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairray.config import Job
from fairray.data.row_cache import SHARD_ROWS, VALUES, RowCache, in_chunks
from fairray.model.loading import load_backend
from fairray.model.trainable import EXAMPLE_IMAGES, TrainableModel
from fairray.training.batches import Batch, Batches
from fairray.training.device import Stopwatch
from fairray.training.embedding import Embedder
from fairray.training.inputs import Inputs, Pixels, Tokens, normalized
from fairray.training.loop import Backlog, Step, create_optimizer, training_steps
from fairray.training.objective import Objective
from tests.model import zoo

GROUP_SHARES = (0.08, 0.15, 0.77)
HELD_BATCHES = 8
DISTINCT_IMAGES = 4096
NO_MARKS = {"bos_token_id": None, "eos_token_id": None}
# In transformers' format. Its defaults are the sizes of google/siglip-base-patch16-224.
SIGLIPS = {
    "siglip-base": {"text_config": NO_MARKS, "vision_config": {}},
    "siglip-tiny": {"text_config": zoo.TOWER | NO_MARKS},
}


def random_model(name: str, scratch: Path) -> dict[str, str]:
    """A job's `model`, for one of `SIGLIPS` or of open_clip's architectures. It downloads nothing."""
    if name not in SIGLIPS:
        return {"name": name, "pretrained": "random"}
    zoo.write_siglip(scratch / name, **SIGLIPS[name])
    return {"name": f"local-dir:{scratch / name}"}


@dataclass(frozen=True)
class Loop:
    steps: Iterator[Step]
    stopwatch: Stopwatch
    backlog: Backlog = field(default_factory=Backlog)

    def __call__(self) -> None:
        if not all(step.penalty.converged for step in self.backlog.after(next(self.steps))):
            raise SystemExit("the penalty did not converge")


class HeldBatches(Batches):
    """A few batches over and over, with nothing read or drawn, as the peers get theirs."""

    def __init__(self, images: Tensor, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._images = images

    def starting_at(self, step: int, device: torch.device) -> Generator[Batch, None, None]:
        held = [self.at(number, lambda _: self._images) for number in range(HELD_BATCHES)]
        for number, batch in zip(range(step, self.steps), cycle(held)):
            yield replace(batch, step=number)


class Trainer:
    """A model with random weights and its optimizer. Fairness is as a job has it by default."""

    def __init__(self, model: str, device: torch.device, **train: Any) -> None:
        data = {"manifest": "unread.csv", "attributes": ["group"]}
        self._cache = tempfile.TemporaryDirectory()
        os.environ["FAIRRAY_CACHE"] = self._cache.name
        settings = random_model(model, Path(self._cache.name))
        self.job = Job.model_validate({"data": data, "model": settings, "train": {"epochs": 10**4, **train}})
        self.model = TrainableModel(load_backend(self.job.model, seed=0), self.job.model)
        self.encoder = self.model.encoder.copy_to(device)
        self.optimizer = create_optimizer(self.encoder, self.job.train)
        self.rows = HELD_BATCHES * self.job.train.batch_size
        preprocessing, count = self.model.backend.preprocessing, min(self.rows, DISTINCT_IMAGES)
        size = preprocessing.levels(EXAMPLE_IMAGES[0]).shape[1:]
        cache, keys = RowCache.named("pixels", []), np.arange(count, dtype=np.uint64)
        for rows, levels in zip(in_chunks(keys, SHARD_ROWS), _images(count, size), strict=True):
            cache.add(rows, {VALUES: levels})
        cached = cache.find(keys).take(np.arange(self.rows) % count)
        self.pixels = Pixels(cached, preprocessing.mean, preprocessing.std)

    @cached_property
    def pixels_on_device(self) -> Tensor:
        levels = torch.from_numpy(self.pixels.read(np.arange(self.job.train.batch_size)))
        return normalized(levels.to(self.encoder.log_scale.device), self.pixels.mean, self.pixels.std)

    def drawn_from(self, notes: list[str]) -> tuple[Tokens, np.ndarray]:
        distinct, ids = np.unique(notes, return_inverse=True)
        tokens, lengths = self.model.tokenize(distinct.tolist())
        return Tokens(tokens.numpy(), lengths.numpy()), np.random.default_rng(0).choice(ids, self.rows)

    def full_texts(self) -> tuple[Tokens, np.ndarray]:
        """No two alike, and each as long as the model allows."""
        longest, length = self.model.tokenize(["word " * 1000])
        tokens = longest.numpy().repeat(self.rows, axis=0)
        tokens[:, 1:-1] = np.random.default_rng(0).integers(1000, 30_000, tokens[:, 1:-1].shape)
        return Tokens(tokens, length.numpy().repeat(self.rows)), np.arange(self.rows)

    def loop(self, texts: tuple[Tokens, np.ndarray], *, fair: bool = True, reads: bool = False) -> Loop:
        """With `reads`, each batch is drawn, read from the cache, sent and normalised, as in a run."""
        kind = Batches if reads else partial(HeldBatches, self.pixels_on_device)
        job, no_prompts = self.job.model_copy(deep=True), np.empty(0, dtype=np.int64)
        if not fair:
            job.fairness.lambda_, job.fairness.solver = 0, "host"
        codes = np.random.default_rng(1).choice(len(GROUP_SHARES), self.rows, p=GROUP_SHARES)
        inputs = Inputs(self.pixels, *texts, no_prompts, no_prompts)
        batches, embedder = kind(job, _Rows(codes), inputs), Embedder(job, self.encoder, inputs)
        objective = Objective(job, embedder, batches.stratum_count)
        return Loop(training_steps(objective, self.optimizer, batches, job.train, 0), embedder.stopwatch)


def _images(count: int, size: tuple[int, int]) -> Iterator[np.ndarray]:
    """Coarse and tinted, because white noise would give every image nearly the same embedding."""
    generator = torch.Generator().manual_seed(0)
    tints, patterns = (torch.randint(128, (count, 3, side, side), generator=generator) for side in (1, 4))
    for coarse in (tints + patterns).byte().split(SHARD_ROWS):
        yield torch.nn.functional.interpolate(coarse, size).numpy()


class _Rows:
    """As much of a dataset as drawing batches needs."""

    labels = label_codes = None

    def __init__(self, codes: np.ndarray) -> None:
        self.attributes = {"group": SimpleNamespace(codes=codes)}

    def __len__(self) -> int:
        return len(self.attributes["group"].codes)

    def rows_of(self, split: str) -> np.ndarray:
        return np.arange(len(self))
