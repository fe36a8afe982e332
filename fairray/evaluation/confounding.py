"""What else than the model may lie behind a figure: the mix of cases, and the site.

With `data.case_mix`, the gap in each rate between the control's best and worst group is split in two. What
*remains* is their difference among rows of the same kind, averaged over the kinds with Mantel and Haenszel's
weights. The rest is what the mix *explains*. A row with no kind is of a kind of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fairray.config.terms import RATES
from fairray.evaluation.bootstrap import FEWEST_SUBJECTS, percentile_interval, unit_weights, with_interval
from fairray.evaluation.metrics import Tally, ratio, subject_counts
from fairray.evaluation.predictions import MISSING, Predictions
from fairray.results import CaseMix, Estimate, Metrics

# From this AUC on, a model can gain much by recognising the site.
TELLING_AUC = 0.6


def site_auc(rows: Predictions, site: str) -> float | None:
    """The AUC of scoring each row by how common each class is at its site."""
    if rows.labels is None:
        return None
    sites, labels = rows.attributes[site].codes + 1, rows.labels
    counts = np.zeros((sites.max() + 1, len(rows.task.classes)))
    np.add.at(counts, (sites[labels >= 0], labels[labels >= 0]), 1)
    shares = rows.task.from_probabilities((counts / counts.sum(axis=1, keepdims=True).clip(min=1))[sites])
    alone = replace(rows, scores=shares, folds=None, fold_rules=(), rank=None)
    area = float(Tally(alone, alone.everyone).observed()["auc"][0, 0])
    return area if np.isfinite(area) else None


def case_mix(
    control: Sequence[Predictions],
    candidate: Sequence[Predictions],
    attribute: str,
    resamples: int,
    seed: int,
) -> Iterator[CaseMix]:
    """For a label with two classes, or for the one finding that is judged."""
    first, *others = control[0].judged
    if others or not (first.case_mix and first.task.has_threshold):
        return
    groups, kinds = first.attributes[attribute], first.case_mix.codes + 1
    subjects = subject_counts(first, groups)
    for rate, label in RATES.items():
        hits = [
            np.mean([run.judged[0].decisions == label for run in runs], axis=0)
            for runs in (control, candidate)
        ]
        codes = np.where(first.labels == label, groups.codes, MISSING)
        known = np.flatnonzero(subjects[rate] >= FEWEST_SUBJECTS)
        if len(known) < 2:
            continue
        worst, *_, best = sorted(known, key=lambda code: hits[0][codes == code].mean())
        cells = np.select([codes == best, codes == worst], [2 * kinds, 2 * kinds + 1], MISSING)
        rows, *right = _sums(first, cells, [np.ones(len(cells)), *hits], resamples, seed)
        before, after = (_split_gap(rows, arm) for arm in right)
        names = {"best": groups.names[best], "worst": groups.names[worst]}
        yield CaseMix(metric=rate, attribute=attribute, **names, control=before, candidate=after)


def _sums(
    rows: Predictions, cells: np.ndarray, values: list[np.ndarray], resamples: int, seed: int
) -> Iterator[np.ndarray]:
    """Each as (kinds, the two groups, draws). Draw 0 is the observed one."""
    from scipy.sparse import csr_array

    kept, shape = cells != MISSING, (cells.max() // 2 * 2 + 2, rows.unit_count)
    for each in values:
        matrix = csr_array((each[kept], (cells[kept], rows.units[kept])), shape=shape)
        drawn = [matrix @ weights for weights in unit_weights(rows, resamples, seed)]
        yield np.column_stack([matrix.sum(axis=1), *drawn]).reshape(-1, 2, 1 + resamples)


def _split_gap(rows: np.ndarray, hits: np.ndarray) -> Metrics:
    gap = -np.diff(ratio(hits.sum(axis=0), rows.sum(axis=0)), axis=0)[0]
    weights = np.nan_to_num(ratio(rows.prod(axis=1), rows.sum(axis=1)))
    differences = np.nan_to_num(-np.diff(ratio(hits, rows), axis=1)[:, 0])
    remaining = ratio((weights * differences).sum(axis=0), weights.sum(axis=0))
    return Metrics(
        estimates={
            name: with_interval(float(draws[0]), percentile_interval(draws[1:]))
            if np.isfinite(draws[0])
            else Estimate(None, reason="not estimable: the two groups have no kind of case in common")
            for name, draws in (("gap", gap), ("explained", gap - remaining), ("remaining", remaining))
        }
    )
