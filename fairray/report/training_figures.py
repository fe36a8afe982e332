"""How training went."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from markupsafe import Markup

from fairray.evaluation.wording import name_of
from fairray.folder import RunFolder
from fairray.report.drawing import INK, Look, label, legend, panels, svg

if TYPE_CHECKING:
    from matplotlib.figure import Figure

History = list[dict[str, Any]]
MOST_POINTS = 150


def training_curves(
    arms: Sequence[tuple[Look, Sequence[RunFolder]]], attribute: str, gap: str
) -> Markup | None:
    """None if no run took a step."""
    runs = [(look, run.history(), run.summary()) for look, folders in arms for run in folders]
    trained = [run for run in runs if any(record["kind"] == "step" for record in run[1])]
    return _draw(trained, attribute, gap) if trained else None


def step_curve(history: History, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A training metric by step; a long run is averaged in blocks."""
    steps = [(of["step"], of["metrics"].get(name)) for of in history if of["kind"] == "step"]
    blocks = np.array_split(np.array(steps, dtype=float), min(len(steps), MOST_POINTS))
    means = np.array([block.mean(axis=0) for block in blocks])
    return means[:, 0], means[:, 1]


def epoch_curve(history: History, name: str, attribute: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """A validation figure by epoch, in points; NaN, which leaves a hole, where it was not estimable."""
    epochs = [record for record in history if record["kind"] == "epoch"]
    audits = [of["validation"]["attributes"][attribute] if attribute else of["validation"] for of in epochs]
    return np.array([of["epoch"] for of in epochs]), 100 * np.array([of[name] for of in audits], dtype=float)


@svg
def _draw(figure: Figure, runs: list[tuple[Look, History, dict[str, Any]]], attribute: str, gap: str) -> None:
    from matplotlib.lines import Line2D

    quality = "auc" if runs[0][2].get("classes") else "recall"
    loss, penalty, merit, size = panels(figure, 4, 2, 1.9)
    for look, history, summary in runs:
        style: dict[str, Any] = {"color": look.colour, "linestyle": look.line, "linewidth": 1.1}
        for axes, name in (loss, "contrastive"), (penalty, "penalty"):
            axes.plot(*step_curve(history, name), **style)
        for axes, curve in (
            (merit, epoch_curve(history, quality)),
            (size, epoch_curve(history, gap, attribute)),
        ):
            axes.plot(*curve, **style)
            kept = curve[0] == summary.get("selected_epoch")
            axes.plot(
                curve[0][kept], curve[1][kept], look.marker, color=look.colour, markeredgecolor=INK, zorder=3
            )
    loss.set(title="Image-text loss on training batches", xlabel="Step")
    penalty.set(title="Distance between groups on training batches", xlabel="Step")
    merit.set(title=f"Validation {name_of(quality)}", xlabel="Epoch")
    size.set(title=label(f"Validation {name_of(gap)} by {attribute}", 44), xlabel="Epoch")
    for axes in penalty, size:
        axes.set_ylim(bottom=0)
    for axes in loss, penalty, merit, size:
        axes.locator_params(axis="x", integer=True, nbins=6, min_n_ticks=1)
        axes.grid(axis="y")
    handles = [look.handle() for look in dict.fromkeys(run[0] for run in runs)]
    kept_epoch = Line2D([], [], linestyle="none", marker="o", color=INK, markerfacecolor="white")
    kept_epoch.set_label("The epoch that was kept")
    legend(figure, [*handles, kept_epoch])
