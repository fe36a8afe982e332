"""Plots of estimates and their intervals."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fairray.evaluation.wording import name_of, title_of
from fairray.report.plots.drawing import BLUE, INK, NO_VALUE, PALE, Look, legend, name_rows, panels
from fairray.results import Comparison, Estimate, MeanMetrics, Metrics

CHANGE = Look("Change", BLUE, "D")


def by_group(figure: Figure, arms: Mapping[Look, Mapping[str, Metrics]], names: Sequence[str]) -> None:
    """A panel for each metric, a row for each group, and in it a dot for each arm."""
    groups = list(next(iter(arms.values())))
    height = len(groups) * (0.2 + 0.1 * len(arms)) + 0.2 * len(arms)
    for axes, name in zip(panels(figure, len(names), len(names), height, sharey=True), names, strict=True):
        _dots(
            axes, [(group, {look: of[group].estimate(name) for look, of in arms.items()}) for group in groups]
        )
        # A narrow axis would make a difference of a point look large.
        low, high = axes.get_xlim()
        room = max(0, 20 - (high - low)) / 2
        axes.set(xlim=(max(-3, low - room), min(103, high + room)), title=title_of(name))
        axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
    if len(arms) > 1:
        legend(figure, [look.handle(line=False) for look in arms])


def gaps_and_floors(figure: Figure, rows: Sequence[tuple[str, Look, Metrics]], gap: str) -> None:
    """For each named row, the gap over a band that reaches to its chance limit."""
    (axes,) = panels(figure, 1, 1, 0.32 * len(rows) + 0.35)
    for row, (_, _, metrics) in enumerate(rows):
        if floor := metrics.estimate(gap).floor:
            axes.barh(row, 100 * floor.p95, height=0.7, color=PALE)
        if isinstance(metrics, MeanMetrics) and metrics.gap is not None and len(metrics.gap_by_seed) > 1:
            seeds = [100 * (size or 0) for size in metrics.gap_by_seed]
            axes.plot(seeds, [row + 0.22] * len(seeds), "|", color=INK, markersize=5)
    _dots(axes, [(name, {look: metrics.estimate(gap)}) for name, look, metrics in rows])
    axes.set(xlim=(0, max(10, axes.get_xlim()[1])), xlabel="Gap between groups, in points (0 is equal)")
    legend(figure, [Patch(color=PALE, label="Up to the chance limit: what equal groups show 19 times in 20")])


def changes(figure: Figure, comparison: Comparison, guarded: list[str], of_groups: list[str]) -> None:
    """The changes from control to candidate, against zero and the margin."""
    rows = [(f"Overall {name_of(name)}", comparison.change.estimate(name)) for name in guarded]
    rows += [
        (f"{title_of(name)}: {group}", metrics.estimate(name))
        for name in of_groups
        for group, metrics in comparison.change.groups.items()
        if name in metrics.estimates and group not in comparison.too_few
    ]
    (axes,) = panels(figure, 1, 1, 0.3 * len(rows) + 0.35)
    _changes(axes, rows, comparison.margin)
    reach = 1.05 * max(map(abs, axes.get_xlim()))
    axes.set(
        xlim=(-reach, reach), xlabel="Change in points (left: the candidate is worse; right: it is better)"
    )
    legend(figure, axes)


def changes_by_arm(figure: Figure, study: Comparison, candidate: str, guarded: list[str]) -> None:
    """A panel for the gap and for each guarded metric, and in it a row for each arm."""
    names, arms = ["gap", *guarded], study.every_arm(candidate)
    for axes, name in zip(
        panels(figure, len(names), len(names), 0.34 * len(arms) + 0.6, sharey=True), names, strict=True
    ):
        rows = [(title, arm.change.estimate(name)) for title, arm in arms.items()]
        _changes(axes, rows, None if name == "gap" else study.margin)
        axes.set_title(title_of(study.gap if name == "gap" else name))
        axes.set_xlabel(f"Change in points ({'left' if name == 'gap' else 'right'} is better)")
        axes.locator_params(axis="x", nbins=5)
    legend(figure, axes)


def _changes(axes: Axes, rows: Sequence[tuple[str, Estimate]], margin: float | None) -> None:
    _dots(axes, [(name, {CHANGE: change}) for name, change in rows])
    axes.axvline(0, color=INK, linewidth=0.8, label="No change", zorder=1)
    if margin is not None:
        axes.axvline(-100 * margin, color=INK, linestyle=":", label="Largest acceptable loss", zorder=1)


def _dots(axes: Axes, rows: Sequence[tuple[str, Mapping[Look, Estimate]]]) -> None:
    """In each named row, a dot with its interval for each estimate, in points. Without one, it is hollow."""
    for row, (_, estimates) in enumerate(rows):
        for place, (look, estimate) in enumerate(estimates.items()):
            height = row + 0.3 * (place - (len(estimates) - 1) / 2)
            fill = look.colour if estimate.interval else "white"
            if ends := estimate.interval:
                axes.plot([100 * end for end in ends], [height] * 2, color=look.colour, solid_capstyle="butt")
            if estimate.value is not None:
                axes.plot(
                    100 * estimate.value, height, look.marker, color=look.colour, mfc=fill, markersize=5
                )
        if all(estimate.value is None for estimate in estimates.values()):
            axes.text(0.03, row, transform=axes.get_yaxis_transform(), va="center", **NO_VALUE)
    name_rows(axes, [name for name, _ in rows])
    axes.grid(axis="x")
