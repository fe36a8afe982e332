"""Whether new images call for an alarm, and why. drift.py has the rule."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from fairray.config import Job
from fairray.evaluation.auditing import audit
from fairray.evaluation.drift import FEWEST_SUBJECTS
from fairray.evaluation.failure import has_fallen
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.requirements import checked_in_audit
from fairray.evaluation.tasks import task_of
from fairray.evaluation.wording import MOST_LISTED, describe_requirement, in_points, listing, name_of, points
from fairray.results import Audit, Metrics, Reference, Shift

MEASURES = {
    "embedding": "the images' embeddings",
    "unfamiliar": "the share of unfamiliar images",
    "score": "the mean score",
    "selection_rate": "the selection rate",
}


def audit_with_requirements(job: Job, rows: Predictions) -> Audit:
    """Without groups, a requirement can be missed by everyone, but never met in every group."""
    lacking = {name: rows.everyone for name in job.reported_attributes if name not in rows.attributes}
    found = audit(replace(rows, attributes=rows.attributes | lacking), resamples=job.evaluation.resamples)
    requirements = [
        of.replace(status="not shown") if of.status == "met" and not rows.attributes else of
        for of in checked_in_audit(job, found)
    ]
    attributes = {name: found.attributes[name] for name in rows.attributes}
    return found.replace(attributes=attributes, requirements=requirements)


def reasons_in_shifts(shifts: list[Shift]) -> Iterator[str]:
    def kind(shift: Shift) -> tuple[int, str]:
        return [*MEASURES].index(shift.measure), shift.target

    for _, same in groupby(sorted((of for of in shifts if of.alarm), key=kind), kind):
        first, *_ = moved = list(same)
        what = MEASURES[first.measure] + f' for "{first.target}"' * bool(first.target)
        places = [f"{of.attribute}: {of.group}" for of in moved if of.attribute]
        more = [f"{len(places) - MOST_LISTED} more"] * (len(places) > MOST_LISTED)
        if first.attribute:
            where = f"for {listing([*places[:MOST_LISTED], *more])}"
        else:
            change = f", from {points(first.study)} to {points(first.value)}" * (first.study is not None)
            where = f"overall{change}" + f", and in {len(places)} of the groups" * bool(places)
        yield f"Beyond chance, {what} moved {where}."


def reasons_in_audit(found: Audit, at_home: Metrics, margin: float) -> Iterator[str]:
    yield from (describe_requirement(of) for of in found.requirements if of.status == "missed")
    for name in task_of(found).guarded:
        if has_fallen(here := found.estimate(name), before := at_home.estimate(name), margin):
            yield f"The {name_of(name)} fell to {in_points(here)}, from {points(before.value)} in the study."


def notes_on(
    shifts: list[Shift], reference: Reference, found: Audit | None, at_home: Metrics
) -> Iterator[str]:
    """What silence does not vouch for."""
    if not found:
        yield "There are no labels, so accuracy and the requirements were not checked."
    elif not found.requirements:
        yield "No requirements were stated, so at most the overall accuracy was held against the study's."
    else:
        yield from (describe_requirement(of) for of in found.requirements if of.status == "not shown")
    for name in task_of(found).guarded if found else ():
        if not (found and found.estimate(name).interval) or at_home.estimate(name).value is None:
            yield f"The {name_of(name)} was not checked: it cannot be estimated here, or the study has none."
    groups = [of for of in shifts if of.attribute and of.measure == "unfamiliar"]
    if not groups:
        yield "There are no groups, so a change in one of them may be hidden among the others."
    if unchecked := [f"{of.attribute}: {of.group}" for of in groups if not of.chance]:
        yield f"Not checked, with under {FEWEST_SUBJECTS} subjects now or before: {listing(unchecked)}."
    if not reference.held_out:
        yield (
            "The study held out whole sites, so it has no scores of new patients at its own. Its scores here "
            "are of rows that the model learnt from, and raise no alarm."
        )
