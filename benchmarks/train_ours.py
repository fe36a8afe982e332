"""fairray's training loop on rows that are held in memory, for the training benchmarks."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairray.config import Job
from fairray.model.loading import load_clip
from fairray.model.towers import Parts
from fairray.training.batches import Batch, Batches
from fairray.training.embedding import Embedder
from fairray.training.inputs import Inputs, Tokens
from fairray.training.loop import Step, training_steps
from fairray.training.loss import Objective
from fairray.training.optimizer import create_optimizer
from fairray.training.speed import Stopwatch

GROUP_SHARES = (0.08, 0.15, 0.77)
HELD_BATCHES = 8


@dataclass(frozen=True)
class Loop:
    steps: Iterator[Step]
    stopwatch: Stopwatch

    def __call__(self) -> None:
        next(self.steps)


class HeldBatches(Batches):
    """A few batches over and over, with nothing read or drawn, as the peers get theirs."""

    def starting_at(self, step: int, device: torch.device) -> Generator[Batch, None, None]:
        held = [self.at(number) for number in range(HELD_BATCHES)]
        for number, batch in zip(range(step, self.steps), cycle(held)):
            yield replace(batch, step=number)


class Trainer:
    """A model with random weights and its optimizer. Fairness is as a job has it by default."""

    def __init__(self, model: str, device: torch.device, **train: Any) -> None:
        data = {"manifest": "unread.csv", "attributes": ["group"]}
        settings = {"name": model, "pretrained": "random"}
        self.job = Job.model_validate({"data": data, "model": settings, "train": {"epochs": 10**4, **train}})
        self.parts = Parts(load_clip(self.job.model, seed=0), self.job.model)
        self.encoder = self.parts.encoder.copy_to(device)
        self.optimizer = create_optimizer(self.encoder, self.job.train)
        self.rows = HELD_BATCHES * self.job.train.batch_size
        # Coarse and tinted, because white noise would give every image nearly the same embedding.
        count = min(self.job.train.batch_size, 4096)
        coarse = torch.randn(count, 3, 4, 4) + torch.randn(count, 3, 1, 1)
        self._pixels = torch.nn.functional.interpolate(coarse, self.parts.clip.preprocessing["size"])

    def pixels(self, rows: np.ndarray) -> Tensor:
        return self._pixels[rows % len(self._pixels)]

    @cached_property
    def pixels_on_device(self) -> Tensor:
        return self.pixels(np.arange(self.job.train.batch_size)).to(self.encoder.log_scale.device)

    def drawn_from(self, notes: list[str]) -> tuple[Tokens, np.ndarray]:
        distinct, ids = np.unique(notes, return_inverse=True)
        tokens, lengths = self.parts.tokenize(distinct.tolist())
        return Tokens(tokens.numpy(), lengths.numpy()), np.random.default_rng(0).choice(ids, self.rows)

    def full_texts(self) -> tuple[Tokens, np.ndarray]:
        """No two alike, and each as long as the model allows."""
        longest, length = self.parts.tokenize(["word " * 1000])
        tokens = longest.numpy().repeat(self.rows, axis=0)
        tokens[:, 1:-1] = np.random.default_rng(0).integers(1000, 40_000, tokens[:, 1:-1].shape)
        return Tokens(tokens, length.numpy().repeat(self.rows)), np.arange(self.rows)

    def loop(self, texts: tuple[Tokens, np.ndarray], *, fair: bool = True, reads: bool = False) -> Loop:
        """With `reads`, each batch is drawn, collected from the host's memory and sent, as in a run."""
        kind, images = (Batches, self.pixels) if reads else (HeldBatches, lambda _: self.pixels_on_device)
        job, no_prompts = self.job.model_copy(deep=True), np.empty(0, dtype=np.int64)
        job.fairness.lambda_ *= fair
        codes = np.random.default_rng(1).choice(len(GROUP_SHARES), self.rows, p=GROUP_SHARES)
        inputs = Inputs(images, *texts, no_prompts, no_prompts)
        batches, embedder = kind(job, _Rows(codes), inputs), Embedder(job, self.encoder, inputs)
        objective = Objective(job, embedder, batches.stratum_count)
        return Loop(training_steps(objective, self.optimizer, batches, job.train, 0), embedder.stopwatch)


class _Rows:
    """As much of a dataset as drawing batches needs."""

    labels = None

    def __init__(self, codes: np.ndarray) -> None:
        self.attributes = {"group": SimpleNamespace(codes=codes)}

    def __len__(self) -> int:
        return len(self.attributes["group"].codes)

    def rows_of(self, split: str) -> np.ndarray:
        return np.arange(len(self))
