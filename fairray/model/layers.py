"""What a head reads of an image tower's inner layers."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Layer(NamedTuple):
    """The mean token after a block, counted from 1: of the whole image, or of its centre."""

    block: int
    is_central: bool = False


def read_layers(blocks: int) -> list[Layer]:
    """The embedding stands for the last block. Near blocks' means say much the same, so they alternate."""
    read = sorted({blocks * sixth // 6 for sixth in range(1, 6)} - {0})
    return [Layer(block, is_central=bool(place % 2)) for place, block in enumerate(read)]


def token_means(hidden: Tensor) -> Tensor:
    """Of all tokens, and of the patches inside a margin of a quarter of a side, as (images, 2, width)."""
    side = math.isqrt(hidden.shape[1])
    # The patches are taken to be a square, after any class token and registers.
    patches, inner = hidden[:, -(side**2) :].unflatten(1, (side, side)), slice(side // 4, side - side // 4)
    return torch.stack([hidden.mean(dim=1), patches[:, inner, inner].mean(dim=(1, 2))], dim=1)
