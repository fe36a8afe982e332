"""Train, validation and test: drawn by subject, or read from a column and checked."""

import hashlib

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fairray.config.data import SPLITS, Column
from fairray.data.groups import Groups
from fairray.data.tables.columns import read_groups
from fairray.data.tables.spelling import SPLIT_SPELLINGS
from fairray.data.tables.table import InputTable

CUTS = (0.6, 0.8)


def draw_splits(clusters: np.ndarray, digests: np.ndarray, seed: int) -> Groups:
    """60/20/20 by rows, keeping each cluster together."""
    return Groups(np.searchsorted(CUTS, draw_positions(clusters, digests, seed)), SPLITS)


def draw_positions(clusters: np.ndarray, digests: np.ndarray, seed: int) -> np.ndarray:
    """For each row, its cluster's place in a random order of the clusters, as a share of the rows.

    The draw depends on the images' content and the seed; not on labels, file names or the order of rows.
    """
    clusters = np.unique(clusters, return_inverse=True)[1]
    smallest_digests = pd.Series(digests).groupby(clusters).min().tolist()
    keys = (hashlib.sha256(f"{seed} {digest}".encode()).digest() for digest in smallest_digests)
    order = np.argsort(np.fromiter(keys, dtype="S32"))
    sizes = np.bincount(clusters)[order]
    positions = np.empty(len(order))
    positions[order] = (sizes.cumsum() - sizes / 2) / len(clusters)
    return positions[clusters]


def read_splits(table: InputTable, source: Column) -> Groups:
    found = read_groups(table, Column(column=source.column, map=source.map or SPLIT_SPELLINGS), required=True)
    return Groups(np.array([*map(SPLITS.index, found.names), -1])[found.codes], SPLITS)


def disagree(keys: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The rows whose key occurs with more than one code. Rows with the code -1 have no say."""
    known = codes >= 0
    nodes, distinct = pd.factorize(keys)
    some_code = np.empty(len(distinct), dtype=codes.dtype)
    some_code[nodes[known]] = codes[known]
    return known & np.isin(nodes, nodes[known & (codes != some_code[nodes])])


def clusters_of(*keys: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """A number for each set of rows that equal keys, and `pairs` of rows, tie together."""
    rows = np.arange(len(keys[0]))
    links = [pairs]
    for nodes, _ in map(pd.factorize, keys):
        links.append(np.stack([rows, np.unique(nodes, return_index=True)[1][nodes]], axis=1))
    first, second = np.concatenate(links).T
    graph = coo_array((np.ones(len(first), dtype=bool), (first, second)), shape=(len(rows), len(rows)))
    return connected_components(graph, directed=False)[1]
