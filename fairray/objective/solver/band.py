"""The matrix `exp(f(x) + g(y) - (x - y)^2 / 2)`, with a row for each y.

Sorted points send their mass near a rising curve, so the host keeps only a band of the matrix: for each block
of four rows, one run of columns. A GPU keeps it whole.
"""

from typing import NamedTuple

import numpy as np

from fairray.objective.arrays import Array
from fairray.objective.compiler import compilable, on_tensors
from fairray.objective.problem import Floats, Integers
from fairray.objective.solver import elementary

# Entries stay within exp(-300) and exp(300), because subnormal numbers slow a processor a hundredfold.
LOG_LIMIT = 300.0


class Band(NamedTuple):
    """Block `b` is `entries[4 * ends[b]:4 * ends[b + 1]]`, row by row, from column `firsts[b]`."""

    entries: Floats
    firsts: Integers
    ends: Integers
    rows: int
    columns: int
    is_transposed: bool


@compilable
def entry(exponent: float) -> float:
    return elementary.exp(
        -LOG_LIMIT if exponent < -LOG_LIMIT else LOG_LIMIT if exponent > LOG_LIMIT else exponent
    )


def _whole(x: Array, y: Array, f: Array, g: Array, depth: float) -> Array:
    """`f` too may have a row for each y."""
    return (x - y.mT).square_().mul_(-0.5).add_(g.mT).add_(f).clip_(-LOG_LIMIT, LOG_LIMIT).exp_()


@on_tensors(_whole)
def matrix(x: Array, y: Array, f: Array, g: Array, depth: float) -> Array:
    """Only entries below `exp(-depth)` are left out."""
    count = (len(y) + 3) // 4
    firsts, ends = np.empty(count, np.intp), np.zeros(count + 1, np.intp)
    for block in range(count):
        first, end = len(x), 0
        for j in range(4 * block, min(4 * block + 4, len(y))):
            for i in range(len(x)):
                is_left_out = g[j] - (x[i] - y[j]) * (x[i] - y[j]) / 2 + f[i] < -depth
                first, end = min(first, len(x) if is_left_out else i), max(end, 0 if is_left_out else i + 1)
        # A multiple of eight columns fills the processor's vectors.
        width = min((max(end - first, 0) + 7) // 8 * 8, len(x))
        firsts[block], ends[block + 1] = min(first, len(x) - width), ends[block] + width
    entries = np.empty(4 * ends[count])
    for row in range(4 * count):
        block, j = row // 4, min(row, len(y) - 1)
        width, point, potential = ends[block + 1] - ends[block], y[j], g[j]
        into, x_run, f_run = (
            entries[4 * ends[block] + row % 4 * width :],
            x[firsts[block] :],
            f[firsts[block] :],
        )
        for i in range(width):
            into[i] = entry(potential - (x_run[i] - point) * (x_run[i] - point) / 2 + f_run[i])
    return Band(entries, firsts, ends, len(y), len(x), False)


@on_tensors(lambda matrix: matrix.mT)
def transposed(band: Array) -> Array:
    return Band(band.entries, band.firsts, band.ends, band.rows, band.columns, not band.is_transposed)


@on_tensors(lambda scales, matrix: scales @ matrix, fastmath={"contract", "reassoc"})
def product(scales: Array, band: Array) -> Array:
    """`scales @ matrix`."""
    entries, firsts, ends, rows, columns, is_transposed = band
    # The rows that fill the last block up have no weight, and their sums are cut off.
    result = np.zeros(4 * len(firsts) if is_transposed else columns)
    for block in range(len(firsts)):
        # Unsigned indices need no check for counting from the end, which would stop the vectorising.
        width, first = np.uintp(ends[block + 1] - ends[block]), np.uintp(firsts[block])
        a, j = np.uintp(4 * ends[block]), 4 * block
        b, c, d = a + width, a + width + width, a + width + width + width
        if is_transposed:
            s = t = u = v = 0.0
            for i in range(width):
                scale = scales[first + i]
                s, t = s + scale * entries[a + i], t + scale * entries[b + i]
                u, v = u + scale * entries[c + i], v + scale * entries[d + i]
            result[j], result[j + 1], result[j + 2], result[j + 3] = s, t, u, v
        else:
            s, t = scales[j], scales[j + 1] if j + 1 < rows else 0.0
            u, v = scales[j + 2] if j + 2 < rows else 0.0, scales[j + 3] if j + 3 < rows else 0.0
            for i in range(width):
                result[first + i] += (
                    s * entries[a + i] + t * entries[b + i] + u * entries[c + i] + v * entries[d + i]
                )
    return result[: rows if is_transposed else columns]
