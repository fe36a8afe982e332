"""Reads the manifest that a job names into a dataset."""

from pathlib import Path

import numpy as np
import pandas as pd

from fairray.config import BUILT_IN_DATA, INTERSECTION, Job
from fairray.config.data import Data
from fairray.data.dataset import Dataset
from fairray.data.demo import demo_manifest
from fairray.data.groups import intersect
from fairray.data.images import ImageStore
from fairray.data.lookalikes import lookalike_pairs, thumbnails
from fairray.data.splits import clusters_of, draw_splits, read_splits
from fairray.data.table import Table, read_table
from fairray.data.templates import fill_template, template_columns
from fairray.data.values import read_groups, read_subjects
from fairray.storage.locations import local_path


def load_dataset(job: Job) -> Dataset:
    data = job.data
    manifest = demo_manifest() if data.manifest == BUILT_IN_DATA else _local_path("manifest", data.manifest)
    table = read_table(manifest, _needed_columns(data))
    labels = read_groups(table, data.label, data.classes) if data.label else None
    attributes = {name: read_groups(table, source) for name, source in data.attributes.items()}
    for name in job.reported_attributes:
        if name not in attributes:
            attributes[name] = intersect([attributes[part] for part in name.split(INTERSECTION)])
    texts = _filled(table, data.text)
    table.refuse(data.text, texts == "", "the text is blank; write one, or remove the row")

    store = ImageStore(_local_path("images", data.images) if data.images else manifest.parent)
    images = _filled(table, data.image)
    absent = [name not in store for name in images]
    table.refuse(data.image, absent, f"no such image in {store.location}; check data.images and data.image")
    digests = np.array([store.digest(name) for name in images], dtype=np.uint64)
    miniatures = thumbnails(store, images, digests)
    if data.subject:
        subjects = read_subjects(table, data.subject)
    else:
        subjects = pd.Series(images).groupby(digests).transform("first").to_numpy(dtype=object)
    if data.split:
        splits = read_splits(table, data.split, subjects, digests)
    else:
        splits = draw_splits(clusters_of(subjects, lookalike_pairs(miniatures)), digests, data.split_seed)
    return Dataset(
        store, np.arange(len(images)), images, digests, texts, subjects, splits, labels, attributes
    )


def _local_path(key: str, location: str) -> Path:
    return local_path(location)


def _needed_columns(data: Data) -> list[str]:
    sources = [source.column for source in (data.label, *data.attributes.values()) if source]
    named = [*template_columns(data.image), *template_columns(data.text), *sources, data.subject, data.split]
    return [column for column in named if column]


def _filled(table: Table, template: str) -> np.ndarray:
    # Kept as a column, so that errors can quote the filled value.
    table.cells[template] = fill_template(template, table.cells)
    return table.cells[template].to_numpy(dtype=object)
