"""report.html: one offline page about a run or a comparison."""

from fairray.report.comparison import write_comparison_report
from fairray.report.run import write_run_report

__all__ = ["write_comparison_report", "write_run_report"]
