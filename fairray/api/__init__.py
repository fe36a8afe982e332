"""The public functions that load a job, choose where it runs, and return a typed result."""

# Whoever gets a result from `fairray`, or a folder that gives one, has imported this package.
from fairray.results import Audit, Comparison, Result
from fairray.storage.folder import RunFolder

__all__ = ["Audit", "Comparison", "RunFolder"]


def _as_html(result: Result) -> str | None:
    from fairray.report.notebook import as_html

    return as_html(result)


Result.notebook_view = _as_html
