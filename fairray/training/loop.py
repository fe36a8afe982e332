"""The training loop, as a generator of steps. Logging, validation and checkpoints consume it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fairray import distributed
from fairray.config.training import Train
from fairray.training.batches import Batches
from fairray.training.loss import Loss, Objective
from fairray.training.optimizer import schedule

MAX_LOG_SCALE = math.log(100)


@dataclass(frozen=True)
class Step:
    """`number` and `epoch` count from 1."""

    number: int
    epoch: int
    ends_epoch: bool
    metrics: dict[str, float]
    distances: dict[str, dict[int, float]]
    converged: bool


def under_ddp(objective: Objective) -> nn.Module:
    if distributed.worker_count() == 1:
        return objective
    return DistributedDataParallel(objective)


def training_steps(
    objective: Objective, optimizer: torch.optim.Optimizer, batches: Batches, settings: Train, start: int
) -> Iterator[Step]:
    """Raises FloatingPointError, before any weight changes, when a loss or a gradient is not finite."""
    model = under_ddp(objective.train())
    log_scale = objective.embedder.encoder.log_scale
    # SigLIP's temperature starts beyond CLIP's limit, and is not to jump at the first step.
    max_log_scale = max(MAX_LOG_SCALE, objective.initial_log_scale)
    for batch in batches.starting_at(start):
        # Dropout inside a tower then repeats itself after a resume.
        torch.manual_seed(
            np.random.default_rng([settings.seed, batch.step, distributed.rank(), 2]).integers(2**63)
        )
        share = schedule(batch.step, batches.steps, settings.warmup_fraction)
        for group in optimizer.param_groups:
            group["lr"] = share * group["peak_lr"]

        optimizer.zero_grad()
        loss: Loss = model(batch)
        loss.total.backward()
        norm = nn.utils.clip_grad_norm_(objective.parameters(), settings.max_gradient_norm)
        figures = {"loss": loss.total, **loss.terms, "gradient_norm": norm, "temperature": (-log_scale).exp()}
        metrics = {name: figure.item() for name, figure in figures.items()}
        if not (math.isfinite(metrics["loss"]) and math.isfinite(metrics["gradient_norm"])):
            raise FloatingPointError("the loss or its gradient is not finite")
        optimizer.step()
        log_scale.data.clamp_(0, max_log_scale)

        epoch, position = divmod(batch.step, batches.steps_per_epoch)
        metrics["learning_rate"] = share * settings.learning_rate
        ends_epoch = position + 1 == batches.steps_per_epoch
        yield Step(
            batch.step + 1, epoch + 1, ends_epoch, metrics, loss.penalty.distances, loss.penalty.converged
        )
