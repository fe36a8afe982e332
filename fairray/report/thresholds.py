"""Says how a run's threshold was chosen."""

from fairray.config import Job
from fairray.config.fields import parse_target
from fairray.evaluation.rules import threshold_of
from fairray.evaluation.tasks import task_of
from fairray.evaluation.wording import listing
from fairray.results import RunSummary


def how_chosen(job: Job, summary: RunSummary) -> str:
    """The rest of a sentence that begins "The threshold"."""
    stated = job.evaluation.threshold
    if summary.origin and stated is not None and stated == summary.origin.threshold:
        return "came with the model, and was not fitted again"
    ways: dict[str, list[str]] = {}
    for finding in task_of(job).finding_names:
        ways.setdefault(
            _way(threshold_of(stated, finding), job, job.refits or bool(summary.adapted_on)), []
        ).append(finding)
    return "; ".join(way + f" ({listing(findings)})" * (len(ways) > 1) for way, findings in ways.items())


def _way(stated: float | str | None, job: Job, refits: bool) -> str:
    if isinstance(stated, str):
        rate, level = parse_target(stated)
        rows = "the refit's cross-fitted scores" if refits else "the validation split"
        other = "specificity" if rate == "sensitivity" else "sensitivity"
        return f"gave the best {other} at a {rate} of at least {level * 100:g}% on {rows}"
    if stated is not None:
        return f"was given, as {stated:g}"
    usual = "gave the best balanced accuracy on the validation split"
    if refits:
        usual = "was set at the prevalence, where calibrated scores have their best balanced accuracy"
    if not (least := [f"a {rate} of {100 * of:g}%" for rate, of in job.requirements.minimums.items()]):
        return usual
    return (
        f"{usual}, and was then moved as far as held-out rows showed it must be, to hold {listing(least)} in "
        f"every group with {100 * job.requirements.confidence:g}% confidence"
    )
