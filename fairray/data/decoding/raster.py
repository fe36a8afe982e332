"""JPEG, PNG, TIFF and their like, through Pillow."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from fairray.config.data import Decoding
from fairray.data.decoding.picture import (
    SEVERAL_FRAMES,
    TOO_LARGE,
    BadImage,
    Picture,
    check_size,
    flattened,
    scaled,
)

# Pillow's other decoders include some that start outside programs.
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000")
WHITE_IS_ZERO = 0


def decode_raster(content: bytes, settings: Decoding) -> Picture:
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    except Image.DecompressionBombError:
        raise BadImage(TOO_LARGE) from None
    except UnidentifiedImageError:
        raise BadImage("not a readable image; save it as JPEG, PNG, TIFF, DICOM or npz") from None
    check_size(*image.size)
    _check_single(image)
    tags = dict(getattr(image, "tag_v2", {}))
    deep = any(";16" in str(tile.args) for tile in image.tile) and image.format in ("PNG", "TIFF")
    # Pillow widens a 16-bit PGM to 32 bits.
    sixteen_bits = image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")
    ImageOps.exif_transpose(image, in_place=True)
    if sixteen_bits or image.mode in ("I", "F"):
        own_range = (0, 2 ** tags.get(BITSPERSAMPLE, [16])[0] - 1) if sixteen_bits else None
        inverted = tags.get(PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO
        return scaled(np.asarray(image), settings, own_range, inverted=inverted)
    if deep and settings.intensity != "file":
        raise BadImage("16-bit colour is only read over its whole range; save it as npz, or with 8 bits")
    return Picture(flattened(image), "0 to 65535") if deep else Picture(flattened(image))


def _check_single(image: Any) -> None:
    """A camera's second picture and a smaller preview are no frames; the slices of a stack are."""
    if image.format != "MPO" and getattr(image, "is_animated", False):
        width, height = image.size
        image.seek(1)
        if image.width * image.height >= width * height:
            raise BadImage(SEVERAL_FRAMES)
        image.seek(0)
