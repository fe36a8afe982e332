"""Fills in and checks a job's search section."""

import math
from typing import Any

import numpy as np

from fairray.config import Job, override_job
from fairray.config.search import Range, SearchSettings
from fairray.errors import UserError
from fairray.experiments.folds import hold_out_key

DEFAULT_TRIALS, DEFAULT_FOLDS = 12, 3
# Trials are comparable only while they are judged on the same rows by the same rule.
FIXED_KEYS = (
    *("data.manifest", "data.images", "data.image", "data.label", "data.subject"),
    *("data.split", "data.split_seed", "data.attributes", "data.positive"),
    *("data.sheet", "data.missing", "data.missing_values", "data.bad_images", "data.blank_images"),
    *("data.decoding", "data.site", "data.hold_out", "data.inner_hold_out"),
    *("data.join", "data.columns", "data.where", "data.reports"),
    *("data.findings", "data.findings_in", "data.uncertain", "data.unmentioned"),
    *("train.seed", "evaluation.test", "evaluation.threshold"),
    *("comparison", "search", "cluster", "checkpoints", "tracking", "name", "format_version"),
)
UNLABELLED_METRICS = ("recall", "worst_recall", "recall_gap")


def resolve_search(job: Job) -> Job:
    """`job` with every default of its search stated. Refuses a search that cannot run."""
    # Every default is fixed now, so that no trial's settings can change what it is judged on.
    job = Job.model_validate(job.model_dump())
    search = job.search or SearchSettings()
    space = search.space or _default_space(job, search.algorithm)
    trials = search.trials or DEFAULT_TRIALS
    if search.algorithm == "grid":
        if continuous := [key for key, values in space.items() if not values.choice]:
            raise UserError(f"search.space.{continuous[0]}: a grid needs a list of choices, not a range")
        whole_grid = 1 + math.prod(len(values.choice or []) for values in space.values())
        trials = min(search.trials or whole_grid, whole_grid)
    inner = job.data.inner_hold_out or (job.comparison.folds and hold_out_key(job) == "data.inner_hold_out")
    folds = search.folds or (1 if inner else DEFAULT_FOLDS)
    if folds > 1 and inner:
        raise UserError(
            "search.folds cannot go inside folds that keep a test split shut; remove it, or comparison.folds"
        )
    metric = search.metric or job.comparison.gap
    if not job.data.labelled and metric not in UNLABELLED_METRICS:
        raise UserError(f"search.metric: {metric} needs data.label; choose one of {list(UNLABELLED_METRICS)}")
    for key, values in space.items():
        _check_range(job, key, values)
    resolved = search.model_copy(update={"space": space, "trials": trials, "metric": metric, "folds": folds})
    return override_job(job, {"search": resolved.model_dump()})


def value_at(job: Job, key: str) -> Any:
    tree: Any = job.model_dump()
    for part in key.split("."):
        tree = tree.get(part) if isinstance(tree, dict) else None
    return tree


def takes_whole_numbers(job: Job, key: str, values: Range) -> bool:
    """Whether the schema refuses a fraction from within the range."""
    low, high = values.uniform or values.log_uniform or (0, 0)
    try:
        override_job(job, {key: low + (high - low) / math.pi})
    except UserError:
        return True
    return False


def _default_space(job: Job, algorithm: str) -> dict[str, Range]:
    strength, epsilon = ((0.1, 10.0), (0.1, 10.0)) if job.refits else ((0.1, 100.0), (1e-3, 1.0))
    if not job.fairness.standardize:
        # Raw cosines spread over about 0.03, which makes squared distances a thousand times smaller.
        strength, epsilon = (10, 10_000), (1e-5, 1e-2)
    ranges = {"fairness.lambda": strength}
    if job.fairness.distance == "sinkhorn":
        ranges["fairness.epsilon"] = epsilon
    if algorithm == "grid":
        return {
            key: Range(choice=[float(f"{value:.2g}") for value in np.geomspace(*bounds, num=4)])
            for key, bounds in ranges.items()
        }
    return {key: Range(log_uniform=bounds) for key, bounds in ranges.items()}


def _check_range(job: Job, key: str, values: Range) -> None:
    if any(f"{key}.".startswith(f"{fixed}.") or fixed.startswith(f"{key}.") for fixed in FIXED_KEYS):
        raise UserError(
            f"search.space.{key} cannot be searched: all trials share the data, the seed and the judging"
        )
    for value in values.choice or values.uniform or values.log_uniform or ():
        try:
            override_job(job, {key: value})
        except UserError as error:
            raise UserError(f"search.space.{key} cannot take {value!r}: {error}") from None
