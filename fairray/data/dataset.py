"""A job's rows, validated and split."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fairray.data.groups import Groups
from fairray.data.images.store import ImageStore

HASHED_AT_ONCE = 4096


@dataclass(frozen=True)
class Dataset:
    """Each array has an entry for each row. `positions` are the rows' places in the manifest, from 0.

    `reading` tells how the manifest became these rows: which were skipped, and by what policies.
    """

    store: ImageStore
    positions: np.ndarray
    images: np.ndarray
    # Of the file, and of the decoded picture, which outlasts a new header or a lossless conversion.
    digests: np.ndarray
    pictures: np.ndarray
    texts: np.ndarray
    subjects: np.ndarray
    splits: Groups
    labels: Groups | None
    attributes: dict[str, Groups]
    # Rows of one subject, or with copies of one picture, share a cluster.
    clusters: np.ndarray
    # Alike for copies of a picture that were resized or compressed.
    sketches: np.ndarray
    reading: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.images)

    def rows_of(self, *splits: str) -> np.ndarray:
        return np.flatnonzero(np.isin(self.splits.codes, [self.splits.names.index(name) for name in splits]))

    def take(self, rows: np.ndarray) -> "Dataset":
        return replace(
            self,
            positions=self.positions[rows],
            images=self.images[rows],
            digests=self.digests[rows],
            pictures=self.pictures[rows],
            texts=self.texts[rows],
            subjects=self.subjects[rows],
            splits=self.splits.take(rows),
            labels=self.labels.take(rows) if self.labels else None,
            attributes={name: groups.take(rows) for name, groups in self.attributes.items()},
            clusters=self.clusters[rows],
            sketches=self.sketches[rows],
        )

    def without(self, skipped: np.ndarray, reason: str) -> "Dataset":
        """The rows in the mask `skipped` are counted with those that reading skipped."""
        if not skipped.any():
            return self
        more = self.take(np.flatnonzero(skipped)).totals() | {"reasons": {reason: int(skipped.sum())}}
        reading = self.reading | {"skipped": _added(self.reading["skipped"], more)}
        return replace(self.take(np.flatnonzero(~skipped)), reading=reading)

    def counts(self) -> dict[str, Any]:
        """Rows by label and by group, in all and in each split; with the skipped ones, the manifest's."""
        splits = {name: self.take(self.rows_of(name)).totals() for name in self.splits.names}
        return {**self.totals(), "splits": splits, **self.reading}

    def fingerprint(self) -> str:
        """Changes with any image, text, subject, split, label or group, and not with where the files lie."""
        digest = hashlib.sha256(self.digests.tobytes())
        groups = [self.splits, *filter(None, [self.labels]), *self.attributes.values()]
        for column in (self.texts.tolist(), self.subjects.tolist(), *(each.values() for each in groups)):
            # The bytes of `json.dumps(column)`, without holding them all.
            for start in range(0, len(column), HASHED_AT_ONCE):
                items = json.dumps(column[start : start + HASHED_AT_ONCE])[1:-1]
                digest.update(f"{', ' if start else '['}{items}".encode())
            digest.update(b"]")
        return digest.hexdigest()[:32]

    def images_fingerprint(self, split: str) -> str:
        return hashlib.sha256(self.digests[self.rows_of(split)].tobytes()).hexdigest()[:32]

    def totals(self) -> dict[str, Any]:
        return {
            "rows": len(self),
            "subjects": len(set(self.subjects)),
            "labels": self.labels.counts() if self.labels else {},
            "attributes": {name: groups.counts() for name, groups in self.attributes.items()},
        }


def _added(first: Any, second: Any) -> Any:
    if not isinstance(first or second, dict):
        return (first or 0) + (second or 0)
    return {key: _added(first.get(key), second.get(key)) for key in first | second}
