"""Scores new images a shard at a time, so that workers share them and a lost one costs only its shard."""

import json
import tempfile
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fairray.data.images.files import FileList
from fairray.data.row_cache import VALUES, Columns, Filling, RowCache, filled, in_chunks
from fairray.experiments.listener import Listener
from fairray.serving.prediction import FILES_AT_ONCE, scored_rows

if TYPE_CHECKING:
    from fairray.serving.classifier import Classifier


def rows_here(
    listener: Listener, group: str | None, classifier: "Classifier", files: FileList
) -> list[dict[str, Any]]:
    rows = []
    with listener.stage("Scoring images", len(files)) as advance:
        for batch in _in_batches(classifier, group, files, np.arange(len(files))):
            rows += batch
            advance(len(batch))
    return rows


def rows_by_workers(
    run: Callable[[Filling], None],
    listener: Listener,
    group: str | None,
    classifier: "Classifier",
    files: FileList,
) -> list[dict[str, Any]]:
    numbers = np.arange(len(files))
    with tempfile.TemporaryDirectory(prefix="fairray-scores-") as folder:
        shards, start = RowCache(Path(folder, uuid.uuid4().hex)), partial(_scorer, classifier, group)
        filling = Filling(shards, numbers.astype(np.uint64), numbers, files, start)
        return list(map(json.loads, filled(filling, "Scoring images", listener.stage, run).read(numbers)))


def _scorer(
    classifier: "Classifier", group: str | None, files: FileList, device: str
) -> Callable[..., Columns]:
    if device == "cuda" and not classifier.backend.module.logit_scale.is_cuda:
        classifier.backend.module.to(device)

    def score(numbers: np.ndarray, keys: np.ndarray) -> Columns:
        rows = [json.dumps(row) for batch in _in_batches(classifier, group, files, numbers) for row in batch]
        return {VALUES: np.array(rows, dtype=object)}

    return score


def _in_batches(
    classifier: "Classifier", group: str | None, files: FileList, numbers: np.ndarray
) -> Iterator[list[dict[str, Any]]]:
    for batch in in_chunks(numbers, FILES_AT_ONCE):
        yield scored_rows(classifier, [partial(files.read, number) for number in batch], group)
