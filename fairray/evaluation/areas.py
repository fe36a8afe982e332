"""The sums behind the areas under the ROC and precision-recall curves, for many weightings of the rows.

Both classes give, for each cell of rows and each draw, the pairs in which the positive row outscores the
negative (a tie is half), and the sum of the positive rows' precisions.
"""

import numpy as np

from fairray.evaluation.predictions import MISSING


def _sort_keys(scores: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Keys that order the rows by cell and then by score, and that order without the rows of no cell."""
    keys = codes * len(scores) + np.unique(scores, return_inverse=True)[1]
    order = np.argsort(keys)
    return keys, order[codes[order] != MISSING]


class LinearArea:
    """Exact for the rows as they are, and to first order for a resample, as in DeLong's method.

    Each row's part is found once, so that a resample of a large table never goes through its rows.
    """

    def __init__(
        self, scores: np.ndarray, positive: np.ndarray, codes: np.ndarray, count: int, units: np.ndarray
    ) -> None:
        from scipy.sparse import csr_array

        keys, order = _sort_keys(scores, codes)
        keys, positive, cells = keys[order], positive[order], codes[order]
        ties = np.cumsum(np.diff(keys, prepend=-1) > 0) - 1
        edges = np.append(0, np.bincount(ties).cumsum())
        tie_starts, tie_ends = edges[ties], edges[ties + 1]
        bounds = np.searchsorted(cells, np.arange(count + 1))
        starts, ends = bounds[cells], bounds[cells + 1]

        def between(values: np.ndarray, first: np.ndarray, end: np.ndarray) -> np.ndarray:
            sums = np.append(0, np.cumsum(values))
            return sums[end] - sums[first]

        beats = between(~positive, starts, tie_starts) + between(~positive, tie_starts, tie_ends) / 2
        beaten = between(positive, tie_ends, ends) + between(positive, tie_starts, tie_ends) / 2
        hits, selected = between(positive, tie_starts, ends), (ends - tie_starts).astype(float)
        # A row counts in the precision of every positive row that does not outscore it.
        raises = between(positive * (selected - hits) / selected**2, starts, tie_ends)
        lowers = between(positive * hits / selected**2, starts, tie_ends)
        precision = np.where(positive, hits / selected + raises, -lowers)
        places = [2 * cells + positive, 2 * (count + cells) + positive, 4 * count + cells]
        parts = [np.ones(len(cells)), np.where(positive, beats, beaten), precision]
        self._count, shape = count, (5 * count, units.max() + 1)
        entries = np.concatenate(places), np.tile(units[order], len(parts))
        self._matrix = csr_array((np.concatenate(parts), entries), shape=shape)

    def sums(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count, totals = self._count, self._matrix @ np.column_stack([np.ones(len(weights)), weights])
        rows, wins = totals[: 4 * count].reshape(2, count, 2, -1)
        growth = rows[..., 1:] / np.maximum(rows[..., :1], 1)
        estimate = (wins[..., 1:] * growth[:, ::-1]).sum(axis=1) - wins[:, 0, :1] * growth.prod(axis=1)
        precisions = totals[4 * count :, 1:]
        return estimate.clip(0, rows[..., 1:].prod(axis=1)), precisions.clip(0, rows[:, 1, 1:])


class ExactArea:
    """Rows are sorted once, so that a resample costs two running sums and no sorting."""

    def __init__(
        self, scores: np.ndarray, positive: np.ndarray, codes: np.ndarray, count: int, subjects: np.ndarray
    ) -> None:
        keys, order = _sort_keys(scores, codes)
        positives, negatives = order[positive[order]], order[~positive[order]]
        self.positives = subjects[positives]
        self.passed, self.missed = _RunningSum(subjects[negatives]), _RunningSum(self.positives)
        self.below = self.passed.before(np.searchsorted(keys[negatives], keys[positives], side="left"))
        self.not_above = self.passed.before(np.searchsorted(keys[negatives], keys[positives], side="right"))
        self.first_tied = self.missed.before(np.searchsorted(keys[positives], keys[positives]))
        self.negative_bounds = self.passed.before(np.searchsorted(codes[negatives], np.arange(count + 1)))
        self.bounds = np.searchsorted(codes[positives], np.arange(count + 1))

    def sums(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Fresh memory costs more here than arithmetic does, so few arrays live at once.
        passed = self.passed(weights)
        below, beaten = passed.take(self.below, axis=0), passed.take(self.not_above, axis=0)
        # The running sums also hold the rows of the groups that come earlier.
        negatives = passed[self.negative_bounds]
        del passed
        beaten += below
        beaten *= (own := weights.take(self.positives, axis=0))
        wins, missed = self._by_group(beaten) / 2, self.missed(weights)
        positives = missed[self.missed.before(self.bounds)]
        # With the threshold just under each positive row.
        hits = missed.take(self.first_tied, axis=0, out=beaten, mode="clip")
        for group in np.flatnonzero(np.diff(self.bounds)):
            rows = slice(*self.bounds[group : group + 2])
            np.subtract(positives[group + 1], hits[rows], out=hits[rows])
            np.subtract(negatives[group + 1], below[rows], out=below[rows])
        below += hits
        hits *= own
        hits /= np.maximum(below, 1, out=below)
        return wins - np.diff(positives, axis=0) * negatives[:-1], self._by_group(hits)

    def _by_group(self, values: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(self.bounds) - 1, values.shape[1]))
        filled = np.diff(self.bounds) > 0
        sums[filled] = np.add.reduceat(values, self.bounds[:-1][filled], axis=0)
        return sums


class _RunningSum:
    """Of some subjects' weights, in each draw.

    NumPy's cumsum adds one number at a time. So the rows are cut into blocks, which are summed side by side.
    """

    BLOCK = 32

    def __init__(self, subjects: np.ndarray) -> None:
        self.blocks = len(subjects) // self.BLOCK + 1
        padded = np.zeros(self.blocks * self.BLOCK, dtype=np.int64)
        padded[1 : len(subjects) + 1] = subjects
        self.subjects = padded.reshape(self.blocks, self.BLOCK).T.copy()

    def before(self, rows: np.ndarray) -> np.ndarray:
        """Where the result has the sum of all that comes before each of these rows."""
        return rows % self.BLOCK * self.blocks + rows // self.BLOCK

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        sums = weights.take(self.subjects, axis=0)
        sums[0, 0] = 0
        for step in range(1, self.BLOCK):
            sums[step] += sums[step - 1]
        sums[:, 1:] += sums[-1, :-1].cumsum(axis=0)
        return sums.reshape(-1, weights.shape[1])
