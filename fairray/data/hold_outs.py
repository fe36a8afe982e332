"""Splits in which a site, or one of several folds, is the test split."""

from dataclasses import replace

import numpy as np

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
    codes = np.where(test, SPLITS.index("test"), positions > TRAINING_SHARE)
    return replace(dataset, splits=Groups(codes, SPLITS))


def _rows_at(dataset: Dataset, attribute: str, site: str) -> np.ndarray:
    sites = dataset.attributes[attribute]
    if site not in sites.names:
        raise UserError(f"there is no site {site!r} to hold out; choose among {sites.names[:20]}")
    return sites.codes == sites.names.index(site)
