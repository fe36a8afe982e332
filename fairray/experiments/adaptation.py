"""Adapts a model to a new site on some of its rows, and judges it beside the old one on the others."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fairray.config import Job, override_job
from fairray.config.data import SPLITS
from fairray.config.towers import Model
from fairray.data.dataset import Dataset
from fairray.data.groups import Groups
from fairray.data.splits import draw_positions
from fairray.errors import UserError
from fairray.evaluation.wording import listing
from fairray.experiments.checking import without_seen
from fairray.experiments.external import ExternalTest, evaluate_arms, folder_name
from fairray.experiments.origin import on_the_models_terms, origin_of
from fairray.experiments.workspace import Workspace
from fairray.model.usage import model_settings, read_usage, scores_alike
from fairray.results import Comparison
from fairray.storage.working_copy import output_folder


def adapt_model(
    model: str, given: Job, rows: int | None, out: str | Path | None, workspace: Workspace
) -> Comparison:
    settings = Model.model_validate(model_settings(model))
    usage, origin = read_usage(settings), origin_of(settings)
    if not (origin and usage.get("prompts")):
        raise UserError(f"{model} has no decisions to adapt; give a finished run or study that has a label")
    if usage["classes"] != given.data.classes or not scores_alike(usage, given.data):
        raise UserError(
            f"the model tells {usage['classes']} apart; give the job the same label or findings, with the "
            "model's prompts and its positive class"
        )
    fixed = {"evaluation.test": True, "evaluation.probe": False, "data.validation": "random"}
    given = override_job(on_the_models_terms(given, origin), fixed)
    control = ExternalTest.prepared(model, given, workspace, all_rows=False)
    dataset = without_seen(control.job, _divided(control.dataset, rows, given.data.split_seed))
    stated = origin.fixed_threshold if given.evaluation.threshold is None else given.evaluation.threshold
    arms = {
        "control": replace(control, dataset=dataset),
        "candidate": ExternalTest(
            override_job(control.job, {"evaluation.threshold": stated}), dataset, origin, adapts=True
        ),
    }
    description = _describe(dataset.take(dataset.rows_of("validation")))
    with output_folder(out, folder_name(list(arms.values()), "adapted")) as folder:
        workspace.executor.check_folder(folder)
        placed = {f"{arm}/seed-{origin.seed}": test for arm, test in arms.items()}
        comparison = evaluate_arms(placed, workspace, folder, description).comparison()
        adapted = folder.child(f"candidate/seed-{origin.seed}")
        return comparison.replace(model=folder.location_of(adapted.model_folder))


def _divided(dataset: Dataset, rows: int | None, seed: int) -> Dataset:
    """The rows to fit on are its validation split, and all others its test split."""
    fits = dataset.splits.codes != SPLITS.index("test") if rows is None else _drawn(dataset, rows, seed)
    codes = np.where(fits, SPLITS.index("validation"), SPLITS.index("test"))
    return replace(dataset, splits=Groups(codes, SPLITS))


def _drawn(dataset: Dataset, rows: int, seed: int) -> np.ndarray:
    """Whole subjects, with about so many labelled rows. Each class has its share, and one at least."""
    labels = np.asarray(dataset.label_codes).reshape(len(dataset), -1).max(axis=1)
    if not 0 < rows < (labelled := int((labels >= 0).sum())):
        raise UserError(
            f"--rows is {rows:,}, and {labelled:,} rows have a label; fit on some, and leave some to judge by"
        )
    strata, fits = pd.Series(labels).groupby(dataset.clusters).transform("max"), np.zeros(len(dataset), bool)
    for stratum in np.unique(strata[strata >= 0]):
        own = np.flatnonzero(strata == stratum)
        positions = draw_positions(dataset.clusters[own], dataset.digests[own], seed)
        fits[own] = positions <= max(rows / labelled, positions.min())
    return fits


def _describe(fitted: Dataset) -> str:
    from fairray.training.adaptation import FEWEST_TO_LEARN, fewest_in_a_class

    findings = fitted.by_finding() or {"the label": fitted}
    few = [name for name, own in findings.items() if fewest_in_a_class(own) < FEWEST_TO_LEARN]
    text = (
        f"The control is the model as it came. The candidate's head and threshold were fitted again on "
        f"{len(fitted):,} other rows of this site, with no further step for fairness. "
        "It is for this site alone."
    )
    if few:
        text += (
            f" Under {FEWEST_TO_LEARN} of those subjects are in one class of {listing(few)}, so its scores "
            "were only recalibrated, and its threshold is uncertain: label more of that class."
        )
    return text
