"""NumPy's npz and npy files. Nothing in them is ever unpickled."""

import io
import math
import zipfile
from typing import IO

import numpy as np
from numpy.lib import format as npy
from PIL import Image

from fairray.config.data import Decoding
from fairray.data.decoding.picture import BadImage, Picture, check_size, flattened, scaled

CHANNELS = (1, 3, 4)


def decode_numpy(content: bytes, settings: Decoding) -> Picture:
    if not content.startswith(b"PK"):
        return _decode(io.BytesIO(content), settings)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        if settings.array:
            chosen = [name for name in names if name == f"{settings.array}.npy"]
        else:
            chosen = [name for name in names if len(array_header(archive.open(name))[0]) > 1]
        if len(chosen) != 1:
            arrays = [name.removesuffix(".npy")[:40] for name in names[:20]]
            raise BadImage(f"set data.decoding.array to the array that is the image, among {arrays}")
        return _decode(archive.open(chosen[0]), settings)


def array_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type of an npy file's array, which is then read from its start again."""
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    file.seek(0)
    return shape, dtype


def _decode(file: IO[bytes], settings: Decoding) -> Picture:
    shape, dtype = array_header(file)
    if dtype.kind not in "biuf":
        raise BadImage("the array holds objects or text, which are never loaded; save it as numbers")
    channels_first = len(shape) == 3 and shape[0] in CHANNELS and shape[2] not in CHANNELS
    sides, channels = (shape[1:], shape[:1]) if channels_first else (shape[:2], shape[2:])
    if len(shape) not in (2, 3) or math.prod(channels) not in (CHANNELS if dtype == np.uint8 else (1, 3)):
        raise BadImage("the array is not one grey or RGB picture; save a single slice")
    check_size(*sides)
    values = npy.read_array(file, allow_pickle=False)
    values = np.moveaxis(values, 0, 2) if channels_first else values
    values = values[..., 0] if channels == (1,) else values
    if dtype == np.uint8:
        return Picture(flattened(Image.fromarray(values)))
    return scaled(values, settings, (0, 65535) if (dtype.kind, dtype.itemsize) == ("u", 2) else None)
