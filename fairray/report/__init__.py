"""report.html: one offline page about a run, a comparison or a search."""

from fairray.report.comparison import write_comparison_report
from fairray.report.run import write_run_report
from fairray.report.search import write_search_report

__all__ = ["write_comparison_report", "write_run_report", "write_search_report"]
