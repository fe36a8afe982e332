"""Group metrics with intervals and noise floors, and the verdict on whether a gap fell."""

from fairray.evaluation.auditing import audit
from fairray.evaluation.comparison import compare
from fairray.evaluation.decisions import choose_threshold
from fairray.evaluation.predictions import Groups, Predictions, read_predictions
from fairray.evaluation.probe import linear_probe
from fairray.evaluation.runs import compare_runs

__all__ = [
    "Groups",
    "Predictions",
    "audit",
    "choose_threshold",
    "compare",
    "compare_runs",
    "linear_probe",
    "read_predictions",
]
