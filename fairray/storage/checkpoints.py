"""The checkpoint files of a run: which are whole, and which are kept. It needs no torch."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from fairray.config import FORMAT_VERSION
from fairray.errors import UserError
from fairray.storage.files import atomically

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
    return {"format_version": str(FORMAT_VERSION), "details": json.dumps(details)}


@dataclass(frozen=True)
class CheckpointStore:
    folder: Path
    keep: int = 2

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def write(self, name: str, content: bytes) -> None:
        with atomically(self.folder / name) as scratch:
            scratch.write_bytes(content)

    def latest(self) -> Progress:
        return next(iter(self._whole()), Progress())

    def prune(self) -> None:
        """Also removes what a killed write left behind."""
        newest = self._whole()[: self.keep]
        kept = {name for saved in newest for name in (step_file(saved.step), epoch_file(saved.best_epoch))}
        for path in self.folder.iterdir():
            if path.name not in kept:
                path.unlink()

    def _whole(self) -> list[Progress]:
        """Newest first. A checkpoint is of use only together with the best epoch that it names."""
        found = []
        for path in sorted(self.folder.glob("step-*.safetensors"), reverse=True):
            try:
                progress = Progress(**_read_details(path))
                if progress.best_epoch:
                    _read_details(self.folder / epoch_file(progress.best_epoch))
                found.append(progress)
            except (SafetensorError, OSError):
                logger.warning("Passing over the damaged checkpoint %s", path)
        return found


def _read_details(path: Path) -> dict[str, Any]:
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    if int(metadata["format_version"]) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer fairray; upgrade to read it")
    return json.loads(metadata["details"])
