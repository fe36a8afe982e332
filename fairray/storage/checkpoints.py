"""The checkpoint files of a run: which are whole, and which are kept. It needs no torch."""

import json
import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from fairray.config import FORMAT_VERSION
from fairray.errors import RunError
from fairray.storage.checksums import BLANK_SEAL, matches_seal, seal
from fairray.storage.files import atomically
from fairray.storage.migrations import refuse_newer

logger = logging.getLogger(__name__)


@dataclass
class Progress:
    """`best_epoch` is 0 until an epoch has been validated."""

    step: int = 0
    best_epoch: int = 0
    # The value of `evaluation.select` at that epoch. Checkpoints store it under this name.
    best_merit: float | None = None
    unconverged_steps: int = 0


def step_file(step: int) -> str:
    return f"step-{step:09}.safetensors"


def epoch_file(epoch: int) -> str:
    return f"epoch-{epoch:04}.safetensors"


def file_metadata(details: dict[str, Any]) -> dict[str, str]:
    return {"format_version": str(FORMAT_VERSION), "details": json.dumps(details), "checksum": BLANK_SEAL}


@dataclass(frozen=True)
class CheckpointStore:
    folder: Path
    keep: int = 2

    def read(self, name: str) -> bytes:
        content = (self.folder / name).read_bytes()
        if matches_seal(content) is False:
            raise RunError(f"{self.folder / name} is damaged; the same command resumes from before it")
        return content

    def write(self, name: str, content: bytes) -> None:
        with atomically(self.folder / name) as scratch:
            scratch.write_bytes(content)
            seal(scratch)

    def request(self) -> None:
        """Ask the workers for a checkpoint after the step that they are in."""
        self._request_file.touch()

    def is_requested(self) -> bool:
        return self._request_file.exists()

    def clear_request(self) -> None:
        self._request_file.unlink(missing_ok=True)

    @property
    def _request_file(self) -> Path:
        return self.folder.with_name(".checkpoint-requested")

    def latest(self) -> Progress:
        return next(iter(self._whole()), Progress())

    def sound_steps(self) -> list[int]:
        """Newest first. Unlike the other methods, it reads every byte."""
        return [saved.step for saved in self._whole(by_content=True)]

    def prune(self) -> None:
        """Also removes what a killed write left behind."""
        self._remove_all_but(self._whole()[: self.keep])

    def keep_only(self, steps: Collection[int]) -> None:
        self._remove_all_but([Progress(**_read_details(self.folder / step_file(step))) for step in steps])

    def _remove_all_but(self, wanted: list[Progress]) -> None:
        kept = {name for saved in wanted for name in (step_file(saved.step), epoch_file(saved.best_epoch))}
        for path in self.folder.glob("*"):
            if path.name not in kept:
                path.unlink()

    def _whole(self, *, by_content: bool = False) -> list[Progress]:
        """Newest first. A checkpoint is of use only together with the best epoch that it names."""

        @cache
        def details(path: Path) -> dict[str, Any] | None:
            with suppress(SafetensorError, OSError):
                found = _read_details(path)
                if not by_content or matches_seal(path) is not False:
                    return found
            logger.warning("Passing over the damaged checkpoint %s", path)
            return None

        paths = sorted(self.folder.glob("step-*.safetensors"), reverse=True)
        saved = [Progress(**found) for found in map(details, paths) if found]
        return [of for of in saved if not of.best_epoch or details(self.folder / epoch_file(of.best_epoch))]


def _read_details(path: Path) -> dict[str, Any]:
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    refuse_newer(int(metadata["format_version"]), FORMAT_VERSION, path)
    return json.loads(metadata["details"])
