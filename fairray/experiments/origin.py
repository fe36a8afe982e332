"""What an exported model remembers of its run, for when it is scored on other data."""

from fairray.config import Job, override_job
from fairray.config.towers import Model
from fairray.evaluation.tasks import task_of
from fairray.model.usage import read_usage
from fairray.results import Metrics, Origin
from fairray.storage.folder import RunFolder


def describe_origin(run: RunFolder) -> Origin:
    job, summary = run.job(), run.summary()
    split, audit = list(run.metrics().items())[-1]
    metrics = Metrics(estimates={name: audit.estimate(name) for name in task_of(summary).guarded})
    stated = job.requirements.model_dump(exclude_defaults=True)
    terms = {"requirements": stated, "comparison.gap": job.comparison.gap} if stated else {}
    if summary.origin and summary.adapted_on:
        changes = {"threshold": summary.threshold, "fixed_threshold": job.evaluation.threshold}
        return summary.origin.replace(**changes, trained=True, split=split, metrics=metrics, terms=terms)
    return summary.origin or Origin(
        seed=job.train.seed,
        trained=job.learns,
        fairness={
            "lambda": max(summary.strengths, default=job.fairness.lambda_ * job.learns),
            "epsilon": job.fairness.epsilon,
            "training_lambda": job.fairness.strength_in_training * bool(job.train.epochs),
        },
        threshold=summary.threshold,
        fixed_threshold=job.evaluation.threshold,
        split=split,
        metrics=metrics,
        terms=terms,
    )


def on_the_models_terms(job: Job, origin: Origin | None) -> Job:
    """With the requirements that the model was made for, unless the job states its own."""
    has_own = job.requirements.model_dump(exclude_defaults=True)
    return override_job(job, origin.terms) if origin and origin.terms and not has_own else job


def origin_of(model: Model) -> Origin | None:
    """None for a model that fairray did not export."""
    origin = read_usage(model).get("origin")
    return Origin(**origin) if origin else None
