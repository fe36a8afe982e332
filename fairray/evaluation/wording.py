"""The words that verdicts and reports use for figures."""

from collections.abc import Iterable

NAMES = {
    "eodds": "error-rate gap",
    "dpd": "selection-rate gap",
    "auc_gap": "AUC gap",
    "recall_gap": "recall gap",
    "auc": "AUC",
    "es_auc": "equity-scaled AUC",
    "es_accuracy": "equity-scaled accuracy",
    "worst_auc": "worst group's AUC",
    "worst_recall": "worst group's recall",
}


def name_of(figure: str) -> str:
    return NAMES.get(figure, figure.replace("_", " "))


def points(fraction: float, signed: bool = False) -> str:
    """A fraction in points out of 100. A small change keeps the digits that show its sign."""
    digits = 2 if 0 < abs(fraction) < 0.0005 and signed else 1
    return f"{fraction * 100:{'+' if signed and fraction else ''}.{digits}f}"


def span(interval: list[float], signed: bool = False) -> str:
    return f"{points(interval[0], signed)} to {points(interval[1], signed)}"


def listing(items: Iterable[object]) -> str:
    """a, b and c"""
    *first, last = map(str, items)
    return f"{', '.join(first)} and {last}" if first else last


def groups_named(names: list[str]) -> str:
    return f"group{'s' if len(names) > 1 else ''} " + listing(f'"{name}"' for name in names)
