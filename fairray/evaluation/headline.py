"""The sentence that opens a verdict: who gained and who lost, in patients."""

from collections.abc import Sequence

from fairray.data.groups import MISSING_NAME
from fairray.evaluation.verdict import Ruling, rates_of
from fairray.evaluation.wording import listing, name_of, points, sentence
from fairray.results import Contrast, Evidence, Outcome, Patients

MOST_WORDS = 30
CHANGED: tuple[Outcome, ...] = ("gained", "traded", "lost")
ERRORS = {"missed": "missed case", "false_alarms": "false alarm"}


def error_change(before: Patients, after: Patients, error: str) -> int:
    """Of the rounded counts, so that a table's columns add up."""
    return int(round(getattr(after, error)) - round(getattr(before, error)))


def headline(evidence: Evidence, ruling: Ruling) -> str:
    if ruling.ground == "collapse":
        failed = "candidate" if evidence.candidate.collapsed else "control"
        return f"The {failed} collapsed, so nobody can be said to have gained."
    overall = _effect(evidence, [None], evidence)
    if evidence.same_ranking:
        return f"Only the threshold moved, which gave {overall}."
    found = {outcome for of in ruling.outcomes.values() for outcome in of.values()}
    if not found & {"gained", "traded", "lost"}:
        return f"No group clearly gained or lost; overall, the candidate gave {overall}."
    # After a trade, to say that nobody lost would mislead.
    told: list[Outcome] = (
        ["gained", "lost"] if "traded" not in found else [of for of in CHANGED if of in found]
    )
    # The forms grow shorter. Each counts both kinds of error or neither, since one alone would mislead.
    for most_named, detail in ((4, 2), (2, 2), (4, 1), (2, 1), (1, 1), (4, 0), (2, 0), (1, 0), (0, 0)):
        clauses = (_clause(outcome, evidence, ruling, most_named, detail) for outcome in told)
        text = sentence("; ".join(clauses)) + "."
        if len(text.split()) <= MOST_WORDS:
            break
    return text


def _clause(outcome: Outcome, evidence: Evidence, ruling: Ruling, most_named: int, detail: int) -> str:
    """It counts the patients of one attribute's groups, since those of two attributes overlap."""
    members = {
        attribute: names
        for attribute, of in ruling.outcomes.items()
        if (names := [name for name, own in of.items() if own == outcome])
    }
    if not members:
        return f"no group clearly {outcome}"
    # Harm to women also shows, diluted, in each age group: the attribute with the largest is its source.
    sizes = {fall.attribute: fall.size or 0 for fall in sorted(ruling.harms, key=lambda fall: fall.size or 0)}
    attribute = max(members, key=lambda name: sizes.get(name, 0) * (outcome == "lost"))
    contrast = next(of for of in evidence.guarded_attributes if of.attribute == attribute)
    groups, known = members[attribute], set(ruling.outcomes[attribute]) - {MISSING_NAME}
    unanimous = not any(({*CHANGED} - {outcome}) & {*of.values()} for of in ruling.outcomes.values())
    if len(known) > 1 and known <= set(groups) and unanimous:
        who = f"every group by {attribute}" if attribute != "group" else "every group"
    elif len(groups) > most_named:
        who = f"{len(groups)} group{'s' * (len(groups) > 1)}" + f" by {attribute}" * bool(most_named)
    else:
        named = [name for name in groups if name != MISSING_NAME]
        parts = [f"{attribute} {listing(named)}"] if named else []
        who = listing(parts + [f"patients with no recorded {attribute}"] * (MISSING_NAME in groups))
    if outcome == "lost" and (
        findings := [of.finding for of in ruling.harms if of.finding and of.group in groups]
    ):
        return f"{who} lost" + f" in {findings[0]}" * bool(most_named)
    effect = _effect(contrast, groups, evidence)
    shorter = f" ({effect.replace(' cases', '').replace(' case', '').replace(' and ', ', ')})"
    return f"{who} {outcome}" + ["", shorter, f", with {effect}"][detail]


def _effect(contrast: Contrast, groups: Sequence[str | None], evidence: Evidence) -> str:
    """In patients where there is one label with two classes, and else in points. None is everyone."""
    before, after, changes = (
        [part if group is None else part.groups[group] for group in groups]
        for part in (contrast.control, contrast.candidate, contrast.change)
    )
    if pairs := [
        (old.patients, new.patients)
        for old, new in zip(before, after, strict=True)
        if old.patients and new.patients
    ]:
        counts = {noun: sum(error_change(*pair, error) for pair in pairs) for error, noun in ERRORS.items()}
        return listing(_more_or_fewer(count, noun) for noun, count in counts.items())
    means = {
        rate: sum(of.estimate(rate).value or 0 for of in changes) / len(changes)
        for rate in rates_of(evidence)
    }
    return listing(
        f"{points(change, True)} points of {name_of(rate)}" for rate, change in list(means.items())[:2]
    )


def _more_or_fewer(count: int, noun: str) -> str:
    size = f"{abs(count):,}" if count else "no"
    return f"{size} {'fewer' if count < 0 else 'more'} {noun}{'s' * (abs(count) != 1)}"
