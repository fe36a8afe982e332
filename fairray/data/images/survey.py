"""Decodes every image once, to find those that are unreadable, blank or copies of each other."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from joblib import cpu_count
from PIL import Image
from scipy.spatial import KDTree

from fairray.config.data import Decoding
from fairray.data.images.decoding import decode, decoding_key
from fairray.data.images.picture import BadImage
from fairray.data.images.store import ImageStore, digest_of
from fairray.data.row_cache import CachedRows, Columns, Filling, RowCache, Stage, fill, filled, in_chunks

CHECKING = "Checking images"
SIDE = 8
# In standard deviations of a thumbnail, at its most different pixel: about one level of 255 in a photograph.
TOLERANCE = 0.02
NEIGHBOURS = 6
PROBES = 16
PART_ROWS = 2048
# Models store their sketches, so these must never change.
SKETCH_SIZE = 24
SKETCHING = np.random.RandomState(0).choice([-1, 1], (SIDE**2, SKETCH_SIZE)) / (SIDE * SKETCH_SIZE**0.5)
T = TypeVar("T")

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
    "digests": np.uint64,
}


def survey_images(
    store: ImageStore, names: np.ndarray, stage: Stage, run: Callable[[Filling], None] = fill
) -> Survey:
    """`run` decodes the images that the cache does not know."""
    digests, faults = _keys(store, names, stage)
    readable = np.flatnonzero(faults == "")
    found = {key: np.zeros(len(names), _TYPES[key]) for key in ("pictures", "scalings", "contrasts")}
    pairs, sketches = np.empty((0, 2), dtype=int), np.zeros((len(names), SKETCH_SIZE), np.float16)
    if len(readable):
        cached = _surveyed(store, names[readable], digests[readable], stage, run)
        if store.buckets:
            digests[readable] = cached.read(np.arange(len(readable)), "digests")
        _, first, positions = np.unique(digests[readable], return_index=True, return_inverse=True)
        cached, rows = cached.take(first), np.arange(len(first))
        for key, values in (found | {"faults": faults}).items():
            values[readable] = cached.read(rows, key)[positions]
        parts = [_sketches(cached.read(part, "small")) for part in in_chunks(rows, PART_ROWS)]
        sketches[readable] = np.concatenate(parts)[positions]
        if len(decoded := np.flatnonzero(faults[readable[first]] == "")):
            pairs = readable[first][lookalike_pairs(partial(cached.read, column="small"), decoded)]
    return Survey(faults, digests, **found, lookalikes=pairs, sketches=sketches)


def _keys(store: ImageStore, names: np.ndarray, stage: Stage) -> tuple[np.ndarray, np.ndarray]:
    def attempt(name: str) -> tuple[int, str]:
        try:
            return store.key(name), ""
        except BadImage as error:
            return 0, str(error)

    # Here, and not in each thread, is an archive indexed or found to be damaged.
    next(store.names(), None)
    positions, distinct = pd.factorize(names)
    digests, faults = np.zeros(len(distinct), np.uint64), np.empty(len(distinct), object)
    with stage("Reading images", len(distinct)) as advance:
        for start, part in zip(count(0, PART_SIZE), in_parts(attempt, distinct), strict=False):
            digests[start : start + len(part)], faults[start : start + len(part)] = zip(*part, strict=True)
            advance(len(part))
    return digests[positions], faults[positions]


def _surveyed(
    store: ImageStore, names: np.ndarray, keys: np.ndarray, stage: Stage, run: Callable[[Filling], None]
) -> CachedRows:
    cache = RowCache.named("surveys", [decoding_key(store.decoding), *[b"by version"] * bool(store.buckets)])
    filling = Filling(cache, keys, names, store, partial(_examiner, store.decoding), PART_ROWS)
    # A fault may have gone without the file changing, as when a decoder has been installed.
    if len(known := np.flatnonzero((before := cache.find(keys)).shards >= 0)):
        faulty = known[before.read(known, "faults") != ""]
        for row, fault in zip(faulty, before.read(faulty, "faults"), strict=True):
            if _examine(store.decoding, store.content_by_key(names[row], keys[row]))[0] != fault:
                before.paths[before.shards[row]].unlink(missing_ok=True)
    return filled(filling, CHECKING, stage, run)


def _examiner(decoding: Decoding, store: ImageStore, device: str) -> Callable[..., Columns]:
    def examine(names: np.ndarray, keys: np.ndarray) -> Columns:
        # Decoders warn of harmless flaws in headers, once for each image.
        with warnings.catch_warnings(action="ignore"):
            rows = range(len(names))
            parts = in_parts(
                lambda row: _examine(decoding, store.content_by_key(names[row], keys[row])), rows
            )
            columns = zip(_TYPES.items(), zip(*chain.from_iterable(parts), strict=True), strict=True)
            return {key: np.array(values, dtype) for (key, dtype), values in columns}

    return examine


def _examine(decoding: Decoding, content: bytes) -> tuple[Any, ...]:
    """One image's values, in the order of `_TYPES`."""
    try:
        picture = decode(content, decoding)
    except BadImage as error:
        return str(error), 0, "", 0, np.zeros(3 * SIDE**2), digest_of(content)
    image = picture.image
    shares = np.reshape(image.histogram(), (3, 256)).cumsum(axis=1) / (image.width * image.height)
    contrast = ((shares > 0.01) & (shares < 0.99)).sum(axis=1).max()
    identity = digest_of(f"{image.size}".encode() + image.tobytes())
    return "", identity, picture.scaling, contrast, thumbnail(image), digest_of(content)


def thumbnail(image: Image.Image) -> np.ndarray:
    bands = (band.convert("F").resize((SIDE, SIDE), Image.Resampling.BOX) for band in image.split())
    means = np.stack([np.asarray(band) for band in bands]).ravel()
    # A blank image has no shape to compare, and is told from other blank ones by its brightness.
    return (means - means.mean()) / means.std() if means.std() > 0 else means


def _sketches(thumbnails: np.ndarray) -> np.ndarray:
    return (thumbnails.reshape(-1, 3, SIDE**2).mean(axis=1) @ SKETCHING).astype(np.float16)


def lookalike_pairs(thumbnails: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Pairs among `rows` whose thumbnails show one picture; enough to tie each set together.

    Thumbnails that agree everywhere agree in a few pixels. So a tree over those finds the candidates, and
    only candidates are compared in full, which keeps the thumbnails out of memory.
    """
    sample = thumbnails(rows[:PART_ROWS])
    # One from each stretch of the thumbnail, since neighbouring pixels tell much the same.
    spreads = sample.std(axis=0).reshape(PROBES, -1)
    probed = spreads.argmax(axis=1) + spreads.shape[1] * np.arange(PROBES)
    probes = np.concatenate([thumbnails(part)[:, probed] for part in in_chunks(rows, PART_ROWS)])
    tree, pairs = KDTree(probes), []
    for start in range(0, len(rows), PART_ROWS):
        distances, neighbours = tree.query(
            probes[start : start + PART_ROWS], NEIGHBOURS, p=np.inf, distance_upper_bound=TOLERANCE
        )
        close = np.isfinite(distances)
        found = rows[np.stack([start + np.nonzero(close)[0], neighbours[close]], axis=1)]
        found = found[found[:, 0] != found[:, 1]]
        first, second = map(thumbnails, found.T)
        pairs.append(found[np.abs(first - second).max(axis=1) < TOLERANCE])
    return np.concatenate(pairs)


def in_parts(function: Callable[[Any], T], items: Sequence[Any] | np.ndarray) -> Iterator[list[T]]:
    """`function` of each item, in order, `PART_SIZE` at a time. Only a few parts are ever held."""
    threads = min(cpu_count(), MAX_THREADS)
    pending: deque[Future[list[T]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(items), PART_SIZE):
            pending.append(pool.submit(list, map(function, items[start : start + PART_SIZE])))
            while len(pending) > (threads if start + PART_SIZE < len(items) else 0):
                yield pending.popleft().result()
