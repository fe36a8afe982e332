"""Splits in which a site, or one of several folds, is the test split."""

from dataclasses import replace

import numpy as np

from fairray.config import Job
from fairray.config.data import SPLITS, Data, HoldOut
from fairray.data.dataset import Dataset
from fairray.data.groups import Groups
from fairray.data.splits import CUTS, draw_positions
from fairray.errors import UserError

# Of the rows that are not test rows, as in the usual 60/20/20.
TRAINING_SHARE = CUTS[0] / CUTS[1]


def with_hold_outs(dataset: Dataset, data: Data) -> Dataset:
    if data.hold_out:
        replaced = [f"data.hold_out replaces the splits in column {data.split.column}."] if data.split else []
        dataset = replace(_held_out(dataset, data.hold_out, data), warnings=(*dataset.warnings, *replaced))
    if data.inner_hold_out:
        closed = dataset.splits.codes == SPLITS.index("test")
        dataset = _held_out(dataset.without(closed, "closed test split"), data.inner_hold_out, data)
    return dataset


def _held_out(dataset: Dataset, hold_out: HoldOut, data: Data) -> Dataset:
    test = _rows_at(dataset, str(data.site), hold_out.site) if hold_out.site else np.zeros(len(dataset), bool)
    # A subject or a picture of the test site is not to be learnt from at another.
    shared = ~test & np.isin(dataset.clusters, dataset.clusters[test])
    dataset, test = dataset.without(shared, "subject or picture of the test site"), test[~shared]
    positions = np.zeros(len(dataset))
    if not test.all():
        positions[~test] = draw_positions(dataset.clusters[~test], dataset.digests[~test], data.split_seed)
    if hold_out.fold and hold_out.of:
        parts = positions * hold_out.of
        test = parts.astype(int) == hold_out.fold - 1
        # Round the circle from the fold's end, so that each fold has other validation rows.
        positions = (parts - hold_out.fold) % hold_out.of / (hold_out.of - 1)
    validation = positions > TRAINING_SHARE
    if (
        data.validation == "sites"
        and (whole := _whole_sites(dataset.take(np.flatnonzero(~test)), data)).any()
    ):
        validation[~test] = whole
    return replace(dataset, splits=Groups(np.where(test, SPLITS.index("test"), validation), SPLITS))


def inner_folds(rows: Dataset, job: Job, count: int) -> np.ndarray:
    """Each row's fold, from 0. With fewer sites than folds, some folds have no rows."""
    if job.data.validation == "sites" and (sites := _sites_by_size(rows, job.data)).any():
        return sites % count
    # Once towers have trained, every fold needs its share of the rows that they did not see.
    parts, positions = rows.splits.codes * bool(job.train.epochs), np.zeros(len(rows))
    for own in (parts == part for part in np.unique(parts)):
        positions[own] = draw_positions(rows.clusters[own], rows.digests[own], job.train.seed)
    return (positions * count).astype(int)


def _sites_by_size(rows: Dataset, data: Data) -> np.ndarray:
    """Each row's site, numbered from the largest. A subject of several sites stays with its first."""
    _, first, clusters = np.unique(rows.clusters, return_index=True, return_inverse=True)
    own = rows.attributes[str(data.site)].codes[first][clusters]
    _, sites, sizes = np.unique(own, return_inverse=True, return_counts=True)
    return np.argsort(np.argsort(-sizes, kind="stable"))[sites]


def _whole_sites(rows: Dataset, data: Data) -> np.ndarray:
    """The rows of the sites that come nearest to validation's share of each class, if any have them all."""
    if not len(rows):
        return np.zeros(0, dtype=bool)
    sites = _sites_by_size(rows, data)
    labels = [of.codes for of in (rows.labels, *rows.findings.values()) if of] or [np.zeros(len(rows), int)]
    counts = [np.bincount(sites, of == code) for of in labels for code in np.unique(of[of >= 0])]
    before = np.pad(np.cumsum(counts, axis=1), ((0, 0), (1, 0)))
    first, end = np.triu_indices(before.shape[1], 1)
    shares = (before[:, end] - before[:, first]) / before[:, -1:]
    distances = np.where((shares > 0) & (shares < 1), np.abs(shares - (1 - TRAINING_SHARE)), np.inf).max(
        axis=0
    )
    best = distances.argmin()
    return (sites >= first[best]) & (sites < end[best]) & np.isfinite(distances[best])


def _rows_at(dataset: Dataset, attribute: str, site: str) -> np.ndarray:
    sites = dataset.attributes[attribute]
    if site not in sites.names:
        raise UserError(f"there is no site {site!r} to hold out; choose among {sites.names[:20]}")
    return sites.codes == sites.names.index(site)
