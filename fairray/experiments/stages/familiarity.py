"""With the head: what the model's own images are like, by which it will know unfamiliar ones."""

from dataclasses import dataclass, field

import numpy as np
import torch

from fairray.data.groups import Groups
from fairray.data.splits import draw_positions
from fairray.evaluation.familiarity import Familiarity, FamiliarityTask, fit_familiarity, read_familiarity
from fairray.evaluation.small_groups import shown_groups
from fairray.experiments.stages.embedding import REMEMBERED, Embedded
from fairray.experiments.stages.preparation import Prepared
from fairray.experiments.workspace import Run, Workspace
from fairray.model.usage import read_usage
from fairray.training.embedded import EmbeddedRows


@dataclass(frozen=True)
class Familiar:
    """The `rows` that `familiarity` was fitted on, with their `held_out` flags and the `groups` to show.

    There are none if it came with the model.
    """

    familiarity: Familiarity
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    held_out: np.ndarray = field(default_factory=lambda: np.empty(0, bool))
    groups: dict[str, Groups] = field(default_factory=dict)

    def flags(self, embedded: EmbeddedRows, rows: np.ndarray) -> np.ndarray:
        flags = self.familiarity.flags(torch.from_numpy(embedded.images_of(rows)).double()).numpy()
        flags[np.isin(rows, self.rows)] = self.held_out[np.isin(self.rows, rows)]
        return flags


def fit_familiar(run: Run, prepared: Prepared, embedded: Embedded, workspace: Workspace) -> Familiar | None:
    job, dataset, usage = prepared.job, prepared.dataset, read_usage(prepared.job.model)
    if not job.data.classes:
        return None
    # A model that is adapted on too few subjects to describe them keeps its own too.
    as_it_came = Familiar(own) if not job.learns and (own := read_familiarity(usage)) else None
    if usage and not (job.learns or run.adapts):
        return as_it_came
    # Trained towers have memorised their training rows, but validation alone may be of one site.
    with_training = job.learns and (not job.train.epochs or job.data.validation == "sites")
    rows = np.intersect1d(dataset.rows_of("validation", *["train"] * with_training), embedded.selected.rows)
    # These statistics leave the folder, so they are of the rows that may.
    shown, groups = shown_groups(
        dataset.take(rows), run.folder.summary().small_groups or {}, job.tracking.smallest_group
    )
    if not len(rows := rows[shown]):
        return as_it_came

    def fit() -> tuple[Familiarity, np.ndarray] | None:
        positions = draw_positions(dataset.clusters[rows], dataset.digests[rows], seed=0)
        task = FamiliarityTask(embedded.selected.images_of(rows), positions)
        return workspace.executor.on_cores(fit_familiarity, [task], job)[0]

    fitted = workspace.once("familiarity", (embedded.key, rows.tobytes()), fit, keep=REMEMBERED)
    return Familiar(fitted[0], rows, fitted[1], groups) if fitted else as_it_came
