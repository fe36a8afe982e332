"""The lines of a run's history, of which a damaged disk may have lost some."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress

from fairray.results import HistoryEntry


def entries_in(lines: Iterable[bytes]) -> Iterator[HistoryEntry]:
    """The entries of the whole lines. A line without its break is still being written, or was cut off."""
    for line in lines:
        with suppress(ValueError, TypeError):
            if line.endswith(b"\n"):
                yield HistoryEntry.model_validate(json.loads(line))


def unbroken_until(entries: Iterable[HistoryEntry]) -> tuple[int, bool]:
    """The position of the last entry before which none is missing."""
    step, validated, epoch = 0, True, None
    for entry in entries:
        follows = entry.step == step + (entry.kind == "step") and (validated or entry.epoch == epoch)
        if not follows:
            break
        (step, validated), epoch = entry.position, entry.epoch
    return step, validated
