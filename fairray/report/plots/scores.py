"""Plots drawn from the predictions: ROC and calibration curves, and the distributions of scores."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from fairray.data.groups import Groups
from fairray.evaluation.counts import calibration_curve
from fairray.evaluation.predictions import Predictions
from fairray.report.plots.drawing import BLUE, INK, NO_VALUE, PALE, Look, label, legend, name_rows, panels

# More groups would not fit on a page. The tables hold every group.
MOST_GROUPS = 16
FALSE_POSITIVE_RATES = np.linspace(0, 1, 201)
BINS = 24
FEWEST_IN_A_BIN = 10
FILLED: dict[str, Any] = {"fill": True, "color": BLUE, "alpha": 0.45}
OUTLINED: dict[str, Any] = {"fill": False, "color": INK, "linewidth": 0.8}
# Each model's predictions, on each of its seeds.
Models = Mapping[Look, Sequence[Predictions]]


def drawn_groups(groups: Groups) -> list[int]:
    """The codes of the largest groups, in display order."""
    sizes = np.bincount(groups.codes + 1, minlength=len(groups.names) + 1)[1:]
    return sorted(np.argsort(-sizes, kind="stable")[:MOST_GROUPS].tolist())


def mean_roc(runs: Sequence[Predictions], rows: np.ndarray) -> np.ndarray | None:
    """Sensitivity at each false positive rate, over seeds, folds and classes; None if a class is absent."""
    curves = []
    for run in (judged for each in runs for judged in each.judged):
        assert run.labels is not None and run.scores is not None
        for target, scores in zip(run.task.targets, run.scores.reshape(len(run), -1).T, strict=True):
            if target not in run.labels:
                continue
            positive = run.labels == target
            folds = (rows & (run.labels >= 0) & (run.fold_codes == fold) for fold in range(run.fold_count))
            if not (mixed := [kept for kept in folds if positive[kept].any() and not positive[kept].all()]):
                return None
            for kept in mixed:
                # Counted from the highest score down, with tied rows taken together.
                levels = np.unique(-scores[kept], return_inverse=True)[1] + 1
                false, true = (np.bincount(levels, side[kept]).cumsum() for side in (~positive, positive))
                curves.append(np.interp(FALSE_POSITIVE_RATES, false / false[-1], true / true[-1]))
    return np.mean(curves, axis=0) if curves else None


def roc_curves(figure: Figure, models: Models, attribute: str) -> None:
    titles = "False positive rate (100 minus specificity)", "Sensitivity"
    for axes, rows in _squares(figure, models, attribute, *titles):
        for look, runs in models.items():
            if (curve := mean_roc(runs, rows)) is None:
                axes.text(50, 50, ha="center", **NO_VALUE)
                break
            style: dict[str, Any] = {"color": look.colour, "clip_on": False}
            axes.plot([0, *100 * FALSE_POSITIVE_RATES], [0, *100 * curve], look.line, **style)
            first, *others = runs[0].judged
            if first.task.has_threshold and not others and first.decisions is not None:
                sides = [rows & (first.labels == code) for code in (0, 1)]
                rates = [[np.asarray(run.judged[0].decisions)[side].mean() for side in sides] for run in runs]
                axes.plot(*100 * np.mean(rates, axis=0), look.marker, mec="white", ms=8, zorder=3, **style)


def calibration_curves(figure: Figure, models: Models, attribute: str) -> None:
    """A marker's area is its bin's share of the rows, and that of a sparse bin is hollow."""
    multiclass = next(iter(models.values()))[0].task.scores_each_class
    titles = ("Highest score", "Share that is right") if multiclass else ("Score", "Share that is positive")
    for axes, rows in _squares(figure, models, attribute, *titles):
        for look, runs in models.items():
            bins = calibration_curve(runs, rows) or []
            if sum(each.count for each in bins) < 2 * len(runs):
                axes.text(50, 50, ha="center", **NO_VALUE)
                break
            counts, x, y = np.array([[of.count, 100 * of.score, 100 * of.frequency] for of in bins]).T
            fills = np.where(counts >= FEWEST_IN_A_BIN * len(runs), look.colour, "none")
            style: dict[str, Any] = {"marker": look.marker, "facecolors": fills, "edgecolors": look.colour}
            axes.plot(x, y, look.line, color=look.colour, linewidth=0.8)
            axes.scatter(x, y, 8 + 110 * counts / counts.sum(), lw=0.7, clip_on=False, zorder=3, **style)


def _squares(
    figure: Figure, models: Models, attribute: str, across: str, up: str
) -> Iterator[tuple[Axes, np.ndarray]]:
    """A panel for each group, with its rows, so that no two groups need telling apart by colour."""
    codes = drawn_groups(groups := next(iter(models.values()))[0].attributes[attribute])
    figure.supxlabel(across, fontsize=8.5)
    figure.supylabel(up, fontsize=8.5)
    legend(figure, [look.handle() for look in models])
    for axes, code in zip(panels(figure, len(codes), min(4, len(codes)), 2.05), codes, strict=True):
        axes.plot([0, 100], [0, 100], color=PALE, linewidth=1)
        axes.set(xlim=(0, 100), ylim=(0, 100), xticks=(0, 50, 100), yticks=(0, 50, 100), box_aspect=1)
        axes.set_title(label(groups.names[code], 18))
        yield axes, groups.codes == code


def distributions(figure: Figure, models: Mapping[Look, Predictions], attribute: str) -> None:
    """A column for each model, and in it a histogram for each group."""
    first = next(iter(models.values()))
    groups, binary = first.attributes[attribute], first.task.has_threshold
    codes = drawn_groups(groups)
    columns = panels(figure, len(models), len(models), 0.48 * len(codes) + 0.6, sharey=True)
    for axes, (look, run) in zip(columns, models.items(), strict=True):
        values, usable, meaning = _plotted_values(run)
        edges = np.histogram_bin_edges(values[usable], BINS)
        for row, code in enumerate(codes):
            rows = usable & (groups.codes == code)
            parts = [rows & (first.labels == 1), rows & (first.labels == 0)] if binary else [rows]
            _histograms(axes, row, [values[part] for part in parts], edges)
        if run.rule.threshold is not None:
            axes.axvline(run.rule.threshold, color=INK, linestyle=":")
        name_rows(axes, [groups.names[code] for code in codes])
        axes.set(title=look.name, xlabel=meaning)
        axes.locator_params(axis="x", nbins=5)
    if binary:
        negative, positive = (label(f'Labelled "{name}"', 30) for name in first.task.classes)
        handles = [Patch(label=positive, linewidth=0, **FILLED), Patch(label=negative, **OUTLINED)]
        legend(figure, [*handles, Line2D([], [], color=INK, linestyle=":", label="Threshold")])


def _plotted_values(run: Predictions) -> tuple[np.ndarray, np.ndarray, str]:
    if run.labels is None or run.scores is None:
        assert run.similarity is not None
        return run.similarity, np.ones(len(run), dtype=bool), "Similarity of an image to its own text"
    if run.task.scores_each_class:
        return run.scores[np.arange(len(run)), run.labels], run.labels >= 0, "Score for the true class"
    return run.scores, run.labels >= 0, "Score"


def _histograms(axes: Axes, row: int, parts: list[np.ndarray], edges: np.ndarray) -> None:
    """The first part filled and the second in outline, with equal areas."""
    shares = [np.histogram(part, edges)[0] / max(len(part), 1) for part in parts]
    base, tallest = row + 0.42, float(np.max(shares)) or 1.0
    for share, style in zip(shares, (FILLED, OUTLINED), strict=False):
        if share.any():
            axes.stairs(base - 0.8 * share / tallest, edges, baseline=base, **style)
