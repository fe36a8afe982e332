"""The public functions that put a finished model into other hands, and keep watch over it there."""

from pathlib import Path

from fairray.api.jobs import scoring_executor
from fairray.config import JobSource, Overrides, as_job
from fairray.errors import UserError
from fairray.experiments.listener import Listener
from fairray.experiments.workspace import Workspace
from fairray.results import Comparison, Monitoring
from fairray.storage.cache_use import claims_released
from fairray.storage.working_copy import for_reading


@claims_released()
def export(model: str | Path, out: str | Path = "model.onnx", *, format: str = "onnx") -> Path:
    """Write a study's, a run's or a folder's model as one new file, which needs only onnxruntime.

    It goes from pixels of any size to scores and decisions, and its description says how to call it.
    """
    if format != "onnx":
        raise UserError(f"there is no format {format!r}; choose onnx")
    from fairray.experiments.export import export_as_onnx

    export_as_onnx(str(model), file := Path(out).expanduser().absolute())
    return file


@claims_released()
def monitor(
    model: str | Path,
    new: JobSource,
    out: str | Path | None = None,
    *,
    overrides: Overrides = (),
    listener: Listener | None = None,
) -> Monitoring:
    """Set new images against those that a model was fitted on. The result's `alarm` says if they differ.

    `new` is a folder, an archive or a pattern of images; a job; or a table with the study's columns, of
    which the label, the groups and the subject may be absent. `overrides` change the job that reads it.
    The page goes to `out`, by default a folder beside other runs, and to MLflow.
    """
    from fairray.experiments.monitoring import monitor_model

    return monitor_model(str(model), new, overrides, out, Workspace(listener=listener))


@claims_released()
def adapt(
    model: str | Path,
    job: JobSource,
    out: str | Path | None = None,
    *,
    rows: int | None = None,
    listener: Listener | None = None,
) -> Comparison:
    """Fit a model's head again on so many labelled `rows` of a new site, and judge it on the rest.

    Without `rows`, it is fitted on the job's training and validation splits. The control is the model as it
    came. The folder `out` then stands for the adapted model, as a study's does for its own.
    """
    from fairray.experiments.adaptation import adapt_model

    with scoring_executor((job := as_job(job)).cluster.workers) as executor:
        executor.check(job)
        return adapt_model(str(model), job, rows, out, Workspace(executor, listener))


@claims_released()
def show_mistakes(folder: str | Path, *, overrides: Overrides = (), listener: Listener | None = None) -> Path:
    """Write a private page of the images that a finished run or study got most wrong, and return its path.

    If the data has moved, `overrides` say where to, as in `{"data.images": "scans"}`.
    """
    from fairray.experiments.mistakes import write_mistakes

    return write_mistakes(for_reading(folder), overrides, listener or Listener())
