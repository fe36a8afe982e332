"""The training loop, as a generator of steps. Logging, validation and checkpoints consume it."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fairray import distributed
from fairray.config.training import Train
from fairray.errors import RunError
from fairray.training.batches import Batch, Batches
from fairray.training.fairness import BatchPenalty
from fairray.training.loss import Loss, Objective
from fairray.training.optimizer import schedule
from fairray.training.speed import Speedometer
from fairray.training.transfer import HostCopy
from fairray.training.update import gradient_norm, step_if

MAX_LOG_SCALE = math.log(100)


@dataclass(frozen=True)
class Step:
    """`number` and `epoch` count from 1. Some steps' `metrics` include `speed.SPEED_METRICS`."""

    number: int
    epoch: int
    ends_epoch: bool
    metrics: dict[str, float]
    distances: dict[str, dict[int, float]]
    converged: bool


def under_ddp(objective: Objective) -> nn.Module:
    if distributed.worker_count() == 1:
        return objective
    return DistributedDataParallel(objective, gradient_as_bucket_view=True)


def training_steps(
    objective: Objective, optimizer: torch.optim.Optimizer, batches: Batches, settings: Train, start: int
) -> Iterator[Step]:
    """Raises FloatingPointError, with no weight changed, when a loss or a gradient is not finite."""
    stopwatch = objective.embedder.stopwatch
    speedometer, device = Speedometer(stopwatch), stopwatch.device
    with _naming_the_memory_settings(settings), closing(batches.starting_at(start, device)) as upcoming:
        model = under_ddp(objective.train())
        stopwatch.lap(None)
        for batch in upcoming:
            stopwatch.lap("data")
            _seed_dropout(settings.seed, batch.step, device)
            share = schedule(batch.step, batches.steps, settings.warmup_fraction)
            for group in optimizer.param_groups:
                group["lr"] = share * group["peak_lr"]
            with _tf32(settings.precision == "tf32" and device.type == "cuda"):
                metrics, penalty = _take_step(model, objective, optimizer, batch, settings)

            epoch, position = divmod(batch.step, batches.steps_per_epoch)
            ends_epoch = position + 1 == batches.steps_per_epoch
            metrics["learning_rate"] = share * settings.learning_rate
            metrics |= speedometer.after_step(len(batch.text_ids), due=ends_epoch)
            yield Step(batch.step + 1, epoch + 1, ends_epoch, metrics, penalty.distances, penalty.converged)
            stopwatch.lap(None)


def _take_step(
    model: nn.Module, objective: Objective, optimizer: torch.optim.Optimizer, batch: Batch, settings: Train
) -> tuple[dict[str, float], BatchPenalty]:
    log_scale, stopwatch = objective.embedder.encoder.log_scale, objective.embedder.stopwatch
    loss_scale = objective.loss_scale.value if objective.loss_scale else 1.0
    loss: Loss = model(batch)
    (loss_scale * loss.total).backward()
    stopwatch.lap("towers")

    norm = gradient_norm(optimizer) / loss_scale
    with torch.no_grad():
        figures = {"loss": loss.total, **loss.terms, "gradient_norm": norm, "temperature": (-log_scale).exp()}
        on_host = HostCopy(torch.stack(list(figures.values())))
        clipping = ((norm + 1e-6) / settings.max_gradient_norm).clamp(min=1)
        step_if((loss.total + norm).isfinite(), optimizer, loss_scale * clipping)
        # The limit belongs to the softmax loss. A temperature that starts beyond it is not to jump.
        if objective.embedder.encoder.bias is None:
            log_scale.clamp_(0, max(MAX_LOG_SCALE, objective.initial_log_scale))
    optimizer.zero_grad()
    stopwatch.lap("update")

    penalty, metrics = loss.penalty.result(), dict(zip(figures, on_host.wait().tolist(), strict=True))
    metrics |= {"loss": metrics["loss"] + loss.strength * penalty.value, "penalty": penalty.value}
    overflowed = not math.isfinite(metrics["gradient_norm"])
    if not math.isfinite(metrics["loss"]) or (overflowed and loss_scale <= 1):
        raise FloatingPointError("the loss or its gradient is not finite")
    if objective.loss_scale:
        objective.loss_scale.update(overflowed)
        metrics |= {"loss_scale": loss_scale, "skipped": int(overflowed)}
    return {name: value for name, value in metrics.items() if math.isfinite(value)}, penalty


def _seed_dropout(seed: int, step: int, device: torch.device) -> None:
    """Dropout inside a tower then repeats itself after a resume."""
    cuda = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if cuda else torch.default_generator
    generator.manual_seed(int(np.random.default_rng([seed, step, distributed.rank(), 2]).integers(2**63)))


@contextmanager
def _tf32(enabled: bool) -> Iterator[None]:
    if not enabled:
        yield
        return
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@contextmanager
def _naming_the_memory_settings(settings: Train) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # torch has an error class for a GPU's memory, but only words for the host's.
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error)):
            raise
        rows = math.ceil(settings.batch_size / distributed.worker_count())
        rows = min(rows, settings.micro_batch_size or rows)
        fixes = [f"train.micro_batch_size: {rows // 2}"] * (rows > 1)
        fixes += ["train.activation_checkpointing: true"] * (not settings.activation_checkpointing)
        advice = f"set {' or '.join(fixes)}, and the same command resumes the run" if fixes else ""
        raise RunError(
            f"out of memory with {rows:,} rows at a time on a worker; "
            f"{advice or 'train fewer blocks (model.train_image, model.train_text), or a smaller model'}"
        ) from None
