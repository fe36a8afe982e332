"""Random changes to training images, drawn for the global batch so that they are the same on any worker."""

import numpy as np
import torch
from torch import Tensor, nn

from fairray.config.training import Augment
from fairray.objective import distributed
from fairray.objective.tensors import send

# Bounds the memory that pixels take as floats.
ROWS_AT_ONCE = 32
MID_GREY = 127.5


def augmented(levels: Tensor, settings: Augment, seed: int, step: int, batch_size: int) -> Tensor:
    """This worker's shard of 8-bit images, each changed by draws from the step and its place in the batch."""
    draws = np.random.default_rng([seed, step, 0, 3]).uniform(-1, 1, (batch_size, 9))
    own = send(draws[distributed.own_shard(batch_size)].astype(np.float32), levels.device)
    parts = zip(levels.split(ROWS_AT_ONCE), own.split(ROWS_AT_ONCE), strict=True)
    return torch.cat([changed(part, settings, of) for part, of in parts])


def changed(levels: Tensor, settings: Augment, draws: Tensor) -> Tensor:
    """`draws` has nine numbers from -1 to 1 for each image."""
    turn, zoom, right, down, mirror, upend, brightness, contrast, saturation = draws.T[..., None, None]
    pixels, (height, width) = levels.float(), levels.shape[2:]
    if settings.saturation or settings.contrast or settings.brightness:
        grey = pixels.mean(dim=1, keepdim=True)
        pixels = grey + (pixels - grey) * (1 + settings.saturation * saturation[:, None])
        pixels = MID_GREY + (pixels - MID_GREY) * (1 + settings.contrast * contrast[:, None])
        pixels = pixels * (1 + settings.brightness * brightness[:, None])

    # Where each pixel comes from, measured from the centre. `affine_grid` would round by the batch's size.
    y, x = (torch.arange(size, device=levels.device) - (size - 1) / 2 for size in (height, width))
    x, y = x - settings.shift * width * right, y[:, None] - settings.shift * height * down
    angle, scale = torch.deg2rad(settings.rotation * turn), 1 + settings.zoom * zoom
    x, y = (angle.cos() * x - angle.sin() * y) / scale, (angle.sin() * x + angle.cos() * y) / scale
    if settings.flip in ("horizontal", "both"):
        x = x.where(mirror < 0, -x)
    if settings.flip in ("vertical", "both"):
        y = y.where(upend < 0, -y)
    grid = torch.stack([2 * x / width, 2 * y / height], dim=-1)
    return nn.functional.grid_sample(pixels, grid, align_corners=False).round_().clamp_(0, 255).byte()
