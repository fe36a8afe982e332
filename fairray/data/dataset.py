"""A job's rows, validated and split."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fairray.data.groups import Groups
from fairray.data.images.store import ImageStore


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
    findings: dict[str, Groups] = field(default_factory=dict)
    case_mix: Groups | None = None
    # The rows with no note, whose text is drawn from their label's prompts.
    captioned: np.ndarray | None = None
    reading: dict[str, Any] = field(default_factory=dict)
    # How each joined table matched. It names keys, so only `check` shows it.
    joins: tuple[dict[str, Any], ...] = ()
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.images)

    @property
    def label_codes(self) -> np.ndarray | None:
        """As the task has them: a label's, or a column for each finding."""
        if self.findings:
            return np.stack([groups.codes for groups in self.findings.values()], axis=1)
        return self.labels.codes if self.labels else None

    def by_finding(self) -> dict[str, "Dataset"]:
        """With each finding in turn as the label."""
        return {name: replace(self, labels=groups, findings={}) for name, groups in self.findings.items()}

    def rows_of(self, *splits: str) -> np.ndarray:
        return np.flatnonzero(np.isin(self.splits.codes, [self.splits.names.index(name) for name in splits]))

    def take(self, rows: np.ndarray) -> "Dataset":
        def taken(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: groups.take(rows) for name, groups in value.items()}
            return value[rows] if isinstance(value, np.ndarray) else value and value.take(rows)

        by_row = (name for name in vars(self) if name not in ("store", "reading", "joins", "warnings"))
        return replace(self, **{name: taken(getattr(self, name)) for name in by_row})

    def without(self, skipped: np.ndarray, reason: str) -> "Dataset":
        """The rows in the mask `skipped` are counted with those that reading skipped."""
        if not skipped.any():
            return self
        more = self.take(np.flatnonzero(skipped)).totals() | {"reasons": {reason: int(skipped.sum())}}
        reading = self.reading | {"skipped": added(self.reading["skipped"], more)}
        return replace(self.take(np.flatnonzero(~skipped)), reading=reading)

    def counts(self) -> dict[str, Any]:
        """Rows by label and by group, in all and in each split; with the skipped ones, the manifest's."""
        splits = {name: self.take(self.rows_of(name)).totals() for name in self.splits.names}
        return {**self.totals(), "splits": splits, **self.reading}

    def fingerprint(self) -> str:
        """Changes with any image, text, subject, split, label or group, and not with where the files lie."""
        digest = hashlib.sha256(self.digests.tobytes())
        groups = filter(None, [self.splits, self.labels, *self.attributes.values(), *self.findings.values()])
        for column in (self.texts.tolist(), self.subjects.tolist(), *(each.values() for each in groups)):
            digest.update(json.dumps(column).encode())
        return digest.hexdigest()[:32]

    def images_fingerprint(self, split: str) -> str:
        return fingerprint_of(self.digests[self.rows_of(split)])

    def totals(self) -> dict[str, Any]:
        return totals(self.subjects, self.labels, self.findings, self.attributes)


def fingerprint_of(digests: np.ndarray) -> str:
    return hashlib.sha256(digests.tobytes()).hexdigest()[:32]


def totals(
    subjects: np.ndarray, labels: Groups | None, findings: dict[str, Groups], attributes: dict[str, Groups]
) -> dict[str, Any]:
    return {
        "rows": len(subjects),
        "subjects": len(set(subjects)),
        "labels": labels.counts() if labels else {},
        **({"findings": {name: groups.counts() for name, groups in findings.items()}} if findings else {}),
        "attributes": {name: groups.counts() for name, groups in attributes.items()},
    }


def added(first: Any, second: Any) -> Any:
    """Two sets of totals as one."""
    if not isinstance(first, dict) and not isinstance(second, dict):
        return (first or 0) + (second or 0)
    first, second = first or {}, second or {}
    return {key: added(first.get(key), second.get(key)) for key in first | second}
