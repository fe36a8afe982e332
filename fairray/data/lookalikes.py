"""Finds copies of one photograph, also those that were saved again and so differ in their bytes."""

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from fairray.data.cache import cached_array
from fairray.data.images import ImageStore

SIDE = 8
# In standard deviations of a thumbnail, at its most different pixel: about one level of 255 in a photograph.
TOLERANCE = 0.02
NEIGHBOURS = 4


def thumbnails(store: ImageStore, names: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """A standardised thumbnail for each row. Making them decodes every image, which finds damaged ones."""
    distinct, first_rows, positions = np.unique(digests, return_index=True, return_inverse=True)
    path = cached_array(
        "thumbnails",
        [distinct.tobytes()],
        lambda: np.stack([_thumbnail(store.load(name)) for name in names[first_rows]]),
    )
    return np.load(path)[positions]


def lookalike_pairs(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of rows that show the same picture; enough of them to tie each set of copies together."""
    distinct, first_rows, positions = np.unique(thumbnails, axis=0, return_index=True, return_inverse=True)
    distances, neighbours = KDTree(distinct).query(
        distinct, NEIGHBOURS, p=np.inf, distance_upper_bound=TOLERANCE
    )
    close = np.isfinite(distances)
    return (
        np.concatenate([np.arange(len(thumbnails)), first_rows[np.nonzero(close)[0]]]),
        np.concatenate([first_rows[positions], first_rows[neighbours[close]]]),
    )


def _thumbnail(image: Image.Image) -> np.ndarray:
    means = np.stack(
        [band.convert("F").resize((SIDE, SIDE), Image.Resampling.BOX) for band in image.split()]
    ).ravel()
    # A blank image has no shape to compare, and is told from other blank ones by its brightness.
    return (means - means.mean()) / means.std() if means.std() > 0 else means
