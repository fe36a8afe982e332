"""Stage 3: the workers embed the rows that the head is fitted on and the model is judged on."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from fairray.experiments.stages.preparation import Prepared, embedded_on_workers
from fairray.experiments.stages.training import Trained
from fairray.experiments.workspace import Workspace
from fairray.training.embedded import EmbeddedRows

# Two for each of the folds that are under way at once.
REMEMBERED = 8


@dataclass(frozen=True)
class Embedded:
    """By the model at its selected epoch, and by the one that training began with."""

    selected: EmbeddedRows
    initial: EmbeddedRows
    # Equal for runs whose `selected` embeddings are the same.
    key: Hashable


def embed(prepared: Prepared, trained: Trained, workspace: Workspace) -> Embedded:
    job, dataset = prepared.job, prepared.dataset
    held_out = dataset.rows_of("validation", "test")
    # Towers that trained have memorised their training rows, which then serve only the linear probe, and to
    # make the sites that validation lacks familiar.
    needs_all = job.evaluation.probe or (job.data.validation == "sites" and job.data.labelled)
    rows = held_out if trained.folder and not needs_all else np.arange(len(dataset))

    def key(rows: np.ndarray, towers: Trained) -> Hashable:
        return prepared.key, rows.tobytes(), towers.folder

    def shared(rows: np.ndarray, towers: Trained) -> EmbeddedRows:
        model = prepared if towers.folder else prepared.frozen or prepared

        def compute() -> EmbeddedRows:
            return embedded_on_workers(
                model, model.encoder.with_notes(towers.notes), towers.weights(), rows, workspace
            )

        return workspace.once("embedded", key(rows, towers), compute, keep=REMEMBERED)

    selected = shared(rows, trained)
    return Embedded(selected, shared(held_out, Trained()) if trained.folder else selected, key(rows, trained))
