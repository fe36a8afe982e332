"""Reads what `monitor` is given: images alone, a table with the study's columns, or a job."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fairray.config import INTERSECTION, Job, JobSource, Overrides, override_job
from fairray.config.data import SPLITS, Data
from fairray.config.towers import Model
from fairray.data.dataset import Dataset
from fairray.data.groups import Groups
from fairray.data.images.files import is_archive
from fairray.data.images.patterns import is_pattern, labelled
from fairray.data.images.store import ImageStore
from fairray.data.images.survey import survey_images
from fairray.data.manifest import read_dataset
from fairray.data.problems import Problems
from fairray.data.sources import located, open_manifest
from fairray.data.tables.header import Wanted
from fairray.errors import UserError
from fairray.evaluation.wording import listing
from fairray.experiments.checking import unknown_overlap
from fairray.experiments.listener import Listener
from fairray.experiments.origin import on_the_models_terms, origin_of
from fairray.model.usage import read_usage, seen_by
from fairray.serving.prediction import image_files
from fairray.storage.folder import SEEN_IMAGES_FILE
from fairray.storage.locations import is_uri

UNREADABLE, SEEN = "bad image", "picture that the model learnt from"
# A job must name an attribute, and this one is never read.
NO_ATTRIBUTE = "(all)"
# Every row is scored and counted, however the study divided and screened its own.
ALL_ROWS = {
    **dict.fromkeys(("split", "hold_out", "inner_hold_out", "validation", "case_mix")),
    **{"bad_images": "skip", "blank_images": "warn", "copies": "skip"},
}
NO_LABEL: dict[str, Any] = {
    **dict.fromkeys(("label", "positive", "findings_in", "uncertain", "unmentioned")),
    **{"prompts": {}, "findings": {}},
}


@dataclass(frozen=True)
class NewImages:
    """All are test rows, and `job` scores them with the model. `notes` say what was looked for in vain."""

    job: Job
    dataset: Dataset
    notes: list[str]


def read_new(
    new: JobSource, model: Model, study: Job | None, overrides: Overrides, listener: Listener
) -> NewImages:
    """`study` is the job that made the model, if its folder is at hand."""
    decoding, notes = read_usage(model).get("decoding", {}), list[str]()
    if isinstance(new, Job) or Path(new).suffix in (".yaml", ".yml"):
        like = override_job(new, overrides)
        data = {"decoding": decoding} | like.data.model_dump(exclude_unset=True)
    else:
        location = str(new) if is_uri(new) else str(Path(new).expanduser().absolute())
        place = located(location)
        if place.suffix != ".parquet" and (place.is_dir() or is_pattern(place) or is_archive(place)):
            data = {"manifest": location, "attributes": [NO_ATTRIBUTE], "subject": None, "decoding": decoding}
            like = study or Job.model_validate({"name": "model", "data": data})
            job = override_job(_scoring_job(data, like, model), overrides)
            return _as_test_rows(job, _images_alone(place, job, listener), notes)
        if not study:
            raise UserError(
                f"only a run's or a study's folder knows what the columns of {new} mean; give that as the "
                "model, or describe the table in a job file and give that"
            )
        moved: dict[str, Any] = {
            "data.manifest": location,
            "data.images": None,
            "data.sheet": None,
            "data.join": [],
        }
        like = override_job(override_job(study, moved), overrides)
        data, absent = _with_present_columns(like.data)
        notes += [f"The table has no column {listing(map(repr, absent))}."] if absent else []
    job = _scoring_job(data, like, model)
    return _as_test_rows(job, read_dataset(_as_it_is_read(job), listener.stage), notes)


def _with_present_columns(data: Data) -> tuple[dict[str, Any], list[str]]:
    """The section without what the table lacks, and the columns that it lacks."""
    labels = [data.label.column] if data.label else [of.source or name for name, of in data.findings.items()]
    labels = [data.findings_in] if data.findings_in else labels
    site = data.attributes[data.site].column if data.site in data.attributes else data.site
    named = [*labels, *(of.column for of in data.attributes.values()), *filter(None, [data.subject, site])]
    sought = [*named, *data.where, *(made.of for made in data.columns.values()), *filter(None, [data.reader])]
    present = {*open_manifest(located(data.manifest), Wanted((), sought), data.sheet, Problems()).table.cells}
    made = {name: of.model_dump() for name, of in data.columns.items() if of.of in present}
    present |= {*made}
    # Any of them may be in a joined table.
    if data.join:
        present |= {*sought}
    attributes = {name: of.model_dump() for name, of in data.attributes.items() if of.column in present}
    kept = data.model_dump() | ({} if present.issuperset(labels) else NO_LABEL)
    kept |= {key: None for key in ("subject", "reader") if getattr(data, key) not in present}
    return kept | {
        "columns": made,
        "where": {column: of.model_dump() for column, of in data.where.items() if column in present},
        "attributes": attributes or [NO_ATTRIBUTE],
        "site": data.site if site in present else None,
        "per_subject": [name for name in data.per_subject if name in attributes and data.subject in present],
        "missing": "group" if data.missing == "group" else "overall",
    }, [column for column in dict.fromkeys(named) if column not in present]


def _scoring_job(data: dict[str, Any], like: Job, model: Model) -> Job:
    """It reads `data`, learns nothing, and is judged on the terms of `like`."""
    has_labels = bool(data.get("label") or data.get("findings"))
    # No text is scored, but without a label a job must name one.
    image = data.get("image", "image")
    text = None if has_labels else image if isinstance(image, str) else image[0]
    tree: dict[str, Any] = {
        "name": f"{like.name[:80]} monitoring",
        "data": data | ALL_ROWS | {"text": text},
        "model": {"name": model.name},
        "fairness": {"method": "training", "lambda": 0},
        "train": {"epochs": 0},
        **like.model_dump(include={"evaluation": {"resamples"}, "cluster": {"device"}, "tracking": True}),
    }
    if not has_labels:
        return Job.model_validate(tree)
    like = on_the_models_terms(like, origin_of(model))
    judged = [
        name for name in like.comparison.attributes if {*name.split(INTERSECTION)} <= {*data["attributes"]}
    ]
    tree |= like.model_dump(include={"requirements": True, "comparison": {"gap", "margin", "findings"}})
    tree["comparison"] |= {"attribute": judged} if judged else {}
    return Job.model_validate(tree)


def _as_it_is_read(job: Job) -> Job:
    """Past the schema, which has no job without groups."""
    if NO_ATTRIBUTE not in job.data.attributes:
        return job
    emptied = {"data": {"attributes": {}}, "fairness": {"attributes": {}}, "comparison": {"attribute": None}}
    return job.model_copy(
        update={key: getattr(job, key).model_copy(update=of) for key, of in emptied.items()}
    )


def _images_alone(place: Path, job: Job, listener: Listener) -> Dataset:
    files = image_files(place)
    places = [*dict.fromkeys(Path(str(file.place)) for file in files)]
    # Several folders may each have an image of one name.
    prefixes = {path: f"{label}/" * (len(places) > 1) for label, path in labelled(places).items()}
    store, rows = ImageStore(places, job.data.decoding), np.arange(len(files))
    names = np.array([prefixes[Path(str(file.place))] + file.name for file in files], dtype=object)
    survey = survey_images(store, names, listener.stage)
    dataset = Dataset(
        store=store,
        positions=rows,
        images=names,
        digests=survey.digests,
        pictures=survey.pictures,
        texts=names,
        subjects=names,
        splits=Groups(np.zeros_like(rows), SPLITS),
        labels=None,
        attributes={},
        clusters=rows,
        sketches=survey.sketches,
    )
    reading = {"manifest_rows": len(rows), "skipped": dataset.take(rows[:0]).totals() | {"reasons": {}}}
    return replace(dataset, reading=reading).without(survey.faults != "", UNREADABLE)


def _as_test_rows(job: Job, dataset: Dataset, notes: list[str]) -> NewImages:
    """Without the images that the model learnt from, which would flatter it."""
    splits = Groups(np.full(len(dataset), SPLITS.index("test")), SPLITS)
    dataset = replace(dataset, splits=splits, texts=np.full(len(dataset), "an image", dtype=object))
    # Not those that only resemble them: to drop the most usual images would itself be a shift.
    if (seen := seen_by(job.model, SEEN_IMAGES_FILE)) is not None:
        dataset = dataset.without(np.isin(dataset.digests, seen) | np.isin(dataset.pictures, seen), SEEN)
    return NewImages(job, dataset, [*notes, *unknown_overlap(job)])
