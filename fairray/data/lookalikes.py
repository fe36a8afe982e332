"""Finds copies of one photograph, also those that were saved again and so differ in their bytes."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from fairray.data.arrays import read_batches, read_rows

SIDE = 8
# In standard deviations of a thumbnail, at its most different pixel: about one level of 255 in a photograph.
TOLERANCE = 0.02
NEIGHBOURS = 6
PROBES = 16
PART_ROWS = 2048


def thumbnail(image: Image.Image) -> np.ndarray:
    bands = (band.convert("F").resize((SIDE, SIDE), Image.Resampling.BOX) for band in image.split())
    means = np.stack([np.asarray(band) for band in bands]).ravel()
    # A blank image has no shape to compare, and is told from other blank ones by its brightness.
    return (means - means.mean()) / means.std() if means.std() > 0 else means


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
