"""The trials of a search: accuracy against the gap, and the map of lambda by epsilon."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fairray.evaluation.wording import name_of
from fairray.report.plots.drawing import BLUE, GREY, INK, ORANGE, PALE, legend
from fairray.results import TrialRow

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_NUMBERED = 40
LOOKS: dict[str, dict[str, Any]] = {
    "Control": {"marker": "s", "s": 60, "color": ORANGE},
    "Winner": {"marker": "*", "s": 260, "color": BLUE},
    "Qualifies": {"marker": "o", "s": 45, "color": BLUE},
    "Does not qualify": {"marker": "X", "s": 50, "color": GREY},
    "Stopped early": {"marker": "v", "s": 45, "color": PALE},
}


def pareto_front(rows: list[TrialRow], accuracy: str) -> list[TrialRow]:
    """The finished trials that no other beats on both the gap and accuracy, from the smallest gap up."""
    front: list[TrialRow] = []
    usable = (row for row in _measured(rows, accuracy) if row.status == "finished" and row.converged)
    for row in sorted(usable, key=lambda row: (row["gap"], -row[accuracy])):
        if not front or row[accuracy] > front[-1][accuracy]:
            front.append(row)
    return front


def draw_trade_off(figure: Figure, rows: list[TrialRow], accuracy: str, gap: str, margin: float) -> None:
    figure.set_figheight(4)
    axes, front = figure.subplots(), pareto_front(rows, accuracy)
    axes.step(
        _column(front, "gap"), _column(front, accuracy), where="post", color=INK, lw=1, label="Pareto front"
    )
    if rows[0][accuracy] is not None:
        axes.axhline(100 * (rows[0][accuracy] - margin), color=ORANGE, ls=":", label="Margin")
    for name, members in _by_look(_measured(rows, accuracy)).items():
        places = _column(members, "gap"), _column(members, accuracy)
        axes.scatter(*places, label=name, edgecolors=INK, linewidths=0.5, zorder=3, **LOOKS[name])
        _number(axes, members, *places, crowd=len(rows))
    axes.set(xlabel=f"Validation {name_of(gap)} (lower is better)", ylabel=f"Validation {name_of(accuracy)}")
    axes.set_xlim(left=0)
    axes.grid()
    legend(figure, axes.get_legend_handles_labels()[0])


def draw_map(figure: Figure, rows: list[TrialRow], accuracy: str, gap: str) -> None:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    figure.set_figheight(3.6)
    placed = mapped_rows(rows, accuracy)
    for axes, key, title in zip(figure.subplots(1, 2), ("gap", accuracy), (gap, accuracy), strict=True):
        values = _column(placed, key)
        colours = ScalarMappable(
            Normalize(min(values), max(values)), "cividis_r" if key == "gap" else "cividis"
        )
        figure.colorbar(colours, ax=axes)
        for name, members in _by_look(placed).items():
            places = [row["fairness.lambda"] for row in members], [row["fairness.epsilon"] for row in members]
            look = LOOKS[name] | {"color": colours.to_rgba(_column(members, key)), "s": 2 * LOOKS[name]["s"]}  # type: ignore[arg-type]
            axes.scatter(*places, edgecolors=INK, linewidths=0.5, zorder=3, **look)
            _number(axes, members, *places, crowd=len(rows))
        axes.set(
            xscale="log",
            yscale="log",
            xlabel="lambda",
            ylabel="epsilon",
            title=f"Validation {name_of(title)}",
        )
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.margins(0.12)
        axes.grid()


def mapped_rows(rows: list[TrialRow], accuracy: str) -> list[TrialRow]:
    """Those with a place on logarithmic axes; none if epsilon was not searched."""
    return [
        row for row in _measured(rows, accuracy) if row["fairness.lambda"] and row.get("fairness.epsilon")
    ]


def _measured(rows: list[TrialRow], accuracy: str) -> list[TrialRow]:
    return [row for row in rows if row["gap"] is not None and row[accuracy] is not None]


def _column(rows: list[TrialRow], key: str) -> list[float]:
    return [100 * row[key] for row in rows]


def _by_look(rows: list[TrialRow]) -> dict[str, list[TrialRow]]:
    names = [row["outcome"].capitalize() for row in rows]
    names = [name if name in LOOKS else "Does not qualify" for name in names]
    return {
        look: [row for row, name in zip(rows, names, strict=True) if name == look]
        for look in LOOKS
        if look in names
    }


def _number(axes: Axes, rows: list[TrialRow], xs: list[float], ys: list[float], crowd: int) -> None:
    for row, x, y in zip(rows, xs, ys, strict=True):
        if crowd <= MOST_NUMBERED or row["outcome"] in ("control", "winner"):
            axes.annotate(str(row.trial), (x, y), xytext=(7, 5), textcoords="offset points")
