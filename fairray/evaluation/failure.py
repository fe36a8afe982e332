"""Whether a model fails on other data than its own, where a small gap would mean little."""

from dataclasses import replace

from fairray.evaluation.auditing import audit
from fairray.evaluation.predictions import read_predictions
from fairray.evaluation.tasks import task_of
from fairray.evaluation.wording import in_points, name_of, points
from fairray.results import Estimate, Metrics
from fairray.storage.folder import RunFolder


def has_fallen(here: Estimate, before: Estimate, margin: float) -> bool:
    return before.value is not None and here.is_below((before.interval or [before.value])[0] - margin)


def run_failure(run: RunFolder) -> str | None:
    """How its model fails on the last split that it was scored on, if it does."""
    job, summary, audits = run.job(), run.summary(), run.metrics()

    def with_intervals(split: str) -> Metrics:
        if audits[split].resamples:
            return audits[split]
        overall = replace(read_predictions(run, split), attributes={})
        return audit(overall, resamples=job.evaluation.resamples)

    task, found = task_of(summary), with_intervals([*audits][-1])
    home_split, at_home = (
        (summary.origin.split, summary.origin.metrics) if summary.origin else ("", Metrics())
    )
    if site := not summary.origin and len(audits) > 1 and job.data.held_out and job.data.held_out.site:
        home_split, at_home = "validation", with_intervals("validation")
    compared, fell = [], False
    for name in task.guarded:
        here = found.estimate(name)
        text = f"{name_of(name)} is {in_points(here)}"
        if (before := at_home.estimate(name)).value is not None:
            fell |= has_fallen(here, before, job.comparison.margin)
            text += f", against {points(before.value)} on its own {home_split} split"
        compared.append(text)
    guessing = any(
        found.estimate(name).interval and not found.estimate(name).is_above(level)
        for name, level in task.chance.items()
    )
    if not (fell or guessing):
        return None
    where = f'At site "{site}"' if site else "On these rows"
    cause = "is not clearly better than guessing" if guessing else "does clearly worse than on its own data"
    return f"{where} the model {cause}, so a small gap means little: {'; '.join(compared)}."
