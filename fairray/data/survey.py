"""Decodes every image once, to find those that are unreadable, blank or copies of each other."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fairray.data.arrays import Part, cached_arrays, read_column
from fairray.data.decoding import BadImage, decoding_key
from fairray.data.images import ImageStore, digest_of
from fairray.data.lookalikes import SIDE, lookalike_pairs, thumbnail
from fairray.data.parallel import Stage, in_parts


@dataclass(frozen=True)
class Survey:
    """Each array but `lookalikes` has an entry for each row. Where there is a fault, the rest is void."""

    faults: np.ndarray
    # Of the file, and of the decoded picture.
    digests: np.ndarray
    pictures: np.ndarray
    scalings: np.ndarray
    # How many of the 255 levels part the darkest hundredth of the pixels from the brightest.
    contrasts: np.ndarray
    # Pairs of rows, as (pairs, 2).
    lookalikes: np.ndarray


_TYPES = {
    "faults": object,
    "pictures": np.uint64,
    "scalings": object,
    "contrasts": np.uint8,
    "small": np.float32,
}


def survey_images(store: ImageStore, names: np.ndarray, stage: Stage) -> Survey:
    digests, faults = _digests(store, names, stage)
    readable = np.flatnonzero(faults == "")
    found = {key: np.zeros(len(names), _TYPES[key]) for key in ("pictures", "scalings", "contrasts")}
    pairs = np.empty((0, 2), dtype=int)
    if len(readable):
        distinct, first, positions = np.unique(digests[readable], return_index=True, return_inverse=True)
        # Decoders warn of harmless flaws in headers, once for each image.
        with warnings.catch_warnings(action="ignore"):
            path = _surveyed(store, names[readable[first]], distinct, stage)
        for key, values in (found | {"faults": faults}).items():
            values[readable] = read_column(path, key)[positions]
        if len(decoded := np.flatnonzero(faults[readable[first]] == "")):
            pairs = readable[first][lookalike_pairs(path, "small", decoded)]
    return Survey(faults, digests, **found, lookalikes=pairs)


def _digests(store: ImageStore, names: np.ndarray, stage: Stage) -> tuple[np.ndarray, np.ndarray]:
    def attempt(name: str) -> tuple[int, str]:
        try:
            return store.digest(name), ""
        except BadImage as error:
            return 0, str(error)

    # Here, and not in each thread, is an archive indexed or found to be damaged.
    next(store.names(), None)
    positions, distinct = pd.factorize(names)
    digests, faults = np.zeros(len(distinct), np.uint64), np.empty(len(distinct), object)
    results = (result for part in in_parts(attempt, distinct, "Reading images", stage) for result in part)
    for position, result in enumerate(results):
        digests[position], faults[position] = result
    return digests[positions], faults[positions]


def _surveyed(store: ImageStore, names: np.ndarray, digests: np.ndarray, stage: Stage) -> Path:
    def examine(position: int) -> tuple[Any, ...]:
        try:
            picture = store.picture(names[position], digests[position])
        except BadImage as error:
            return str(error), 0, "", 0, np.zeros(3 * SIDE**2)
        image = picture.image
        shares = np.reshape(image.histogram(), (3, 256)).cumsum(axis=1) / (image.width * image.height)
        contrast = ((shares > 0.01) & (shares < 0.99)).sum(axis=1).max()
        identity = digest_of(f"{image.size}".encode() + image.tobytes())
        return "", identity, picture.scaling, contrast, thumbnail(image)

    def parts() -> Iterator[Part]:
        for part in in_parts(examine, range(len(names)), "Checking images", stage):
            columns = zip(_TYPES.items(), zip(*part, strict=True), strict=True)
            yield {key: np.array(values, dtype) for (key, dtype), values in columns}

    def still_true(path: Path) -> bool:
        # A fault may have gone without the file changing, as when a decoder has been installed.
        faults = read_column(path, "faults")
        return all(examine(int(position))[0] == faults[position] for position in np.flatnonzero(faults != ""))

    return cached_arrays("surveys", [decoding_key(store.decoding), digests.tobytes()], parts, still_true)
