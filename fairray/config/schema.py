"""A whole job, and the rules between its sections."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from fairray.config.data import Data
from fairray.config.fairness import Fairness
from fairray.config.fields import (
    INTERSECTION,
    Section,
    has_target,
)
from fairray.config.search import SearchSettings
from fairray.config.services import Cluster, Tracking
from fairray.config.terms import ComparisonSettings, Requirements
from fairray.config.towers import Model
from fairray.config.training import Checkpointing, Evaluation, Train

FORMAT_VERSION = 1

# For a job with a label that says nothing of training.
RECIPE = {"method": "refit", "lambda_": 3.0, "max_loss": 0.01}
# What turns a job into its own control.
CONTROL = {"fairness.lambda": 0.0, "fairness.training_lambda": 0.0}
# Keys that may change between the commands that work on one folder. The data has a fingerprint instead.
FREE_KEYS = (
    "cluster.",
    "tracking.",
    "data.manifest",
    "data.images",
    "data.join",
    "data.reports",
    "data.uncertain",
    "data.unmentioned",
    "train.micro_batch_size",
    "train.activation_checkpointing",
    "train.compile",
    "checkpoints.",
    "evaluation.test",
    "comparison.seeds",
    "comparison.arms",
    "search.concurrency",
    "search.minutes",
)


class Job(Section):
    """A whole job. Validation fills in every default that depends on another key."""

    format_version: int = FORMAT_VERSION
    """A file from a newer release is refused."""
    name: Annotated[str, Field(min_length=1, max_length=100)] = "job"
    """It names the output folder; by default it is the job file's name."""
    data: Data
    """The table, the images, and what the columns mean."""
    model: Model = Field(default_factory=Model)
    """The pretrained model, and which parts of it train."""
    fairness: Fairness = Field(default_factory=lambda: Fairness.model_validate({}))
    """The penalty, and where it is fitted."""
    train: Train = Field(default_factory=Train)
    """How the towers train."""
    evaluation: Evaluation = Field(default_factory=Evaluation)
    """How one run is scored."""
    comparison: ComparisonSettings = Field(default_factory=ComparisonSettings)
    """The terms of the verdict. State them before you train."""
    requirements: Requirements = Field(default_factory=Requirements)
    """What a model must reach to be of use."""
    search: SearchSettings | None = None
    """What `fairray tune` tries."""
    cluster: Cluster = Field(default_factory=Cluster)
    """The workers."""
    checkpoints: Checkpointing = Field(default_factory=Checkpointing)
    """How often a run is saved."""
    tracking: Tracking = Field(default_factory=Tracking)
    """Where the records go."""

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        labelled = self.data.labelled
        self.fairness.derive(attributes=dict.fromkeys(self.data.attributes, 1.0))
        self.evaluation.derive(select="auc" if labelled else "recall")
        self.comparison.derive(
            attribute=next(iter(self.fairness.attributes)), gap="eodds" if labelled else "recall_gap"
        )
        self._check_attributes("fairness.attributes", list(self.fairness.attributes))
        self._check_attributes("comparison.attribute", self.comparison.attributes)
        if labelled:
            self._suggest_fairness()
        else:
            self._check_needs_no_label()
        self._resolve_findings()
        if self.refits:
            self._resolve_refit()
        if self.learns_notes:
            self._resolve_notes()
        if self.comparison.folds == "site" and not self.data.site:
            raise ValueError("comparison.folds: site needs the sites' column as data.site")
        held_out = (self.data.hold_out, self.data.inner_hold_out)
        if self.comparison.folds == "site" or any(each and each.site for each in held_out):
            # Only the validation rows show what trained towers add, and those of one site may be few and odd.
            self.data.derive(validation="random" if self.refits and self.train.epochs else "sites")
        if self.data.validation == "sites" and not self.data.site:
            raise ValueError("data.validation: sites needs the sites' column as data.site")
        if self.train.augment and self.train.epochs and self.model.train_image in ("projection", "none"):
            raise ValueError(
                "train.augment needs an image tower that trains, since a frozen one sees each image once; "
                "set model.train_image to all, lora or a number of blocks, or remove train.augment"
            )
        if self.fairness.training_lambda and not self.train.epochs:
            raise ValueError(
                "fairness.training_lambda needs towers that train; set train.epochs, or remove it"
            )
        if self.train.batch_size < self.cluster.workers:
            raise ValueError("train.batch_size is the global batch: make it at least cluster.workers")
        return self

    def _suggest_fairness(self) -> None:
        """The penalty aims at the gap that is judged, and the towers train only if the job speaks of that."""
        fairness, gap = self.fairness, self.comparison.gap
        if gap != "recall_gap" or self.refits:
            fairness.suggest(score="decision")
        if fairness.score == "pair":
            return
        fairness.suggest(given_label=gap != "dpd", **{"epsilon": 1.0} if fairness.standardize else {})
        if not (
            any(f"train.{key}" not in ("train.seed", *FREE_KEYS) for key in self.train.model_fields_set)
            or self.model.model_fields_set & {"train_image", "train_text"}
            or self.model.has_random_weights
            or fairness.scope == "shard"
            or (fairness.method == "training" and "method" in fairness.model_fields_set)
        ):
            self.train.suggest(epochs=0)
            fairness.suggest(**{} if self.refits else RECIPE)

    def _resolve_findings(self) -> None:
        findings, fairness, threshold = list(self.data.findings), self.fairness, self.evaluation.threshold
        named = {
            "comparison.findings": self.comparison.findings or [],
            "evaluation.threshold": threshold if isinstance(threshold, dict) else [],
        }
        for key, names in named.items():
            if strange := [name for name in names if name not in findings]:
                known = f"data.findings has {findings}" if findings else "this job has no findings"
                hint = ". For a threshold by group, set fairness.method: group_thresholds"
                raise ValueError(f"{key} names {strange[0]!r}; {known}" + hint * ("threshold" in key))
        if has_target(threshold) and not (findings or self.data.positive):
            raise ValueError(f"evaluation.threshold: {threshold} needs a label with two classes, or findings")
        if not findings:
            return
        self.comparison.derive(findings=findings)
        if fairness.score == "pair" and fairness.given_label:
            raise ValueError("a pair's score belongs to no one finding; set fairness.score: decision")
        judging = self.comparison.gap, self.evaluation.select, self.search and self.search.metric
        if any("recall" in str(metric) for metric in judging):
            raise ValueError("findings are not judged by recall; choose another gap, select or metric")

    def _resolve_refit(self) -> None:
        fairness, gap = self.fairness, self.comparison.gap
        if fairness.score == "pair":
            raise ValueError(
                f"fairness.method: {fairness.method} has no pair scores; set fairness.score: decision"
            )
        if fairness.scope == "shard":
            raise ValueError(f"fairness.method: {fairness.method} has no shards; set fairness.scope: global")
        if gap == "recall_gap":
            raise ValueError(
                f"fairness.method: {fairness.method} leaves recall as it is; choose another comparison.gap"
            )

    def _resolve_notes(self) -> None:
        self.model.suggest(train_text="none", train_temperature=False)
        needs = {
            "data.label": self.data.label,
            "a fairness.method that refits, with fairness.head: stacked": self.stacks,
            "an image tower that trains": self.model.train_image != "none",
            "model.train_text: none": self.model.train_text == "none",
            "model.train_temperature: false": not self.model.train_temperature,
            "train.label_loss: 0, since a note tells its label": not self.train.label_loss,
        }
        if lacking := [need for need, met in needs.items() if not met]:
            raise ValueError(f"train.contrastive: notes needs {lacking[0]}")

    def _check_attributes(self, key: str, names: list[str]) -> None:
        for part in (part for name in names for part in name.split(INTERSECTION)):
            if part not in self.data.attributes:
                raise ValueError(f"{key} names {part!r}; choose among {list(self.data.attributes)}")

    def _check_needs_no_label(self) -> None:
        uses_label = {
            f"fairness.method: {self.fairness.method}": self.refits,
            "fairness.score: decision": self.fairness.score == "decision",
            "fairness.given_label": self.fairness.given_label,
            "train.label_loss": self.train.label_loss > 0,
            "evaluation.probe": self.evaluation.probe,
            "data.case_mix": self.data.case_mix,
            **{f"requirements.{rate}": True for rate in self.requirements.minimums},
            f"evaluation.select: {self.evaluation.select}": self.evaluation.select not in ("recall", "last"),
            f"comparison.gap: {self.comparison.gap}": self.comparison.gap != "recall_gap",
        }
        for setting, used in uses_label.items():
            if used:
                raise ValueError(f"{setting} needs data.label and data.prompts")

    @property
    def refits(self) -> bool:
        """Whether a new last layer is fitted to the images' embeddings, after any training."""
        return self.fairness.method != "training"

    @property
    def stacks(self) -> bool:
        return self.refits and self.fairness.head == "stacked"

    @property
    def learns_notes(self) -> bool:
        return self.train.contrastive == "notes" and self.train.epochs > 0

    @property
    def towers(self) -> Model:
        """`model` as it is run: without epochs its towers are frozen, and so share the cached features."""
        frozen = {"train_image": "none", "train_text": "none"}
        return self.model if self.train.epochs else self.model.model_copy(update=frozen)

    @property
    def learns(self) -> bool:
        """If not, the model is only scored."""
        return self.train.epochs > 0 or self.refits

    @property
    def reported_attributes(self) -> list[str]:
        """Every attribute, then the intersections that the job penalises or compares, then the site."""
        named = [
            *self.data.attributes,
            *self.fairness.attributes,
            *self.comparison.attributes,
            self.data.site,
        ]
        return [name for name in dict.fromkeys(named) if name]
