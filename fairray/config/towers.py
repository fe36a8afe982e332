"""The `model` section of a job: the pretrained model, and which parts of it train."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fairray.config.fields import (
    Count,
    Section,
    Text,
)

TrainedPart = Literal["all", "lora", "projection", "none"] | Count
# OpenAI's names for its models, such as ViT-B/32, only look like one.
HUB_ID = re.compile(r"(?!ViT-\w/)\w[\w.-]*/\w[\w.-]*")
DEFAULT_MODEL = "google/siglip-base-patch16-224"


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
