"""Decodes every image once, to find those that are unreadable, blank or copies of each other."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from PIL import Image
from scipy.spatial import KDTree

from fairray.data.arrays import Part, cached_arrays, read_batches, read_column, read_rows
from fairray.data.images.decoding import decoding_key
from fairray.data.images.picture import BadImage
from fairray.data.images.store import ImageStore, digest_of

SIDE = 8
# In standard deviations of a thumbnail, at its most different pixel: about one level of 255 in a photograph.
TOLERANCE = 0.02
NEIGHBOURS = 6
PROBES = 16
PART_ROWS = 2048
# Models store their sketches, so these must never change.
SKETCH_SIZE = 24
SKETCHING = np.random.RandomState(0).choice([-1, 1], (SIDE**2, SKETCH_SIZE)) / (SIDE * SKETCH_SIZE**0.5)
# A copy at half the size, or at JPEG quality 50, lies about 0.01 from its original.
SKETCH_TOLERANCE = 0.04
T = TypeVar("T")
# Given a name and a total, it yields a function that counts finished units, as `Listener.stage` does.
Stage = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]

# Each thread may hold an image of the largest size.
MAX_THREADS = 8
PART_SIZE = 32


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
    # Too few numbers to give a picture back, but enough to know a copy of it.
    sketches: np.ndarray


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
    pairs, sketches = np.empty((0, 2), dtype=int), np.zeros((len(names), SKETCH_SIZE), np.float16)
    if len(readable):
        distinct, first, positions = np.unique(digests[readable], return_index=True, return_inverse=True)
        # Decoders warn of harmless flaws in headers, once for each image.
        with warnings.catch_warnings(action="ignore"):
            path = _surveyed(store, names[readable[first]], distinct, stage)
        for key, values in (found | {"faults": faults}).items():
            values[readable] = read_column(path, key)[positions]
        sketches[readable] = np.concatenate(list(map(_sketches, read_batches(path, "small"))))[positions]
        if len(decoded := np.flatnonzero(faults[readable[first]] == "")):
            pairs = readable[first][lookalike_pairs(path, "small", decoded)]
    return Survey(faults, digests, **found, lookalikes=pairs, sketches=sketches)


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


def thumbnail(image: Image.Image) -> np.ndarray:
    bands = (band.convert("F").resize((SIDE, SIDE), Image.Resampling.BOX) for band in image.split())
    means = np.stack([np.asarray(band) for band in bands]).ravel()
    # A blank image has no shape to compare, and is told from other blank ones by its brightness.
    return (means - means.mean()) / means.std() if means.std() > 0 else means


def _sketches(thumbnails: np.ndarray) -> np.ndarray:
    return (thumbnails.reshape(-1, 3, SIDE**2).mean(axis=1) @ SKETCHING).astype(np.float16)


def resemble(sketches: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Which of `sketches` look like a copy of some picture among the `known`.

    Where all pictures are alike, being near one proves little: a copy is far nearer to it than to others.
    """
    nearest, fourth = KDTree(known).query(sketches, [1, 4], distance_upper_bound=3 * SKETCH_TOLERANCE)[0].T
    return (nearest < SKETCH_TOLERANCE) & (3 * nearest < fourth)


def lookalike_pairs(path: Path, column: str, rows: np.ndarray) -> np.ndarray:
    """Pairs among `rows` of a file of thumbnails that show one picture; enough to tie each set together.

    Thumbnails that agree everywhere agree in a few pixels. So a tree over those finds the candidates, and
    only candidates are compared in full, which keeps the thumbnails out of memory.
    """
    sample = read_rows(path, column, rows[:PART_ROWS])
    # One from each stretch of the thumbnail, since neighbouring pixels tell much the same.
    spreads = sample.std(axis=0).reshape(PROBES, -1)
    probed = spreads.argmax(axis=1) + spreads.shape[1] * np.arange(PROBES)
    probes = np.concatenate([batch[:, probed] for batch in read_batches(path, column)])[rows]
    tree, pairs = KDTree(probes), []
    for start in range(0, len(rows), PART_ROWS):
        distances, neighbours = tree.query(
            probes[start : start + PART_ROWS], NEIGHBOURS, p=np.inf, distance_upper_bound=TOLERANCE
        )
        close = np.isfinite(distances)
        found = rows[np.stack([start + np.nonzero(close)[0], neighbours[close]], axis=1)]
        found = found[found[:, 0] != found[:, 1]]
        first, second = (read_rows(path, column, side) for side in found.T)
        pairs.append(found[np.abs(first - second).max(axis=1) < TOLERANCE])
    return np.concatenate(pairs)


def no_progress(name: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
    return nullcontext(lambda units: None)


def in_parts(
    function: Callable[[Any], T], items: Sequence[Any] | np.ndarray, name: str, stage: Stage
) -> Iterator[list[T]]:
    """`function` of each item, in order, `PART_SIZE` at a time. Only a few parts are ever held."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(cores or 1, MAX_THREADS)
    pending: deque[Future[list[T]]] = deque()
    with stage(name, len(items)) as advance, ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(items), PART_SIZE):
            pending.append(pool.submit(list, map(function, items[start : start + PART_SIZE])))
            while len(pending) > (threads if start + PART_SIZE < len(items) else 0):
                yield (done := pending.popleft().result())
                advance(len(done))
