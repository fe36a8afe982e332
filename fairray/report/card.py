"""The model card: what an engineer must know of a model, with its results by group."""

from pathlib import Path

from fairray.config import without_password
from fairray.folder import RunFolder
from fairray.report.page import write_page
from fairray.report.run import standing


def write_model_card(run: RunFolder, model_folder: Path, difference: float, loading_example: str) -> Path:
    """`difference` is the largest between the reloaded model's scores and the run's."""
    job, metrics = run.job(), run.metrics()
    split = "test" if "test" in metrics else "validation"
    origin = (job.model.name, job.model.pretrained, job.model.image_tower, job.model.text_tower)
    return write_page(
        "card.md",
        model_folder / "README.md",
        job=job,
        summary=run.summary(),
        origin=[without_password(part) for part in origin if part],
        split=split,
        audit=metrics[split],
        standing=standing,
        difference=difference,
        loading_example=loading_example,
    )
