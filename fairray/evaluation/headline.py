"""The sentence that opens a verdict: who gained and who lost, in patients."""

from collections.abc import Sequence

from fairray.data.groups import MISSING_NAME
from fairray.evaluation.verdict import Ruling, rates_of
from fairray.evaluation.wording import listing, name_of, points, sentence
from fairray.results import Contrast, Evidence, Outcome, Patients

MOST_WORDS = 30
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
    if not any(outcome in ("gained", "lost") for of in ruling.outcomes.values() for outcome in of.values()):
        return f"No group clearly gained or lost; overall, the candidate gave {overall}."
    # Each form is shorter than the one before.
    for most_named, with_effect in ((4, True), (2, True), (1, True), (1, False), (0, False)):
        clauses = (
            _clause(outcome, evidence, ruling, most_named, with_effect) for outcome in ("gained", "lost")
        )
        text = sentence("; ".join(clauses)) + "."
        if len(text.split()) <= MOST_WORDS:
            break
    return text


def _clause(outcome: Outcome, evidence: Evidence, ruling: Ruling, most_named: int, with_effect: bool) -> str:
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
    unanimous = not any(({"gained", "lost"} - {outcome}) & {*of.values()} for of in ruling.outcomes.values())
    if len(known) > 1 and known <= set(groups) and unanimous:
        who = f"every group by {attribute}" if attribute != "group" else "every group"
    elif len(groups) > most_named and (most_named < 1 or len(groups) > 2 or with_effect):
        who = f"{len(groups)} group{'s' * (len(groups) > 1)}" + f" by {attribute}" * bool(most_named)
    else:
        named = [name for name in groups if name != MISSING_NAME]
        parts = [f"{attribute} {listing(named)}"] if named else []
        who = listing(parts + [f"patients with no recorded {attribute}"] * (MISSING_NAME in groups))
    return f"{who} {outcome}" + f", with {_effect(contrast, groups, evidence)}" * with_effect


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
    return listing(f"{points(change, True)} in {name_of(rate)}" for rate, change in list(means.items())[:2])


def _more_or_fewer(count: int, noun: str) -> str:
    size = f"{abs(count):,}" if count else "no"
    return f"{size} {'fewer' if count < 0 else 'more'} {noun}{'s' * (abs(count) != 1)}"
