"""Train, validation and test: drawn by subject, or read from a column and checked."""

import hashlib

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fairray.config.data import Column
from fairray.data.groups import Groups
from fairray.data.table import Table
from fairray.data.values import read_groups

SPELLINGS = {
    "train": ["train", "training"],
    "validation": ["validation", "val", "valid"],
    "test": ["test", "testing"],
}
SPLITS = list(SPELLINGS)
CUTS = (0.6, 0.8)


def draw_splits(clusters: np.ndarray, digests: np.ndarray, seed: int) -> Groups:
    """60/20/20 by rows, keeping each cluster together.

    The draw depends on the images' content and the seed; not on labels, file names or the order of rows.
    """
    smallest_digests = pd.Series(digests).groupby(clusters).min()
    order = np.argsort(
        [hashlib.sha256(f"{seed} {digest}".encode()).hexdigest() for digest in smallest_digests]
    )
    sizes = np.bincount(clusters)[order]
    codes = np.empty(len(order), dtype=int)
    codes[order] = np.searchsorted(CUTS, (sizes.cumsum() - sizes / 2) / len(clusters))
    return Groups(codes[clusters], SPLITS)


def read_splits(table: Table, column: str, subjects: np.ndarray, digests: np.ndarray) -> Groups:
    splits = read_groups(table, Column(column=column, map=SPELLINGS))
    table.refuse(column, splits.codes < 0, f"every row needs one of {SPLITS}")
    for kind, keys in (("subject", subjects), ("image", digests)):
        spread = pd.Series(splits.codes).groupby(keys).transform("nunique")
        table.refuse(
            column, spread > 1, f"the same {kind} is in two splits, which inflates results; keep it in one"
        )
    return splits


def clusters_of(subjects: np.ndarray, lookalikes: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """A number for each set of rows that subjects and copies of an image tie together."""
    nodes, distinct = pd.factorize(subjects)
    first, second = (nodes[rows] for rows in lookalikes)
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(len(distinct), len(distinct)))
    return connected_components(graph, directed=False)[1][nodes]
