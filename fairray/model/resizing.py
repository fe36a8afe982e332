"""A model's resizing as tensor operations, so that it can go into an exported graph.

Pillow and torchvision both resize 8-bit pictures in fixed point, a side at a time, but round their weights
differently. That alone moves a score by up to 0.003, so each one's arithmetic is repeated here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fairray.model.backend import Unusable

# By Pillow's numbers, which transformers stores.
FILTERS = {2: "bilinear", 3: "bicubic"}
PILLOW_BITS = 22


@dataclass(frozen=True)
class Resizing:
    """A picture is scaled to `scaled`, and then cropped or padded about its centre to `size`.

    `mode` says which of its sides is to fit: the `shortest`, the `longest`, or with `squash` both.
    """

    size: tuple[int, int]
    scaled: tuple[int, int]
    mode: str
    filter: str
    by_pillow: bool
    # Whether it begins with the height where that loses over twice as many pixels as the width.
    shortens_first: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shortens_first", self.by_pillow and _pillow_shortens_first())

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Resizing":
        """From a back end's `preprocessing.settings`."""
        if "resize_mode" in settings:
            size = _pair(settings["size"])
            found = cls(size, size, settings["resize_mode"], settings["interpolation"], by_pillow=True)
        else:
            edge = settings["size"].get("shortest_edge")
            scaled = _pair(edge or settings["size"])
            found = cls(
                _pair(settings["crop_size"]) if settings.get("do_center_crop") else scaled,
                scaled,
                "shortest" if edge else "squash",
                FILTERS.get(settings["resample"], str(settings["resample"])),
                by_pillow=settings["class"].endswith("Pil"),
            )
        if found.filter not in FILTERS.values():
            raise Unusable(f"it resizes with the filter {found.filter}, and not a bilinear or bicubic one")
        return found

    def describe(self) -> str:
        (height, width), size = self.scaled, "{1} by {0}".format(*self.size)
        if self.mode == "squash":
            return f"resized to {width} by {height} pixels ({self.filter})"
        ending = "cropped" if self.mode == "shortest" else "padded"
        return (
            f"resized by its {self.mode} side ({self.filter}), and {ending} about its centre to {size} pixels"
        )

    def __call__(self, pixels: Tensor) -> Tensor:
        """From (images, height, width, channels) to (images, channels, height, width), in whole levels."""
        rows, columns = (torch.arange(side).double() for side in pixels.shape[1:3])
        sides, wanted = torch.stack([rows[-1], columns[-1]]) + 1, rows.new_tensor(self.scaled)
        if self.mode == "squash":
            scaled = wanted
        elif self.mode == "shortest" and self.scaled[0] == self.scaled[1]:
            scaled = (wanted * sides / sides.min()).floor()
        else:
            ratios = sides / wanted
            scaled = (sides / (ratios.min() if self.mode == "shortest" else ratios.max())).round()

        def across(levels: Tensor) -> Tensor:
            return self._along_last(levels, columns, scaled[1], self.size[1])

        def down(levels: Tensor) -> Tensor:
            return self._along_last(levels.mT, rows, scaled[0], self.size[0]).mT

        levels, lost = pixels.permute(0, 3, 1, 2).double(), sides - scaled
        if not self.shortens_first:
            return down(across(levels))
        return torch.where(lost[0] > 2 * lost[1].clamp(min=0), across(down(levels)), down(across(levels)))

    def _along_last(self, levels: Tensor, sources: Tensor, scaled: Tensor, size: int) -> Tensor:
        margin = (scaled - size) / 2
        first = torch.where(margin < 0, margin.ceil(), margin.round() if self.by_pillow else margin.floor())
        places = first + torch.arange(size).double()
        # The ends too, even if they are cropped away, since the largest weight is often theirs.
        ends = torch.stack([scaled * 0, scaled - 1])
        weights = self._weights(torch.cat([places.clamp(min=0).minimum(scaled - 1), ends]), sources, scaled)
        units = weights.new_tensor([2.0**bits for bits in range(1, PILLOW_BITS + 1)])
        # torchvision keeps each weight in 16 bits.
        unit = units[-1] if self.by_pillow else (units * (units * weights.max() + 0.5 < 2**15)).max()
        whole = weights.sign() * (weights.abs() * unit + 0.5).floor()
        inside = ((places >= 0) & (places < scaled))[:, None]
        return (levels @ (whole[:size] * inside).T / unit + 0.5).floor().clamp(0, 255)

    def _weights(self, places: Tensor, sources: Tensor, scaled: Tensor) -> Tensor:
        step = (sources[-1] + 1) / scaled
        away = ((sources + 0.5 - (places[:, None] + 0.5) * step) / step.clamp(min=1)).abs()
        if self.filter == "bilinear":
            weights = (1 - away).clamp(min=0)
        else:
            near, far = (1.5 * away - 2.5) * away * away + 1, (((away - 5) * away + 8) * away - 4) * -0.5
            weights = torch.where(away < 1, near, far * (away < 2))
        return weights / weights.sum(dim=1, keepdim=True)


def _pillow_shortens_first() -> bool:
    """Only its later releases do."""
    tall = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 20), dtype=np.uint8))
    return tall.resize((16, 16)).tobytes() != tall.resize((16, 90)).resize((16, 16)).tobytes()


def _pair(size: Any) -> tuple[int, int]:
    if isinstance(size, Mapping):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])
