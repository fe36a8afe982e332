"""Checkpoints as safetensors files: trained weights, optimizer state and progress, with no pickled code."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from fairray.config import FORMAT_VERSION
from fairray.errors import RunError, UserError
from fairray.files import atomically
from fairray.training.loss import Objective

KEPT = 2
logger = logging.getLogger(__name__)


@dataclass
class Progress:
    """`best_epoch` is 0 until an epoch has been validated."""

    step: int = 0
    best_epoch: int = 0
    best_merit: float | None = None
    unconverged_steps: int = 0


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def save(self, progress: Progress, objective: Objective, optimizer: torch.optim.Optimizer) -> None:
        tensors = dict(objective.trained_state())
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": value for name, value in state.items()}
        _write(self.folder / f"step-{progress.step:09}.safetensors", tensors, asdict(progress))
        whole = self._whole()
        kept = {path for step, saved in whole[:KEPT] for path in (step, self._epoch_file(saved.best_epoch))}
        for path in set(self.folder.iterdir()) - kept:
            path.unlink()

    def save_epoch(self, epoch: int, weights: dict[str, Any]) -> None:
        _write(self._epoch_file(epoch), weights, {"epoch": epoch})

    def load_epoch(self, epoch: int) -> dict[str, Tensor]:
        return load_file(self._epoch_file(epoch))

    def latest(self) -> Progress:
        return next((progress for _, progress in self._whole()), Progress())

    def restore(self, objective: Objective, optimizer: torch.optim.Optimizer) -> Progress:
        """Load the newest checkpoint that is whole, if there is one."""
        for path, progress in self._whole():
            tensors = load_file(path)
            for name, tensor in objective.trained_state().items():
                tensor.data.copy_(tensors.pop(name))
            state: dict[int, dict[str, Tensor]] = {}
            for key, tensor in tensors.items():
                _, index, name = key.split(".")
                state.setdefault(int(index), {})[name] = tensor
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
            return progress
        return Progress()

    def _whole(self) -> list[tuple[Path, Progress]]:
        """Newest first. A checkpoint is of use only together with the best epoch that it names."""
        found = []
        for path in sorted(self.folder.glob("step-*.safetensors"), reverse=True):
            try:
                progress = Progress(**_read_details(path))
                if progress.best_epoch:
                    _read_details(self._epoch_file(progress.best_epoch))
                found.append((path, progress))
            except (SafetensorError, OSError):
                logger.warning("Passing over the damaged checkpoint %s", path)
        return found

    def _epoch_file(self, epoch: int) -> Path:
        return self.folder / f"epoch-{epoch:04}.safetensors"


def _write(path: Path, tensors: dict[str, Tensor], details: dict[str, Any]) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        with atomically(path) as scratch:
            save_file(
                on_host, scratch, {"format_version": str(FORMAT_VERSION), "details": json.dumps(details)}
            )
    except (SafetensorError, OSError) as error:
        raise RunError(
            f"cannot write {path}: {error}. Free some space; the same command then resumes."
        ) from None


def _read_details(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    if int(metadata["format_version"]) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer fairray; upgrade to read it")
    return json.loads(metadata["details"])
