"""The figures that set an attribute's groups against each other."""

import numpy as np

from fairray.evaluation.tally import Figures

# A gap is the widest spread between groups in any of these figures.
GAP_PARTS = {
    "eodds": ("class_sensitivity", "class_specificity"),
    "dpd": ("class_selection_rate",),
    "auc_gap": ("auc",),
    "recall_gap": ("recall",),
}


def gap_rates(gap: str, figures: Figures) -> np.ndarray:
    """What the gap compares, as (groups, rates, draws)."""
    parts = [figures[name] for name in GAP_PARTS[gap]]
    return np.concatenate([part if part.ndim == 3 else part[:, None] for part in parts], axis=1)


def gap_size(gap: str, figures: Figures) -> np.ndarray:
    """Largest minus smallest among the groups that can be estimated; NaN with fewer than two of them."""
    rates = gap_rates(gap, figures)
    spreads = np.fmax.reduce(rates, axis=0, initial=-np.inf) - np.fmin.reduce(rates, axis=0, initial=np.inf)
    spreads[np.isfinite(rates).sum(axis=0) < 2] = np.nan
    # The false positive rate alone would pass for a small EOdds: some class must have both of its rates.
    complete = np.isfinite(spreads).reshape(len(GAP_PARTS[gap]), -1, rates.shape[-1]).all(axis=0).any(axis=0)
    return np.where(complete, np.fmax.reduce(spreads, axis=0), np.nan)


def worst(by_group: np.ndarray) -> np.ndarray:
    """The lowest among the groups that can be estimated."""
    return np.fmin.reduce(by_group, axis=0, initial=np.nan)


def equity_scaled(overall: np.ndarray, by_group: np.ndarray) -> np.ndarray:
    """overall / (1 + sum over groups of |group - overall|), from Luo et al., arXiv 2403.19949."""
    scaled = overall / (1 + np.nansum(np.abs(by_group - overall), axis=0))
    # With one group left there is no disparity to see, which must not read as none.
    return np.where(np.isfinite(by_group).sum(axis=0) < 2, np.nan, scaled)


def across_groups(overall: Figures, by_group: Figures) -> Figures:
    """An attribute's figures, each of shape (draws,)."""
    figures = {}
    if "auc" in by_group:
        figures["es_auc"] = equity_scaled(overall["auc"][0], by_group["auc"])
        figures["es_accuracy"] = equity_scaled(overall["accuracy"][0], by_group["accuracy"])
        figures["worst_auc"] = worst(by_group["auc"])
    if "recall" in by_group:
        figures["worst_recall"] = worst(by_group["recall"])
    return figures | {
        gap: gap_size(gap, by_group) for gap, parts in GAP_PARTS.items() if parts[0] in by_group
    }
