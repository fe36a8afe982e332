"""The trials of a search: accuracy against the gap, and the map of lambda by epsilon."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from fairray.evaluation.wording import name_of
from fairray.report.plots.drawing import BLUE, GREY, INK, ORANGE, PALE, legend
from fairray.results import TrialRow

MOST_NUMBERED = 40
LOOKS: dict[str, dict[str, Any]] = {
    "Control": {"marker": "s", "s": 60, "color": ORANGE},
    "Winner": {"marker": "*", "s": 260, "color": BLUE},
    "Qualifies": {"marker": "o", "s": 45, "color": BLUE},
    "Does not qualify": {"marker": "X", "s": 50, "color": GREY},
    "Stopped early": {"marker": "v", "s": 45, "color": PALE},
}


def trade_off(figure: Figure, trials: list[TrialRow], accuracy: str, gap: str, margin: float) -> None:
    figure.set_figheight(4)
    axes, front = figure.subplots(), list[tuple[float, float]]()
    placed = [
        (trial, (_points(trial, "gap"), _points(trial, accuracy))) for trial in _measured(trials, accuracy)
    ]
    usable = (place for trial, place in placed if trial.status == "finished" and trial.converged)
    for place in sorted(usable, key=lambda place: (place[0], -place[1])):
        if not front or place[1] > front[-1][1]:
            front.append(place)
    axes.step(*np.reshape(front, (-1, 2)).T, where="post", color=INK, lw=1, label="Pareto front")
    if (control := trials[0].estimate(accuracy).value) is not None:
        axes.axhline(100 * (control - margin), color=ORANGE, ls=":", label="Margin")
    for trial, place in placed:
        _mark(axes, trial, place, len(trials))
    axes.set(xlabel=f"Validation {name_of(gap)} (lower is better)", ylabel=f"Validation {name_of(accuracy)}")
    axes.set_xlim(left=0)
    axes.grid()
    legend(figure, axes)


def lambda_by_epsilon(figure: Figure, trials: list[TrialRow], accuracy: str, gap: str) -> None:
    figure.set_figheight(3.6)
    placed = mapped_trials(trials, accuracy)
    for axes, key, title in zip(figure.subplots(1, 2), ("gap", accuracy), (gap, accuracy), strict=True):
        values = [_points(trial, key) for trial in placed]
        colours = ScalarMappable(
            Normalize(min(values), max(values)), "cividis_r" if key == "gap" else "cividis"
        )
        figure.colorbar(colours, ax=axes)
        for trial, value in zip(placed, values, strict=True):
            place = trial.settings["fairness.lambda"], trial.settings["fairness.epsilon"]
            _mark(axes, trial, place, len(trials), colours.cmap(colours.norm(np.array(value))))
        axes.set(xscale="log", yscale="log", xlabel="lambda", ylabel="epsilon")
        axes.set_title(f"Validation {name_of(title)}")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.margins(0.12)
        axes.grid()


def mapped_trials(trials: list[TrialRow], accuracy: str) -> list[TrialRow]:
    """Those with a place on logarithmic axes; none if epsilon was not searched."""
    keys = "fairness.lambda", "fairness.epsilon"
    return [trial for trial in _measured(trials, accuracy) if all(map(trial.settings.get, keys))]


def _measured(trials: list[TrialRow], accuracy: str) -> list[TrialRow]:
    return [trial for trial in trials if trial.gap is not None and trial.estimate(accuracy).value is not None]


def _points(trial: TrialRow, metric: str) -> float:
    return 100 * (trial.estimate(metric).value or 0)


def _mark(axes: Axes, trial: TrialRow, place: tuple[float, float], crowd: int, colour: Any = None) -> None:
    """A mark that shows a value by its `colour` is drawn larger."""
    name = outcome if (outcome := str(trial.outcome).capitalize()) in LOOKS else "Does not qualify"
    look = LOOKS[name] | ({"color": colour, "s": 2 * LOOKS[name]["s"]} if colour else {})
    axes.scatter(*place, label=name, edgecolors=INK, linewidths=0.5, zorder=3, **look)
    if crowd <= MOST_NUMBERED or name in ("Control", "Winner"):
        axes.annotate(str(trial.trial), place, xytext=(7, 5), textcoords="offset points")
