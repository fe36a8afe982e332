"""Terminal tables in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

WIDTH_IN_A_LOG = 200


def console(*, stderr: bool = False) -> Console:
    opened = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not opened.is_terminal:
        opened.width = WIDTH_IN_A_LOG
    return opened


def printable(text: Any) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(text))


def points(fraction: float | None, sign: str = "") -> str:
    return "n/a" if fraction is None else f"{100 * fraction:{sign}.1f}"


def estimate(record: dict[str, Any], key: str, sign: str = "") -> str:
    """A figure in points, with its interval if it has one."""
    interval = record.get(f"{key}_interval")
    span = f" ({points(interval[0], sign)} to {points(interval[1], sign)})" if interval else ""
    return points(record.get(key), sign) + span


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int = 1) -> Table:
    built = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, title in enumerate(header):
        built.add_column(
            printable(title), justify="left" if index < text_columns else "right", overflow="fold"
        )
    for row in rows:
        built.add_row(*map(printable, row))
    return built


def trial_table(trials: list[dict[str, Any]]) -> Table:
    rows = list(map(trial_cells, trials))
    return table(list(rows[0]) if rows else [], [list(row.values()) for row in rows], text_columns=2)


def trial_cells(trial: dict[str, Any]) -> dict[str, str]:
    cells = {"trial": str(trial["trial"]), "status": trial["status"]}
    for key, value in trial.items():
        if "." in key:
            cells[key.rpartition(".")[2]] = f"{value:.3g}" if isinstance(value, float) else str(value)
    cells["epochs"] = str(trial["epochs"])
    for key, value in trial.items():
        if key not in (*cells, "selected_epoch", "outcome", "converged", "seconds") and "." not in key:
            cells[key.replace("_", " ")] = points(value)
    return cells | {"outcome": (trial["outcome"] or "") if trial["status"] in ("finished", "failed") else ""}
