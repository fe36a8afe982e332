"""Where a trial pauses to hear whether it goes on. It ends by itself, and so frees its workers."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairray.files import write_text
from fairray.folder import RunFolder
from fairray.search.judging import Judge
from fairray.search.trials import Ledger, Trial

# Progress counts in percent of a trial's epochs, which may themselves be searched.
RUNGS = (33, 66)
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Gate:
    folder: RunFolder
    epochs: int

    def rung_at(self, epoch: int) -> int | None:
        reached = [rung for rung in RUNGS if math.ceil(rung * self.epochs / 100) == epoch < self.epochs]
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


def rung_result(ledger: Ledger, trial: Trial, record: dict[str, Any]) -> dict[str, Any] | None:
    """What ASHA ranks, if an epoch's record is at a rung: its merit against the control at the same stage."""
    epochs = ledger.job_of(trial).train.epochs
    rung = Gate(trial.folder, epochs).rung_at(record["epoch"])
    if rung is None:
        return None
    control = ledger.trials()[0]
    stages = [earlier["validation"] for earlier in control.epochs()] or [control.validation()]
    same_stage = stages[math.ceil(record["epoch"] * len(stages) / epochs) - 1]
    return {
        "progress": rung,
        "epoch": record["epoch"],
        "merit": Judge(ledger.job).merit(record["validation"], same_stage),
    }
