"""A whole job: its sections, and the rules between them. docs/job.md describes each key."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from fairray.config.data import Data
from fairray.config.fields import INTERSECTION, Section
from fairray.config.judging import Comparison, Evaluation, Search
from fairray.config.platform import Checkpointing, Cluster, Tracking
from fairray.config.training import Fairness, Model, Train

FORMAT_VERSION = 1
# Keys that may change between the commands that work on one folder. The data has a fingerprint instead.
FREE_KEYS = (
    "cluster.",
    "tracking.",
    "data.manifest",
    "data.images",
    "train.micro_batch_size",
    "train.activation_checkpointing",
    "train.compile",
    "checkpoints.",
    "evaluation.test",
    "comparison.seeds",
    "search.concurrency",
    "search.minutes",
)


class Job(Section):
    """A whole job. Validation fills in every default that depends on another key."""

    format_version: int = FORMAT_VERSION
    name: Annotated[str, Field(min_length=1, max_length=100)] = "job"
    data: Data
    model: Model = Field(default_factory=Model)
    fairness: Fairness = Field(default_factory=lambda: Fairness.model_validate({}))
    train: Train = Field(default_factory=Train)
    evaluation: Evaluation = Field(default_factory=Evaluation)
    comparison: Comparison = Field(default_factory=Comparison)
    search: Search | None = None
    cluster: Cluster = Field(default_factory=Cluster)
    checkpoints: Checkpointing = Field(default_factory=Checkpointing)
    tracking: Tracking = Field(default_factory=Tracking)

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        labelled = self.data.label is not None
        self.fairness.derive(attributes=dict.fromkeys(self.data.attributes, 1.0))
        self.evaluation.derive(select="auc" if labelled else "recall")
        self.comparison.derive(
            attribute=next(iter(self.fairness.attributes)), gap="eodds" if labelled else "recall_gap"
        )
        self._check_attributes("fairness.attributes", list(self.fairness.attributes))
        self._check_attributes("comparison.attribute", [str(self.comparison.attribute)])
        if not labelled:
            self._check_needs_no_label()
        if self.train.batch_size < self.cluster.workers:
            raise ValueError("train.batch_size is the global batch: make it at least cluster.workers")
        return self

    def _check_attributes(self, key: str, names: list[str]) -> None:
        for part in (part for name in names for part in name.split(INTERSECTION)):
            if part not in self.data.attributes:
                raise ValueError(f"{key} names {part!r}; choose among {list(self.data.attributes)}")

    def _check_needs_no_label(self) -> None:
        uses_label = {
            "fairness.score: decision": self.fairness.score == "decision",
            "fairness.given_label": self.fairness.given_label,
            "train.label_loss": self.train.label_loss > 0,
            "evaluation.probe": self.evaluation.probe,
            f"evaluation.select: {self.evaluation.select}": self.evaluation.select not in ("recall", "last"),
            f"comparison.gap: {self.comparison.gap}": self.comparison.gap != "recall_gap",
        }
        for setting, used in uses_label.items():
            if used:
                raise ValueError(f"{setting} needs data.label and data.prompts")

    @property
    def reported_attributes(self) -> list[str]:
        """Every attribute, then the intersections that the job penalises or compares."""
        named = [*self.data.attributes, *self.fairness.attributes, self.comparison.attribute]
        return [name for name in dict.fromkeys(named) if name]
