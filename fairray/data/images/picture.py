"""A decoded image, the limits on its size, and the rule that brings deep pixels to 8 bits."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from fairray.config.data import Decoding

MAX_PIXELS = 80_000_000
# Resizing by the shorter side would blow a strip up.
MAX_ASPECT = 200
TOO_LARGE = f"the image is over the limit of {MAX_PIXELS:,} pixels; scale it down"
SEVERAL_FRAMES = "the file holds several frames; save the one that is meant as a file of its own"
EIGHT_BITS = "8 bits, unchanged"


class BadImage(Exception):
    """Says what is wrong with a file and how to mend it, in words that fit every file with that fault."""


@dataclass(frozen=True)
class Picture:
    """Upright, in 8-bit RGB. `scaling` names the rule that gave its levels."""

    image: Image.Image
    scaling: str = EIGHT_BITS


def check_size(width: int, height: int) -> None:
    """To be called on the header's word, before any pixel is read."""
    if width * height > MAX_PIXELS:
        raise BadImage(TOO_LARGE)
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise BadImage(f"one side of the image is over {MAX_ASPECT} times the other; crop it")


def flattened(image: Image.Image) -> Image.Image:
    """In RGB, on black where it is transparent: what lies hidden there is not what its owner sees."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    image, ground = image.convert("RGBA"), Image.new("RGB", image.size)
    ground.paste(image, mask=image)
    return ground


def scaled(
    values: np.ndarray, settings: Decoding, own_range: tuple[float, float] | None, *, inverted: bool = False
) -> Picture:
    """Map `values` linearly to 0-255. `own_range` is black and white by the file's own account."""
    if not np.isfinite([values.min(), values.max()]).all():
        raise BadImage("some pixels are not finite numbers; fill them in")
    if settings.intensity == "image":
        low, high, rule = float(values.min()), float(values.max()), "each image's darkest to brightest"
    else:
        low, high = (
            (own_range or _usual_range(values)) if settings.intensity == "file" else settings.intensity
        )
        rule = f"{low:g} to {high:g}"
    levels: np.ndarray = values.astype(np.float64 if values.itemsize > 2 else np.float32)
    levels -= low
    levels *= 255 / ((high - low) or 1)
    eight_bits = levels.clip(0, 255, out=levels).round(out=levels).astype(np.uint8)
    return Picture(Image.fromarray(255 - eight_bits if inverted else eight_bits).convert("RGB"), rule)


def _usual_range(values: np.ndarray) -> tuple[float, float]:
    """For a type that says nothing of its range: only the two that arrays of pixels customarily have."""
    for top in (1, 255) if values.dtype.kind in "fb" else (255,):
        if values.min() >= 0 and values.max() <= top:
            return 0, top
    raise BadImage(
        "the pixels' range is unknown; set data.decoding.intensity to image, or to the values of black "
        "and white, as in [0, 4095]"
    )
