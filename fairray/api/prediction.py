"""`predict`, in this process or spread over workers."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from fairray.api.jobs import scoring_executor
from fairray.config import Job
from fairray.config.services import Cluster
from fairray.errors import UserError
from fairray.experiments.listener import Listener
from fairray.experiments.predicting import rows_by_workers, rows_here
from fairray.serving.prediction import predicted_table
from fairray.storage.cache_use import claims_released

if TYPE_CHECKING:
    from fairray.serving.classifier import Prompts


@claims_released()
def predict(
    model: str | Path,
    images: str | Path | Iterable[str | Path],
    *,
    prompts: "Prompts | None" = None,
    device: str = "cpu",
    group: str | None = None,
    workers: int = 1,
    listener: Listener | None = None,
) -> pd.DataFrame:
    """A row for each file, and for each image under a folder: `image`, its scores, and `prediction`.

    An image that is unlike those the model was fitted on is `unfamiliar`, and so is its prediction.
    A tar or a zip counts as a folder, and a pattern stands for all that it matches. Any may be in a bucket.
    A file that cannot be read keeps its row, with no score and with the reason under `problem`.
    A model with thresholds by group needs the `group` that all these images are of.
    The threshold is logged, and is the table's `attrs["threshold"]`. Several `workers` run on Ray.
    """
    if workers < 1:
        raise UserError(f"workers is {workers}; give 1 or more")
    # An executor reads no other section of a job.
    job = Job.model_construct(
        cluster=Cluster(workers=workers, device="cuda" if device.startswith("cuda") else "cpu")
    )
    with scoring_executor(workers) as executor:
        executor.check(job)
        listener = listener or Listener()
        if executor.in_process:
            return predicted_table(model, images, prompts, device, partial(rows_here, listener, group))
        score = partial(rows_by_workers, partial(executor.fill, job), listener, group)
        return predicted_table(model, images, prompts, "cpu", score)
