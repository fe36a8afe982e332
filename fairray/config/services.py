"""The sections of a job that say where it runs and where its records go."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fairray.config.fields import (
    Count,
    NonNegative,
    Section,
    Text,
)


class Cluster(Section):
    workers: Count = 1
    """The workers, each with one GPU if GPUs are used. Their number changes the result only if a tower has
    dropout of its own."""
    min_workers: Count | None = None
    """Makes the run elastic: it goes on with as few as this, and grows back when nodes come."""
    cores: Count | None = None
    """For each worker; by default as many as fit. Set it to let several CPU jobs run at once."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs if the cluster has any at the start."""
    accelerator: Text | None = None
    """Ray's name for a kind of GPU, such as `A100`."""
    restarts: Annotated[int, Field(ge=0)] = 3
    """How often to restart after a lost worker or node. A user's error is never retried."""
    wait_minutes: NonNegative = 0
    """How long to wait for an autoscaler. At 0, a job that the cluster cannot hold is refused at once. A lost
    node gets five minutes at least."""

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


class Tracking(Section):
    uri: Text | None = None
    """The MLflow store; by default `MLFLOW_TRACKING_URI`, else SQLite in `./runs/mlflow.db`."""
    experiment: Text = "fairray"
    """The MLflow experiment."""
    smallest_group: Count = 5
    """A group with fewer subjects is left out of MLflow, the model's folder and exports. Many hospitals ask
    for 11."""
