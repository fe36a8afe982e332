"""The sections of a job other than `data`, and the rules between them."""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError, field_validator, model_validator

from fairray.config.data import MAX_FOLDS, Data
from fairray.config.fields import (
    INTERSECTION,
    Count,
    GapName,
    NonNegative,
    Positive,
    Section,
    Seed,
    Target,
    Text,
    has_target,
    tidy_attribute,
)
from fairray.config.terms import ComparisonSettings, Requirements

TrainedPart = Literal["all", "lora", "projection", "none"] | Count
Contrastive = Literal["softmax", "sigmoid"]
Probability = Annotated[float, Field(ge=0, le=1)]
Change = Annotated[float, Field(ge=0, le=0.5)]
# OpenAI's names for its models, such as ViT-B/32, only look like one.
HUB_ID = re.compile(r"(?!ViT-\w/)\w[\w.-]*/\w[\w.-]*")
FORMAT_VERSION = 1
DEFAULT_MODEL = "google/siglip-base-patch16-224"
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


class Model(Section):
    name: Text | None = None
    """`ORG/NAME` on the Hugging Face hub, a folder, or an open_clip name; also `hf-hub:ID` and
    `local-dir:FOLDER`. By default it is `google/siglip-base-patch16-224`. A gated model needs `HF_TOKEN`."""
    pretrained: Text | None = None
    """For an open_clip name: one of its tags, `random`, or a weights file. A file gets the preprocessing of
    an `open_clip_config.json` beside it, else that of the name's published weights."""
    image_tower: Text | None = None
    """In place of `name`: a timm model, which new projections join to `text_tower`."""
    text_tower: Text | None = None
    """A Hugging Face model: BERT, RoBERTa, XLM-RoBERTa, ModernBERT, mT5 or M2M-100."""
    embedding_size: Count = 256
    """The width of those new projections."""
    image_size: Count | None = None
    """Pixels a side; by default the model's. The exported model takes this size."""
    train_image: TrainedPart = "all"
    """What trains in the image tower. A number means that many last blocks and all after them. `lora` trains
    the projection, and adapters that are merged on export. SigLIP's `projection` is the MLP that ends its
    attention pooling. Batch normalisation always keeps its pretrained statistics."""
    train_text: TrainedPart = "all"
    """What trains in the text tower, likewise."""
    lora_rank: Count = 16
    """The rank of `lora`'s adapters."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout on the features before each projection, seeded by sample and step."""
    temperature: Annotated[float, Field(ge=0.001, le=1)] | None = None
    """Where the contrastive loss's temperature starts; by default the model's. A CLIP's is kept between 0.01,
    or this if it is lower, and 1."""
    train_temperature: bool = True
    """Whether the temperature trains, and with it the sigmoid loss's bias."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.image_tower or self.text_tower:
            if not (self.image_tower and self.text_tower) or self.name or self.pretrained:
                raise ValueError("give name and pretrained, or image_tower and text_tower")
        elif self.name is None:
            if self.pretrained:
                raise ValueError(
                    "pretrained needs the name of an open_clip model, such as ViT-B-16-quickgelu"
                )
            self.derive(name=f"hf-hub:{DEFAULT_MODEL}")
        elif self.name.startswith(("hf-hub:", "local-dir:")):
            if self.pretrained:
                raise ValueError(f"{self.name} brings its own weights; remove pretrained")
        elif not self.pretrained and HUB_ID.fullmatch(self.name):
            self.name = f"hf-hub:{self.name}"
        elif not self.pretrained:
            raise ValueError("name needs pretrained: a tag such as openai, a weights file, or random")
        if self.train_image == self.train_text == "none":
            raise ValueError("nothing is left to train; for the untouched model set train.epochs: 0")
        return self

    @property
    def has_random_weights(self) -> bool:
        """If not, it starts the same on every seed."""
        return not self.name or self.pretrained == "random"


class Fairness(Section):
    attributes: dict[Text, NonNegative] = Field(default_factory=dict)
    """The attributes to be fair to; by default all. A list, or weights such as `{age: 1, "age & sex": 0.2}`,
    where `&` makes an intersection."""
    method: Literal["training", "refit", "balanced_rows", "group_thresholds"] = "training"
    """Where fairness is fitted: in `training`, as in FairCLIP, or in a `refit` of the last layer. A job that
    has a label and says nothing of training gets the frozen recipe: `refit`, lambda 3 and `max_loss` 0.01.
    Two baselines are refits too: `balanced_rows` weighs each group and label alike, and `group_thresholds`
    fits a threshold for each group of `comparison.attribute`."""
    head: Literal["stacked", "linear"] = "stacked"
    """What a refit fits. `stacked` is a few weights over probes of several layers. `linear` is a logistic
    regression on the embedding alone."""
    lambda_: NonNegative = Field(1.0, alias="lambda")
    """The penalty's strength, where `method` puts it. At 0, with no `training_lambda`, the job is its own
    control."""
    training_lambda: NonNegative = 0.0
    """For a job with a refit: the strength of an independent penalty in training."""
    max_loss: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The AUC and balanced accuracy that a refit may lose, such as 0.01. It then chooses among ten strengths,
    five a decade up to `lambda`. Keep it below `comparison.margin`."""
    warmup_fraction: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of training over which lambda rises from 0, so that a new model learns before it is
    penalised. Use it with `evaluation.select: last`."""
    epsilon: Positive = 0.01
    """Sinkhorn's regularisation, in squared standard deviations if the scores are standardised. For
    standardised `decision` scores it is 1 by default."""
    score: Literal["pair", "decision"] = "pair"
    """What is compared between groups. `pair` is an image's similarity to its own text, as published.
    `decision` is its similarity to a class's prompts less that to the best other class, and is the default
    with a label, unless the gap is `recall_gap`."""
    given_label: bool = False
    """Compare groups within each label, which aims at equal error rates and not equal selection rates. For
    `decision` scores it is true by default, unless the gap is `dpd`."""
    standardize: bool = True
    """Centre and scale the scores by the global batch's, so that lambda and epsilon carry over between
    models, and shrinking all scores gains nothing."""
    distance: Literal["sinkhorn", "wasserstein", "kl", "mmd_gaussian", "mmd_laplacian"] = "sinkhorn"
    """The distance between a group's scores and everyone's. Each needs its own lambda."""
    cost: Literal["squared", "absolute"] = "squared"
    """Sinkhorn's cost: `(x - y)² / 2`, which is GeomLoss's `p=2, blur=sqrt(epsilon)`, or `abs(x - y)`, which
    is its `p=1, blur=epsilon`."""
    debiased: bool = True
    """Subtract each sample's distance from itself."""
    solver: Literal["fast", "host", "pot"] = "fast"
    """`fast` solves on the GPU if there is one, and `host` never does. `pot` is the slow reference."""
    bandwidth: Positive = 0.5
    """The kernel's width in `kl` and the MMDs."""
    scope: Literal["global", "shard"] = "global"
    """`shard` penalises each worker's shard alone. It is a baseline, whose result depends on
    `cluster.workers`."""

    @field_validator("attributes", mode="before")
    @classmethod
    def _from_names(cls, value: Any) -> Any:
        names = [value] if isinstance(value, str) else value
        weights = dict.fromkeys(map(str, names), 1.0) if isinstance(names, list) else names
        return {tidy_attribute(k): v for k, v in weights.items()} if isinstance(weights, dict) else weights

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_loss is not None and self.method == "training":
            raise ValueError(
                "max_loss chooses the strength of a refit; set method: refit, or set max_loss: null and "
                "let `fairray tune` choose lambda"
            )
        if self.training_lambda and self.method == "training":
            raise ValueError(
                "with method: training, lambda is the strength in training; remove training_lambda, "
                "or set method: refit to have a fair head as well"
            )
        return self

    @property
    def strength_in_training(self) -> float:
        return self.lambda_ if self.method == "training" else self.training_lambda


class Augment(Section):
    """The largest change of each kind. Flips and colour changes can alter a finding, so they are off by
    default."""

    rotation: Annotated[float, Field(ge=0, le=180)] = 10.0
    """In degrees. What a turn or a shift uncovers is black."""
    zoom: Change = 0.1
    """As a share of the image's size."""
    shift: Change = 0.05
    """As a share of the image's size."""
    flip: Literal["none", "horizontal", "vertical", "both"] = "none"
    """Each flip is made for half of the images."""
    brightness: Change = 0.0
    """As a share."""
    contrast: Change = 0.0
    """As a share."""
    saturation: Change = 0.0
    """As a share."""


class Train(Section):
    epochs: Annotated[int, Field(ge=0)] = 10
    """0 leaves the towers untouched. It is the default if a job has a label and says nothing of training."""
    batch_size: Annotated[int, Field(ge=2)] = 256
    """The global batch, whatever the number of workers. Each batch holds every group."""
    learning_rate: Positive = 1e-5
    """AdamW's, with a linear warm-up and a cosine schedule. New projections want about 1e-3."""
    tower_learning_rate: Positive | None = None
    """For the towers below their projections; by default the same."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each block's rate as a share of the next one's, such as 0.75 when a whole tower trains."""
    weight_decay: NonNegative = 0.1
    """It never applies to norms, biases or the temperature."""
    warmup_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share of training over which the learning rate rises."""
    max_gradient_norm: Positive = 1.0
    """A longer gradient is clipped to this."""
    contrastive: Literal[Contrastive, "notes"] | None = None
    """The image-text loss; by default the one that the model was pretrained with. `softmax` does not train
    SigLIP's bias, and `sigmoid` gives a CLIP one for training alone. `notes` is the softmax over the kinds
    of note, whose vectors start from a probe and not from the text tower; it needs a label and a stacked
    head."""
    token_dropout: Annotated[float, Field(ge=0, le=0.95)] = 0.0
    """The share of an image's tokens that the trained blocks do not see, in training and in each epoch's
    validation. A step is faster by nearly as much."""
    own_loss: Annotated[str, Field(pattern=r"^[\w.]+:\w+$")] | None = None
    """A further term, as `module:function`. It takes the global batch's image and text embeddings, its
    labels, and a dictionary of its groups by attribute, as tensors in which -1 is missing. It returns one
    number."""
    label_loss: NonNegative = 0.0
    """The weight of a cross-entropy of images against the class prompts. It can close a gap with no penalty,
    so it makes a strong control."""
    sampling: Literal["proportional", "balanced"] = "proportional"
    """`balanced` draws every group and label equally often."""
    group_dro: NonNegative = 0.0
    """GroupDRO's step size, over groups and labels, such as 0.01. At 0 it is off."""
    precision: Literal["float32", "tf32", "bfloat16", "float16"] = "float32"
    """Of the towers in training. Weights, evaluation and serving stay in float32."""
    micro_batch_size: Count | Literal["auto"] | None = None
    """The rows that a tower takes at once; by default a worker's share of the batch. `auto` finds the most
    that fit."""
    activation_checkpointing: bool = False
    """Compute each block again in the backward pass, to save memory."""
    compile: bool = False
    """Run `torch.compile` on the towers."""
    augment: Augment | None = None
    """Random changes to the images: `true`, or the keys below. The image tower must train."""
    seed: Seed = 0
    """It never changes the split."""

    @field_validator("augment", mode="before")
    @classmethod
    def _from_switch(cls, value: Any) -> Any:
        if isinstance(value, str | bool):
            with suppress(ValidationError):
                return {} if TypeAdapter(bool).validate_python(value) else None
        return value


class Evaluation(Section):
    select: Literal["auc", "es_auc", "worst_auc", "recall", "last"] | None = None
    """What picks the epoch, on validation; by default `auc`, or `recall` without a label."""
    threshold: Probability | Target | dict[Text, Probability | Target] | None = None
    """A score above it is positive. By default it has the best balanced accuracy on validation, or is a
    refit's own. Give a number, a rate to reach such as `sensitivity=0.9` or `specificity=0.95`, or a mapping
    of these for some findings."""
    test: bool = True
    """`false` keeps the test split shut. Set it to `true` later, and the same folder is scored without
    training again."""
    probe: bool = False
    """Also judge a logistic regression on the training split's image embeddings, whose regularisation is
    chosen on validation."""
    resamples: Annotated[int, Field(ge=100, le=100_000)] = 1000
    """The bootstrap's resamples, for intervals and noise floors."""


class Range(Section):
    """The values that a search tries for one key."""

    choice: Annotated[list[Any], Field(min_length=1)] | None = None
    """These values. A plain list means the same."""
    uniform: tuple[float, float] | None = None
    """Any value between these two."""
    log_uniform: tuple[float, float] | None = None
    """The same on a log scale."""

    @model_validator(mode="before")
    @classmethod
    def _from_choices(cls, value: Any) -> Any:
        return {"choice": value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [self.choice, self.uniform, self.log_uniform].count(None) != 2:
            raise ValueError("give one of choice, uniform and log_uniform")
        if (bounds := self.uniform or self.log_uniform) and bounds[0] >= bounds[1]:
            raise ValueError("write the lower end first, as in [0.1, 10]")
        if self.log_uniform and self.log_uniform[0] <= 0:
            raise ValueError("a log range starts above 0; lambda 0 is always tried, as the control")
        return self


class SearchSettings(Section, title="Search"):
    space: dict[Text, Range] = Field(default_factory=dict)
    """The keys to search: any but those that fix the rows, the seed, the judging or the cluster. By default
    they are lambda from 0.1 to 100 and epsilon from 1e-3 to 1, on log scales; for raw scores, from 10 to
    10,000 and from 1e-5 to 1e-2."""
    algorithm: Literal["optuna", "random", "grid"] = "optuna"
    """`optuna` spreads six trials over the space, and then uses Optuna's TPE."""
    trials: Annotated[int, Field(ge=2, le=10_000)] | None = None
    """The number of trials, with the control; by default 12, or the whole grid."""
    minutes: Positive | None = None
    """No trial starts after this long."""
    concurrency: Count | None = None
    """Trials at once; by default as many as fit. With 1, the same seed proposes the same trials."""
    early_stopping: bool = True
    """ASHA stops the worse half at one and two thirds of the epochs, by the first fold. It never stops the
    control, nor a refit, whose epochs say nothing of its gap."""
    folds: Annotated[int, Field(ge=1, le=MAX_FOLDS)] | None = None
    """Judge each trial on so many folds of the training and validation rows; by default 3. MLflow files their
    pooled figures under `test`, though the real test split stays shut. 1 is the validation rows alone."""
    metric: (
        Literal[
            GapName,
            "auc",
            "balanced_accuracy",
            "worst_auc",
            "es_auc",
            "es_accuracy",
            "recall",
            "worst_recall",
        ]
        | None
    ) = None
    """What ranks the trials; by default `comparison.gap`."""
    seed: Seed = 0
    """The seed of the proposals."""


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


class Checkpointing(Section):
    seconds: NonNegative = 600
    """The time between checkpoints. Each epoch also ends with one."""
    steps: Count | None = None
    """The steps between checkpoints."""
    # The second is what a damaged one falls back to.
    keep: Annotated[int, Field(ge=2)] = 2
    """How many are kept."""


class Tracking(Section):
    uri: Text | None = None
    """The MLflow store; by default `MLFLOW_TRACKING_URI`, else SQLite in `./runs/mlflow.db`."""
    experiment: Text = "fairray"
    """The MLflow experiment."""
    smallest_group: Count = 5
    """A group with fewer subjects is left out of MLflow, the model's folder and exports. Many hospitals ask
    for 11."""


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
            # Trained towers leave a head only the validation rows, and those of one site may be few and odd.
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
