"""How a model was fitted: the course of its training, and what each strength of a refit cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fairray.config import Job
from fairray.evaluation.tasks import task_of
from fairray.evaluation.wording import name_of
from fairray.report.plots.drawing import BLUE, GREY, INK, ORANGE, PALE, Look, label, legend, panels
from fairray.results import RefitSummary
from fairray.storage.folder import RunFolder

# A longer run's steps are averaged in blocks.
MOST_POINTS = 150
KEPT: dict[str, Any] = {"label": "Kept", "color": BLUE, "mec": INK, "mew": 0.5, "zorder": 4}
BY_STEP = {
    "contrastive": "Image-text loss",
    "penalty": "Distance between groups",
    "penalty_gradient_share": "The penalty's share of the gradient",
}


def training(figure: Figure, job: Job, runs: Sequence[tuple[Look, RunFolder]]) -> None:
    """A value that was not measured, or is not estimable, leaves a hole in its curve."""
    headline, gap, attribute = task_of(job).headline, str(job.comparison.gap), job.comparison.first_attribute
    by_epoch = {
        f"Validation {name_of(headline)}": ("validation", headline),
        f"Training rows' {name_of(gap)} by {attribute}": ("training", gap),
        f"Validation {name_of(gap)} by {attribute}": ("validation", gap),
    }
    every = _, penalty, share, _, training_gap, validation_gap = panels(figure, 6, 3, 1.9)
    training_gap.sharey(validation_gap)
    for look, run in runs:
        history, kept = run.history(), run.summary().selected_epoch
        style: dict[str, Any] = {"color": look.colour, "linestyle": look.line, "linewidth": 1.1}
        for axes, name in zip(every, BY_STEP, strict=False):
            if steps := [(entry.step, entry.metrics.get(name)) for entry in history if entry.kind == "step"]:
                blocks = np.array_split(np.array(steps, dtype=float), min(len(steps), MOST_POINTS))
                axes.plot(*np.array([block.mean(axis=0) for block in blocks]).T, **style)
        for axes, (rows, name) in zip(every[3:], by_epoch.values(), strict=True):
            audits = {entry.epoch: audit for entry in history if (audit := getattr(entry, rows))}
            epochs = np.array(list(audits))
            values = 100 * np.array([audit.metric(name, attribute) for audit in audits.values()], dtype=float)
            axes.plot(epochs, values, **style)
            is_kept = epochs == kept
            axes.plot(epochs[is_kept], values[is_kept], look.marker, color=look.colour, mec=INK, zorder=3)
    for axes, title in zip(every, [*BY_STEP.values(), *by_epoch], strict=True):
        axes.set(title=label(title, 32), xlabel="Epoch" if title in by_epoch else "Step")
        axes.locator_params(axis="x", integer=True, nbins=6, min_n_ticks=1)
        axes.grid(axis="y")
    if all(np.isnan(line.get_ydata()).all() for line in share.lines):
        share.text(0.5, 0.5, "No penalty was measured", ha="center", transform=share.transAxes)
        share.set_axis_off()
    for axes in penalty, share, validation_gap:
        axes.set_ylim(bottom=0)
    marker = Line2D([], [], ls="none", marker="o", color=INK, mfc="white", label="The epoch that was kept")
    legend(figure, [*(look.handle() for look in dict(runs)), marker])


def trade_off(figure: Figure, job: Job, refits: list[RefitSummary]) -> None:
    """A curve for each run, in points and against its own plain head."""
    guarded, alone = task_of(job).guarded, len(refits) == 1
    floors = [100 * floor.mean for refit in refits if (floor := refit.path[0].gap_floor)]
    for axes, name in zip(panels(figure, len(guarded), 2, 2.8), guarded, strict=True):
        for refit in refits:
            gaps, values = (
                100 * np.array([[of.gap, of.estimate(name).value] for of in refit.path], dtype=float).T
            )
            changes, refused = values - values[0], np.array([bool(point.objection) for point in refit.path])
            kept = refit.path.index(refit.kept)
            axes.plot(gaps, changes, color=BLUE, lw=1 if alone else 0.4, marker="." * alone or None)
            axes.plot(gaps[refused], changes[refused], "x", color=GREY, ms=7 if alone else 3, label="Refused")
            axes.plot(gaps[0], 0, "s", color=ORANGE, label="Plain head")
            axes.plot(gaps[kept], changes[kept], "*", ms=14 if alone else 8, **KEPT)
        if job.fairness.max_loss is not None:
            axes.axhline(-100 * job.fairness.max_loss, color=ORANGE, ls=":", label="What may be lost")
        if floors:
            axes.axvspan(0, float(np.mean(floors)), color=PALE, label="Typical gap by chance")
        axes.set(xlabel=f"Held-out {name_of(str(job.comparison.gap))}", title=f"Change in {name_of(name)}")
        axes.set_xlim(left=0)
        axes.grid()
    legend(figure, axes)
