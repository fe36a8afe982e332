"""The report on a search: its winner and verdict, the trade-off, and every trial."""

from pathlib import Path
from typing import Any

from fairray.folder import RunFolder
from fairray.report.comparison import write_comparison_report
from fairray.report.drawing import save_png, svg
from fairray.report.page import write_page
from fairray.report.search_figures import draw_map, draw_trade_off, mapped_rows


def write_search_report(
    folder: RunFolder,
    trials: list[dict[str, Any]],
    comparison: dict[str, Any] | None,
    control: list[RunFolder],
    candidate: list[RunFolder],
) -> Path:
    """Also writes the figures as PNG files and, if there was a winner, the full comparison."""
    job = folder.job()
    accuracy = "auc" if job.data.label else "recall"
    drawings: dict[str, tuple[Any, ...]] = {
        "pareto": (draw_trade_off, trials, accuracy, job.comparison.gap, job.comparison.margin)
    }
    if mapped_rows(trials, accuracy):
        drawings["map"] = (draw_map, trials, accuracy, job.comparison.gap)
    for name, (draw, *arguments) in drawings.items():
        save_png(folder.path / f"{name}.png", draw, *arguments)
    if comparison:
        write_comparison_report(comparison, control, candidate, folder.comparison_report_file)
    return write_page(
        "search.html",
        folder.report_file,
        job=job,
        summary=folder.summary(),
        trials=trials,
        comparison=comparison,
        settings=[key for key in trials[0] if "." in key],
        columns=[
            key
            for key in ("auc", "worst_auc", "balanced_accuracy", "recall", "worst_recall")
            if key in trials[0]
        ],
        figures={name: svg(draw)(*arguments) for name, (draw, *arguments) in drawings.items()},
    )
