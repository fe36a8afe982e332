"""Finds pictures that are copies of others, also after they were resized or saved again as JPEG."""

from collections.abc import Callable

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

# Between sketches. A photograph's copy lies about 0.01 from it, and a tiny image's about 0.1.
FARTHEST, CERTAIN = 0.15, 0.008
# Root mean square, in levels of 255 on a coarse grid. JPEG at quality 30 costs a photograph about one level,
# and different fundus or skin photographs differ by four or more.
SAME_LEVELS, SAME_LEVELS_IF_ALONE, GRID = 2.3, 3.5, 32


def resemble(sketches: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Which of `sketches` look like a copy of some picture of which only the sketch is `known`.

    Where all pictures are alike, being near one proves little: a copy is far nearer to it than to others.
    """
    nearest, fourth = KDTree(known).query(sketches, [1, 4], distance_upper_bound=3 * FARTHEST)[0].T
    return (nearest < CERTAIN) | ((nearest < FARTHEST) & (3 * nearest < fourth))


def copied_pairs(
    sketches: np.ndarray, are_apart: Callable[[int, int], bool], load: Callable[[int], Image.Image]
) -> list[tuple[int, int]]:
    """Pairs of rows that `are_apart` and show one picture. Sketches suggest them, and pixels decide."""
    # An approximate search is far faster, and still finds a neighbour that is much nearer than the rest.
    distances, neighbours = KDTree(sketches).query(sketches, 5, eps=1, distance_upper_bound=4 * FARTHEST)
    near, fourth = distances[:, :-1], distances[:, -1:]
    tolerances = {}
    for row, rank in np.argwhere((near < CERTAIN) | ((near < 2 * FARTHEST) & (1.5 * near < fourth))):
        if are_apart(*(pair := tuple(sorted((row, neighbours[row, rank]))))):
            tolerances[pair] = SAME_LEVELS_IF_ALONE if 3 * near[row, rank] < fourth[row] else SAME_LEVELS
    return [pair for pair, most in tolerances.items() if _difference(*map(load, pair)) < most]


def _difference(*images: Image.Image) -> float:
    size = min(image.size for image in images)
    side = max(1, min(GRID, min(size) // 2))
    greys = (image.convert("L").resize(size).convert("F") for image in images)
    first, second = (np.asarray(grey.resize((side, side), Image.Resampling.BOX)) for grey in greys)
    return float(np.sqrt(np.mean((first - second) ** 2)))
