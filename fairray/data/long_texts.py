"""Texts that are longer than a tokenizer's context: which they are, and the windows that cover them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from fairray.data.dataset import Dataset
from fairray.data.groups import Groups

MOST_WINDOWS = 64
# Windows start this far apart, in shares of the context, so they overlap unless words average four tokens.
STRIDE = 1 / 4
PART_TEXTS = 4096


@dataclass(frozen=True)
class Windows:
    """Row `i` has the text ids `ids[starts[i]:][:counts[i]]`. The first is its text's start."""

    ids: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    # For each row, whether its text is longer than `context_length` tokens.
    too_long: np.ndarray
    context_length: int
    seed: int

    def draw(self, rows: np.ndarray, step: int) -> np.ndarray:
        """Rows with one text get one window, and so are still not each other's negatives."""
        starts, first, positions = np.unique(self.starts[rows], return_index=True, return_inverse=True)
        offsets = np.random.default_rng([self.seed, step, 0, 2]).integers(self.counts[rows[first]])
        return self.ids[starts + offsets][positions]

    def take(self, rows: np.ndarray) -> "Windows":
        return replace(self, starts=self.starts[rows], counts=self.counts[rows], too_long=self.too_long[rows])


def overflowing(tokenizer: Any, texts: Sequence[str], context_length: int) -> np.ndarray:
    """Which texts the tokenizer cuts: with room for one more token, one more word still changes nothing."""
    found = np.zeros(len(texts), dtype=bool)
    for start in range(0, len(texts), PART_TEXTS):
        part = list(texts[start : start + PART_TEXTS])
        plain, longer = (
            np.asarray(tokenizer(each, context_length=context_length + 1))
            for each in (part, [f"{text} a" for text in part])
        )
        found[start : start + PART_TEXTS] = (plain == longer).all(axis=1)
    return found


def windows_of(tokenizer: Any, texts: Sequence[str], context_length: int) -> list[list[str]]:
    """For each long text: itself, then stretches that start at later words, until one reaches the end."""
    found, words = [[text] for text in texts], [text.split() for text in texts]
    strides = [max(int(STRIDE * context_length), math.ceil(len(each) / MOST_WINDOWS)) for each in words]
    pending = list(range(len(texts)))
    while pending := [i for i in pending if len(found[i]) * strides[i] < len(words[i])]:
        for i in pending:
            found[i].append(" ".join(words[i][len(found[i]) * strides[i] :][: context_length + 1]))
        latest = [found[i][-1] for i in pending]
        pending = list(compress(pending, overflowing(tokenizer, latest, context_length)))
    return found


def long_text_shares(dataset: Dataset, windows: Windows, policy: str, smallest: int) -> dict[str, Any]:
    """The share of rows whose text is too long: in all, by label, and by group unless that is small."""

    def by_name(groups: Groups) -> dict[str, float]:
        long = groups.take(windows.too_long).counts()
        return {name: long.get(name, 0) / count for name, count in groups.counts().items() if count}

    return {
        "policy": policy,
        "context_length": windows.context_length,
        "share": float(windows.too_long.mean()),
        "labels": by_name(dataset.labels) if dataset.labels else {},
        "attributes": {
            name: by_name(groups.without_small(dataset.subjects, smallest))
            for name, groups in dataset.attributes.items()
        },
    }


def long_text_warnings(shares: dict[str, Any]) -> list[str]:
    if not shares["share"]:
        return []
    fate = "are cut there" if shares["policy"] == "truncate" else "are trained on a window at a time"
    ranges = "".join(
        f"; by {name}, from {groups[low]:.1%} ({low}) to {groups[high]:.1%} ({high})"
        for name, groups in shares["attributes"].items()
        if (low := min(groups, key=groups.get)) != (high := max(groups, key=groups.get))
    )
    return [
        f"{shares['share']:.1%} of the texts are over {shares['context_length']} tokens and {fate}{ranges}. "
        "See data.long_texts."
    ]
