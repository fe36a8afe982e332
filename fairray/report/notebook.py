"""Results as a notebook shows them."""

from fairray.report.figures import plots_of_audit, plots_of_verdict
from fairray.report.overview import conclusions, main_tables, opening
from fairray.report.page import render
from fairray.results import Audit, Comparison, Result


def as_html(result: Result) -> str | None:
    """None for other results, such as a site's changes, which a notebook then shows as text."""
    if not isinstance(result, Audit | Comparison):
        return None
    plots = plots_of_audit(result) if isinstance(result, Audit) else plots_of_verdict(result)
    shown = [plots["arms"]] if "arms" in plots else plots.values()
    return render(
        "notebook.html",
        opening=opening(result),
        conclusions=conclusions(result),
        tables=main_tables(result),
        plots=shown,
    )
