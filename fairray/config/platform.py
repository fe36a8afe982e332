"""The job's `cluster`, `checkpoints` and `tracking` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fairray.config.fields import Count, NonNegative, Section, Text


class Cluster(Section):
    workers: Count = 1
    min_workers: Count | None = None
    cores: Count | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    accelerator: Text | None = None
    restarts: Annotated[int, Field(ge=0)] = 3
    wait_minutes: NonNegative = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.fewest_workers > self.workers:
            raise ValueError("min_workers is above workers, which is the most; lower it")
        if self.accelerator and self.device == "cpu":
            raise ValueError("accelerator names a kind of GPU; remove it, or set device: cuda")
        return self

    @property
    def fewest_workers(self) -> int:
        return self.min_workers or self.workers


class Checkpointing(Section):
    seconds: NonNegative = 600
    steps: Count | None = None
    # The second is what a damaged one falls back to.
    keep: Annotated[int, Field(ge=2)] = 2


class Tracking(Section):
    uri: Text | None = None
    experiment: Text = "fairray"
