"""The job's `cluster` and `tracking` sections."""

from typing import Literal

from fairray.config.fields import Count, Section, Text


class Cluster(Section):
    workers: Count = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"


class Tracking(Section):
    uri: Text | None = None
    experiment: Text = "fairray"
