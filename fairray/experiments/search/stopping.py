"""How a trial's workers hear that it is to stop early."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

from fairray.config import Job
from fairray.storage.files import write_text
from fairray.storage.folder import RunFolder

# Progress counts in percent of a trial's epochs, which may themselves be searched.
RUNGS = (33, 66)
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class EarlyStopping:
    """Where a trial pauses to hear whether it goes on. It ends by itself, and so frees its workers."""

    folder: RunFolder
    job: Job

    def rung_at(self, epoch: int) -> int | None:
        epochs = self.job.train.epochs
        # While lambda still rises, a trial's gap says little of where it will end.
        if not self.job.fairness.warmup_fraction < epoch / epochs < 1:
            return None
        reached = [rung for rung in RUNGS if math.ceil(rung * epochs / 100) == epoch]
        return max(reached, default=None)

    def decide(self, epoch: int, *, stop: bool) -> None:
        write_text(self._file(epoch), "stop" if stop else "continue")

    def __call__(self, epoch: int) -> bool:
        """In the first worker: wait for the decision, if one is due, and say whether it is to stop."""
        if self.rung_at(epoch) is None:
            return False
        while not self._file(epoch).exists():
            time.sleep(POLL_SECONDS)
        return self._file(epoch).read_text() == "stop"

    def _file(self, epoch: int) -> Path:
        return self.folder.path / "decisions" / f"epoch-{epoch}"
