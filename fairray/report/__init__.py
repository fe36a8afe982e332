"""Pages for readers: report.html on a run, a comparison or a search, and a model's card."""

from fairray.report.card import write_model_card
from fairray.report.comparison import write_comparison_report
from fairray.report.run import write_run_report
from fairray.report.search import write_search_report

__all__ = ["write_comparison_report", "write_model_card", "write_run_report", "write_search_report"]
