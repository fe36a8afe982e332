"""A result in short, as the terminal and a notebook show it: its main tables, and what to know of them."""

from collections.abc import Iterator

from fairray.config.arms import OWN_ARM
from fairray.evaluation.tasks import LABEL
from fairray.evaluation.wording import describe_requirement, points, sentence
from fairray.report.tables.patients import patients_table
from fairray.report.tables.results import arms_table, audit_tables, comparison_tables, verdict_of
from fairray.report.tables.table import Table
from fairray.results import Audit, Comparison


def main_tables(result: Audit | Comparison) -> list[Table]:
    if isinstance(result, Audit):
        tables, names = audit_tables(result, by_finding=False), ("performance", "predictive-values", "gaps")
    elif result.arms:
        return [arms_table(result)]
    else:
        tables, names = comparison_tables(result, in_full=False), ("comparison", "gaps", "performance")
    return [tables[name] for name in (*names, "findings", "sites", "case-mix") if name in tables]


def opening(result: Audit | Comparison) -> tuple[list[str], list[Table]]:
    """What comes before all else: the verdict with its one sentence, and the errors in patients."""
    if isinstance(result, Audit) or result.arms:
        return [], []
    table = patients_table(result)
    return [f"Verdict: {result.verdict}. {result.headline}".strip()], [table] * bool(table.rows)


def in_words(comparison: Comparison) -> list[str]:
    """For a place that shows no tables."""
    return [*opening(comparison)[0], *conclusions(comparison)]


def conclusions(result: Audit | Comparison, candidate: str = OWN_ARM) -> Iterator[str]:
    """The verdict's reason, and whatever could make a table mislead.

    `candidate` names the job's own among arms.
    """
    if isinstance(result, Audit):
        for name, finding in {LABEL: result, **(result.findings or {})}.items():
            if reason := finding.collapsed_reason:
                yield f"{f'{name}: {reason}' if name else sentence(reason)}. A small gap then means nothing."
        if isinstance(result.threshold, float):
            yield f"Threshold: {result.threshold:.4g}."
        if flagged := result.estimate("unfamiliar").value:
            yield f"In use, {points(flagged)}% of these images would be flagged as unfamiliar."
        yield from map(describe_requirement, result.requirements)
    elif result.arms:
        for name, arm in result.every_arm(candidate).items():
            yield " ".join(
                [f"{name}: {verdict_of(arm)}. {arm.headline}".strip(), arm.reason, *remarks_on(arm, result)]
            )
        yield from shared_caveats(result)
    else:
        yield from filter(None, [result.reason, result.advice, *result.caveats])


def shared_caveats(study: Comparison) -> list[str]:
    """The caveats that every arm has, which are printed once."""
    return [text for text in study.caveats if all(text in arm.caveats for arm in (study.arms or {}).values())]


def remarks_on(arm: Comparison, study: Comparison) -> list[str]:
    return [text for text in (arm.advice, *arm.caveats) if text and text not in shared_caveats(study)]
