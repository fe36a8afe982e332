"""Finds pictures that are copies of others, also after they were resized or saved again as JPEG."""

from collections.abc import Callable

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

# Between sketches. A photograph's copy lies about 0.01 from it, and a tiny image's about 0.1.
CERTAIN, NEAR, FARTHEST = 0.008, 0.04, 0.15
SAMPLED, GRID = 200, 32
# Two pictures are one if they differ by less than either pair of shares: of their contrast, and of their fine
# detail. JPEG costs a photograph up to (0.03, 0.3); the most alike of different scans differ by (0.07, 0.3).
TOLERANCES = ((0.03, 0.35), (0.12, 0.2))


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
    # Along their principal axes, a tree rules most rows out at once.
    points = sketches.astype(float) @ np.linalg.eigh(sketches.T.astype(float) @ sketches)[1]
    tree = KDTree(points)
    # Decoding is slow, so only rows that are much nearer than fourth neighbours usually are get compared.
    usual = np.median(tree.query(points[:: 1 + len(points) // SAMPLED], [5])[0])
    radius = np.clip(max(usual / 3, min(usual * 2 / 3, NEAR)), CERTAIN, 2 * FARTHEST)
    distances, neighbours = tree.query(points, 5, eps=0.5, distance_upper_bound=radius)
    rows, ranks = np.nonzero(np.isfinite(distances))
    pairs = {
        (min(pair), max(pair)) for pair in zip(rows.tolist(), neighbours[rows, ranks].tolist(), strict=True)
    }
    return [pair for pair in pairs if are_apart(*pair) and _are_one_picture(*map(load, pair))]


def _are_one_picture(*images: Image.Image) -> bool:
    size = min(image.size for image in images)
    grid = (max(2, min(GRID, min(size) // 2)),) * 2
    greys = (image.convert("L").resize(size).convert("F") for image in images)
    levels = np.stack([np.asarray(grey.resize(grid, Image.Resampling.BOX)) for grey in greys])
    first, second = np.diff(np.diff(levels, axis=1), axis=2)
    # The median, since an outline that all scans share has more detail than what tells them apart.
    if not (textured := (detail := np.abs(first) + np.abs(second)) > levels.std() / 100).any():
        return False
    coarse = np.sqrt(np.mean((levels[0] - levels[1]) ** 2)) / levels.std()
    fine = np.median(np.abs(first - second)[textured] / detail[textured])
    return any(coarse < of_contrast and fine < of_detail for of_contrast, of_detail in TOLERANCES)
