"""The training loop, as a generator of steps. Logging, validation and checkpoints consume it."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fairray.config.training import Train
from fairray.errors import UserError
from fairray.model.encoder import Body, DualEncoder
from fairray.objective import distributed
from fairray.training.batches import Batch, Batches
from fairray.training.device import HostCopy, Speedometer
from fairray.training.memory import naming_the_memory_settings
from fairray.training.objective import Loss, Objective
from fairray.training.penalty import BatchPenalty

MAX_LOG_SCALE = math.log(100)
# The notes' vectors start faint, and must grow faster than pretrained weights may move.
NOTES_PACE = 10


@dataclass(frozen=True)
class Step:
    """One that the device has been given. `number` and `epoch` count from 1.

    Reading what it measured waits until it is done, and raises FloatingPointError if its loss or gradient
    is not finite. Some steps' `metrics` include `SPEED_METRICS`.
    """

    number: int
    epoch: int
    ends_epoch: bool
    is_done: Callable[[], bool]
    _read: Callable[[], tuple[dict[str, float], BatchPenalty]]

    @property
    def metrics(self) -> dict[str, float]:
        return self._read()[0]

    @property
    def penalty(self) -> BatchPenalty:
        return self._read()[1]


class Backlog:
    """Steps to read. The newest stays while the device works on it, so that the device never runs dry."""

    def __init__(self) -> None:
        self._steps: deque[Step] = deque()

    def after(self, newest: Step, *, waits: bool = False) -> Iterator[Step]:
        self._steps.append(newest)
        while len(self._steps) > 1 or (self._steps and (waits or newest.is_done())):
            yield self._steps.popleft()


def under_ddp(objective: Objective) -> nn.Module:
    if distributed.worker_count() == 1:
        return objective
    return DistributedDataParallel(objective, gradient_as_bucket_view=True)


def training_steps(
    objective: Objective, optimizer: torch.optim.Optimizer, batches: Batches, settings: Train, start: int
) -> Iterator[Step]:
    """No step reads anything back from the device, unless its penalty is solved on the host."""
    stopwatch = objective.embedder.stopwatch
    speedometer, device = Speedometer(stopwatch), stopwatch.device

    def read(measured: _Measured, rate: float, rows: int, due: bool) -> tuple[dict[str, float], BatchPenalty]:
        metrics, penalty = measured.read()
        return metrics | {"learning_rate": rate} | speedometer.after_step(rows, due=due), penalty

    advice = naming_the_memory_settings(objective.embedder, settings)
    with advice, closing(batches.starting_at(start, device)) as upcoming:
        model = under_ddp(objective.train())
        stopwatch.lap(None)
        for batch in upcoming:
            stopwatch.lap("data")
            _seed_dropout(settings.seed, batch.step, device)
            share = schedule(batch.step, batches.steps, settings.warmup_fraction)
            for group in optimizer.param_groups:
                group["lr"] = share * group["peak_lr"]
            with _tf32() if settings.precision == "tf32" and device.type == "cuda" else nullcontext():
                measured = _take_step(model, objective, optimizer, batch, settings)

            epoch, position = divmod(batch.step, batches.steps_per_epoch)
            ends_epoch = position + 1 == batches.steps_per_epoch
            reading = partial(read, measured, share * settings.learning_rate, len(batch.text_ids), ends_epoch)
            yield Step(batch.step + 1, epoch + 1, ends_epoch, measured.values.has_arrived, cache(reading))
            stopwatch.lap(None)


@dataclass(frozen=True)
class _Measured:
    names: list[str]
    values: HostCopy
    strength: float
    penalty: Callable[[], BatchPenalty]

    def read(self) -> tuple[dict[str, float], BatchPenalty]:
        metrics, penalty = dict(zip(self.names, self.values.wait().tolist(), strict=True)), self.penalty()
        metrics |= {"loss": metrics["loss"] + self.strength * penalty.value, "penalty": penalty.value}
        if math.isfinite(metrics["contrastive"]) and not math.isfinite(metrics.get("own_loss", 0)):
            raise UserError(
                f"train.own_loss returned {metrics['own_loss']}; make it finite for every batch, "
                "also one that lacks a group or a label"
            )
        overflowed = not math.isfinite(metrics["gradient_norm"])
        if not math.isfinite(metrics["loss"]) or (overflowed and metrics.get("loss_scale", 1) <= 1):
            raise FloatingPointError("the loss or its gradient is not finite")
        if "loss_scale" in metrics:
            metrics["skipped"] = int(overflowed)
        return {name: value for name, value in metrics.items() if math.isfinite(value)}, penalty


def _take_step(
    model: nn.Module, objective: Objective, optimizer: torch.optim.Optimizer, batch: Batch, settings: Train
) -> _Measured:
    encoder, scaler, stopwatch = objective.embedder.encoder, objective.scaler, objective.embedder.stopwatch
    loss: Loss = model(batch)
    scaler.scale(loss.total).backward()
    stopwatch.lap("towers")

    with torch.no_grad():
        scaler.unscale_(optimizer)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        norm = nn.utils.clip_grad_norm_(weights, settings.max_gradient_norm)
        measured = {
            "loss": loss.total,
            **loss.terms,
            **loss.share.measured(),
            "gradient_norm": norm,
            "temperature": (-encoder.log_scale).exp(),
        }
        if scaler.is_enabled():
            # `get_scale` would wait for a GPU.
            measured["loss_scale"] = scaler.scale(torch.ones_like(norm))
        values = torch.stack(list(measured.values()))
        scaler.step(optimizer)
        scaler.update()
        # The limit belongs to the softmax loss. A temperature that starts beyond it is not to jump.
        if encoder.bias is None:
            encoder.log_scale.clamp_(0, max(MAX_LOG_SCALE, objective.initial_log_scale))
    optimizer.zero_grad()
    stopwatch.lap("update")
    return _Measured(list(measured), HostCopy(values), loss.strength, loss.penalty.read)


def _seed_dropout(seed: int, step: int, device: torch.device) -> None:
    """Dropout inside a tower then repeats itself after a resume."""
    cuda = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if cuda else torch.default_generator
    generator.manual_seed(int(np.random.default_rng([seed, step, distributed.rank(), 2]).integers(2**63)))


@contextmanager
def _tf32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def create_optimizer(model: Objective | DualEncoder, settings: Train) -> torch.optim.AdamW:
    """With CLIP's betas and epsilon, and no decay on norms, biases or the temperature."""
    groups: dict[tuple[float, float], list[tuple[str, torch.Tensor]]] = {}
    bodies = (module for module in model.modules() if isinstance(module, Body))
    depths = {weight: of.blocks_after.get(name, 0) for of in bodies for name, weight in of.named_parameters()}
    for name, parameter in model.trainable().items():
        rate = (".body." in name and settings.tower_learning_rate) or settings.learning_rate
        rate *= settings.layer_decay ** depths.get(parameter, 0)
        rate *= NOTES_PACE if name.startswith("notes.") else 1
        decay = settings.weight_decay if parameter.squeeze().ndim >= 2 else 0.0
        groups.setdefault((rate, decay), []).append((name, parameter))
    return torch.optim.AdamW(
        [
            {"params": named, "peak_lr": rate, "weight_decay": decay}
            for (rate, decay), named in groups.items()
        ],
        betas=(0.9, 0.98),
        eps=1e-6,
        fused=True,
    )


def schedule(step: int, steps: int, warmup_fraction: float) -> float:
    """The share of the peak learning rate at `step`, counted from 0: a linear rise, then half a cosine."""
    warmup = int(steps * warmup_fraction)
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
