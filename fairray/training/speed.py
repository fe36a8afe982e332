"""Where a step's time goes, measured without making the host wait for a GPU."""

import resource
import sys
import time
from collections import deque
from typing import Any

import torch
from torch import Tensor

PARTS = ("data", "towers", "gather", "loss", "penalty", "update")
# The metrics that describe the machine, and so differ between two runs of one job.
SPEED_METRICS = ("samples_per_second", *(f"{part}_share" for part in PARTS), "peak_memory_gb")
REPORT_SECONDS = 1.0


class Stopwatch:
    """Cuts the device's time into laps. On a GPU a lap ends when the work queued before it is done."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._seconds = dict.fromkeys(PARTS, 0.0)
        self._marks: deque[tuple[str | None, Any]] = deque()

    def lap(self, part: str | None) -> None:
        """The time since the last lap was spent on `part`; None if it was no part of a step."""
        if self.device.type == "cuda":
            mark = torch.cuda.Event(enable_timing=True)
            mark.record(torch.cuda.current_stream(self.device))
            self._marks.append((part, mark))
        else:
            self._marks.append((part, time.perf_counter()))

    def lap_on_gradient(self, tensor: Tensor, part: str) -> None:
        """A lap at the moment when the backward pass reaches `tensor`."""
        if tensor.requires_grad:
            tensor.register_hook(lambda _: self.lap(part))

    def seconds(self) -> dict[str, float]:
        """Each part's total, over the laps that have ended."""
        on_gpu = self.device.type == "cuda"
        while len(self._marks) > 1 and (not on_gpu or self._marks[1][1].query()):
            (_, start), (part, end) = self._marks.popleft(), self._marks[0]
            if part:
                self._seconds[part] += start.elapsed_time(end) / 1e3 if on_gpu else end - start
        return dict(self._seconds)


class Speedometer:
    """Reports about once a second, so that short steps are averaged and do not swell the records."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._reported, self._samples = stopwatch.seconds(), 0

    def after_step(self, samples: int, *, due: bool) -> dict[str, float]:
        self._samples += samples
        now = self._stopwatch.seconds()
        spent = [now[part] - self._reported[part] for part in PARTS]
        if not (due or sum(spent) >= REPORT_SECONDS):
            return {}
        shares = (seconds / sum(spent) for seconds in spent)
        figures = (self._samples / sum(spent), *shares, peak_memory_bytes(self._stopwatch.device) / 1e9)
        self._reported, self._samples = now, 0
        return dict(zip(SPEED_METRICS, figures, strict=True))


def peak_memory_bytes(device: torch.device) -> int:
    """Since the process began: a GPU's tensors, or the whole resident process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
