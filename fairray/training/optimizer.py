"""AdamW and its schedule."""

import math

import torch

from fairray.config.training import Train
from fairray.model.encoder import DualEncoder


def create_optimizer(encoder: DualEncoder, settings: Train) -> torch.optim.AdamW:
    """With CLIP's betas and epsilon, and no decay on norms, biases or the temperature."""
    groups: dict[tuple[float, float], list[tuple[str, torch.Tensor]]] = {}
    for name, parameter in encoder.trainable().items():
        rate = (".body." in name and settings.tower_learning_rate) or settings.learning_rate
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
