"""The words that verdicts, reports and the terminal use for metrics."""

from collections.abc import Iterable, Sequence

from fairray.results import Estimate, Monitoring, Requirement

NAMES = {
    "eodds": "error-rate gap",
    "dpd": "selection-rate gap",
    "auc_gap": "AUC gap",
    "recall_gap": "recall gap",
    "auc": "AUC",
    "ppv": "positive predictive value",
    "npv": "negative predictive value",
    "es_auc": "equity-scaled AUC",
    "es_accuracy": "equity-scaled accuracy",
    "worst_auc": "worst group's AUC",
    "worst_recall": "worst group's recall",
    "unfamiliar": "share flagged",
}
MOST_LISTED = 8
COLLAPSED = "the model has collapsed: {}"
# Where room is short, as in a terminal.
ABBREVIATIONS = {"eodds": "EOdds", "dpd": "DPD", "es_auc": "ES-AUC", "ppv": "PPV", "npv": "NPV"}


def name_of(metric: str) -> str:
    return NAMES.get(metric, metric if '"' in metric else metric.replace("_", " "))


def of_class(rate: str, name: str) -> str:
    """The metric of one of three classes or more."""
    return f'{rate} for "{name}"'


def title_of(metric: str) -> str:
    return sentence(name_of(metric))


def short_name(metric: str) -> str:
    return ABBREVIATIONS.get(metric) or name_of(metric)


def points(fraction: float | None, signed: bool = False) -> str:
    """A fraction in points out of 100. A small change keeps the digits that show its sign."""
    if fraction is None:
        return "n/a"
    # Changes that cancel leave a rounding error, which has no sign worth showing.
    fraction = round(fraction, 12) + 0.0
    digits = 2 if 0 < abs(fraction) < 0.0005 and signed else 1
    return f"{fraction * 100:{'+' if signed and fraction else ''}.{digits}f}"


def amount(count: float) -> str:
    """A count, or a mean of counts."""
    return f"{count:,.1f}".removesuffix(".0")


def counted(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'s' * (number != 1)}"


def span(interval: list[float], signed: bool = False) -> str:
    return f"{points(interval[0], signed)} to {points(interval[1], signed)}"


def in_points(estimate: Estimate, signed: bool = False) -> str:
    """With its interval, if it has one."""
    return points(estimate.value, signed) + (
        f" ({span(estimate.interval, signed)})" if estimate.interval else ""
    )


def listing(items: Iterable[object]) -> str:
    """a, b and c"""
    *first, last = map(str, items)
    return f"{', '.join(first)} and {last}" if first else last


def groups_named(names: list[str]) -> str:
    return f"group{'s' if len(names) > 1 else ''} " + listing(f'"{name}"' for name in names)


def about_findings(judged: Sequence[str]) -> str:
    """What the overall figures of a task with findings are."""
    if len(judged) == 1:
        return f'for finding "{judged[0]}"'
    return f"as a mean over {listing(judged) if len(judged) <= 5 else f'{len(judged)} findings'}"


def describe_requirement(required: Requirement) -> str:
    bound, is_gap = f"{100 * required.bound:g}", required.metric == "gap"
    if is_gap:
        demand = f"the gap by {required.attribute} is at most {bound} points"
    else:
        demand = f"{required.metric} of {bound}% in every group" + f", for {required.finding}" * bool(
            required.finding
        )
    found = f"{'It' if is_gap else 'The lowest'} is {points(required.value)}"
    if groups := required.groups[:MOST_LISTED]:
        more = [f"{len(required.groups) - len(groups)} more"] * (len(required.groups) > len(groups))
        found += f"; it is {required.status} for {listing([*groups, *more])}"
    control = f" For the control it is {required.control}." if required.control else ""
    return f"Requirement {required.status}: {demand}. {found}.{control}"


def describe_rows(found: Monitoring) -> str:
    skipped = listing([f"{count:,} for a {reason}" for reason, count in found.skipped.items()] or ["none"])
    return f"{found.count:,} images were scored. Skipped: {skipped}."


def telling_site(auc: float, label: str = "the label") -> str:
    return (
        f"The site alone predicts {label}, with an AUC of {points(auc)}. A model can score well by "
        "recognising the site, so go by the results within sites."
    )


def sentence(text: str) -> str:
    """`capitalize` would turn AUC into Auc."""
    return text[:1].upper() + text[1:]
