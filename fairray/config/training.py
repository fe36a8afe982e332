"""The job's `model`, `fairness` and `train` sections."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fairray.config.fields import (
    Count,
    NonNegative,
    Positive,
    Section,
    Seed,
    Text,
    tidy_attribute,
)

TrainedPart = Literal["all", "lora", "projection", "none"] | Count
Contrastive = Literal["softmax", "sigmoid"]
# OpenAI's names for its models, such as ViT-B/32, only look like one.
HUB_ID = re.compile(r"(?!ViT-\w/)\w[\w.-]*/\w[\w.-]*")


class Model(Section):
    name: Text | None = None
    pretrained: Text | None = None
    image_tower: Text | None = None
    text_tower: Text | None = None
    embedding_size: Count = 256
    image_size: Count | None = None
    train_image: TrainedPart = "all"
    train_text: TrainedPart = "all"
    lora_rank: Count = 16
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    temperature: Annotated[float, Field(ge=0.001, le=1)] | None = None
    train_temperature: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.image_tower or self.text_tower:
            if not (self.image_tower and self.text_tower) or self.name or self.pretrained:
                raise ValueError("give name and pretrained, or image_tower and text_tower")
        elif self.name is None:
            self.derive(name="ViT-B-16-quickgelu", pretrained="openai")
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


class Fairness(Section):
    attributes: dict[Text, NonNegative] = Field(default_factory=dict)
    lambda_: NonNegative = Field(1.0, alias="lambda")
    warmup_fraction: Annotated[float, Field(ge=0, le=1)] = 0.0
    epsilon: Positive = 0.01
    score: Literal["pair", "decision"] = "pair"
    given_label: bool = False
    standardize: bool = True
    distance: Literal["sinkhorn", "wasserstein", "kl", "mmd_gaussian", "mmd_laplacian"] = "sinkhorn"
    cost: Literal["squared", "absolute"] = "squared"
    debiased: bool = True
    solver: Literal["fast", "pot"] = "fast"
    bandwidth: Positive = 0.5
    scope: Literal["global", "shard"] = "global"

    @field_validator("attributes", mode="before")
    @classmethod
    def _from_names(cls, value: Any) -> Any:
        names = [value] if isinstance(value, str) else value
        weights = dict.fromkeys(map(str, names), 1.0) if isinstance(names, list) else names
        return {tidy_attribute(k): v for k, v in weights.items()} if isinstance(weights, dict) else weights


class Train(Section):
    epochs: Annotated[int, Field(ge=0)] = 10
    batch_size: Annotated[int, Field(ge=2)] = 256
    learning_rate: Positive = 1e-5
    tower_learning_rate: Positive | None = None
    weight_decay: NonNegative = 0.1
    warmup_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    max_gradient_norm: Positive = 1.0
    contrastive: Contrastive | None = None
    label_loss: NonNegative = 0.0
    sampling: Literal["proportional", "balanced"] = "proportional"
    group_dro: NonNegative = 0.0
    precision: Literal["float32", "tf32", "bfloat16", "float16"] = "float32"
    micro_batch_size: Count | None = None
    activation_checkpointing: bool = False
    compile: bool = False
    seed: Seed = 0
