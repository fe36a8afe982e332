"""The sections of a job that say how one run is trained, saved and scored."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError, field_validator

from fairray.config.fields import (
    Count,
    NonNegative,
    Positive,
    Section,
    Seed,
    Target,
    Text,
)

Contrastive = Literal["softmax", "sigmoid"]
Probability = Annotated[float, Field(ge=0, le=1)]
Change = Annotated[float, Field(ge=0, le=0.5)]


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
    """The global batch, whatever the number of workers. Each batch holds every penalised group."""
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
    of note, whose vectors start from a probe and not from the text tower, and learn at ten times the rate;
    it needs a label and a stacked head."""
    token_dropout: Annotated[float, Field(ge=0, le=0.95)] = 0.0
    """The share of an image's tokens that the trained blocks do not see, in training and in each epoch's
    validation. A step is faster by nearly as much."""
    own_loss: Annotated[str, Field(pattern=r"^[\w.]+:\w+$")] | None = None
    """A further term, as `module:function`. It takes the global batch's image and text embeddings, its
    labels, and a dictionary of its groups by attribute, as tensors in which -1 is missing. It returns one
    finite number, also for a batch that lacks a group which is not penalised."""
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


class Checkpointing(Section):
    seconds: NonNegative = 600
    """The time between checkpoints. Each epoch also ends with one."""
    steps: Count | None = None
    """The steps between checkpoints."""
    # The second is what a damaged one falls back to.
    keep: Annotated[int, Field(ge=2)] = 2
    """How many are kept."""
