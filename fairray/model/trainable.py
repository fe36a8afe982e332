"""A model taken apart into bodies and projections, with all that the job does not train frozen."""

import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fairray.config.towers import Model, TrainedPart
from fairray.config.training import Contrastive
from fairray.errors import UserError
from fairray.model.backend import Backend, Side
from fairray.model.encoder import Body, DualEncoder, Tower
from fairray.model.usage import USAGE_FILE, write_usage
from fairray.storage.files import atomically

# They differ in shape and length, as a user's will.
EXAMPLE_TEXTS = ["a", "a photo of a scan of the left eye"]
EXAMPLE_IMAGES = [
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8))
    for shape in ((40, 60), (70, 50))
]
# Where SigLIP's pretraining starts the logit of an unrelated pair (Zhai et al., 2023).
UNRELATED_LOGIT = -10
STALE_BIAS = (
    "This model was pretrained with the sigmoid loss. The softmax loss leaves its bias as it is, "
    "so its sigmoid probabilities no longer hold."
)


class TrainableModel:
    """`encoder` shares its memory with the back end's whole `state`, so that training it trains that.

    The `contrastive` loss is by default the one that the model was pretrained with.
    """

    def __init__(self, backend: Backend, settings: Model, contrastive: Contrastive | None = None) -> None:
        self.backend, self.warnings = backend, list(backend.warnings)
        module = backend.module.requires_grad_(False)
        self.state: dict[str, Tensor] = module.state_dict()
        if settings.temperature:
            module.logit_scale.data.fill_(-math.log(settings.temperature))
        bias = getattr(module, "logit_bias", None)
        self.contrastive = contrastive or ("softmax" if bias is None else "sigmoid")
        if self.contrastive == "softmax" and bias is not None:
            self.warnings.append(STALE_BIAS)
            bias = None
        elif self.contrastive == "sigmoid" and bias is None:
            bias = self._first_bias()
        self._adapted: list[nn.Module] = []
        self.image_body, image = self._split("image", settings.train_image, settings.lora_rank)
        self.text_body, text = self._split("text", settings.train_text, settings.lora_rank)
        self.encoder = DualEncoder(
            image, text, _scalar(module.logit_scale), None if bias is None else _scalar(bias)
        )
        for scalar in self.encoder.parameters(recurse=False):
            scalar.requires_grad_(settings.train_temperature)
        self._freeze_unused(settings)

    def tokenize(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        """Padded tokens, and for each text the length that can be cut to without changing its features."""
        tokens = self.backend.tokenizer(texts)
        return tokens, self.backend.text_lengths(tokens)

    def count_blocks(self) -> None:
        """Fill in `blocks_after` for each body that trains."""
        sides: dict[Side, Body | None] = {"image": self.encoder.image.body, "text": self.encoder.text.body}
        for side, body in sides.items():
            if body:
                blocks = enumerate(reversed(self.backend.blocks(side)))
                after = {weight: count for count, block in blocks for weight in block}
                body.blocks_after = {name: after.get(weight, 0) for name, weight in body.named_parameters()}

    def save(self, folder: Path) -> None:
        """In the format that it came in, with what LoRA has learnt merged in. It cannot train on."""
        for tower in self._adapted:
            merge_adapters(tower)
        self.backend.save(self.state, folder)

    def _first_bias(self) -> Tensor:
        """A bias for a model that has none, which brings unrelated pairs to `UNRELATED_LOGIT`."""
        cosines = self.backend.embed_images(EXAMPLE_IMAGES) @ self.backend.embed_texts(EXAMPLE_TEXTS).T
        return (UNRELATED_LOGIT - self.backend.module.logit_scale.exp() * cosines.mean()).round()

    def _split(self, side: Side, trained: TrainedPart, lora_rank: int) -> tuple[Body, Tower]:
        tower, key = self.backend.tower(side), f"model.train_{side}"
        frozen = trained in ("projection", "none")
        tower.requires_grad_(trained == "all")
        if isinstance(trained, int):
            if trained > len(blocks := self.backend.blocks(side)):
                raise UserError(f"{key} is {trained}, more blocks than the tower has; write `all`")
            for weight in (weight for block in blocks[-trained:] for weight in block):
                weight.requires_grad_(True)
        projection = self.backend.detach_projection(side, frozen=frozen)
        if trained == "projection" and projection is None:
            self.warnings.append(f"{key} is projection, but that tower has none, so it is not trained.")
        if trained == "lora":
            add_adapters(tower, lora_rank, key)
            self._adapted.append(tower)
        body = self.backend.body(side).eval()
        projection = (projection or nn.Identity()).requires_grad_(trained != "none")
        return body, Tower(None if frozen else body, projection)

    def _freeze_unused(self, settings: Model) -> None:
        """DDP waits for a gradient from every trainable weight, and some towers hold unused ones."""
        examples = {
            "image": self.backend.preprocessing.pixels(EXAMPLE_IMAGES[:1]),
            "text": self.tokenize(EXAMPLE_TEXTS[:1])[0],
        }
        for side, example in examples.items():
            if body := getattr(self.encoder, side).body:
                if not (features := body(example)).requires_grad:
                    raise UserError(
                        f"model.train_{side} is {getattr(settings, f'train_{side}')}, which reaches no "
                        "weight that this tower uses; train more of its last blocks, or its projection"
                    )
                features.sum().backward()
                for weight in body.parameters():
                    weight.requires_grad_(weight.grad is not None)
                    weight.grad = None


def _scalar(weight: Tensor) -> nn.Parameter:
    """The weight as a scalar, since some models keep it as a vector of one."""
    return nn.Parameter(weight.data.view(()))


def add_adapters(tower: nn.Module, rank: int, key: str) -> None:
    """Only the adapters are left to train. They start at zero, and always from the same random factor."""
    from peft import LoraConfig, inject_adapter_in_model

    linear_maps = [name for name, module in tower.named_modules() if isinstance(module, nn.Linear)]
    # open_clip's attention holds query, key and value as a bare weight, which no module name reaches.
    bare_weights = [name for name, _ in tower.named_parameters() if name.endswith(".in_proj_weight")]
    if not linear_maps:
        raise UserError(f"{key} is lora, but the tower has no linear layer; train its last blocks instead")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        # In two passes, because PEFT cannot reach a linear map inside an attention that it has wrapped.
        for kind, targets in (("target_modules", linear_maps), ("target_parameters", bare_weights)):
            if targets:
                inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, **{kind: targets}), tower)
                del tower.peft_config


def merge_adapters(tower: nn.Module) -> None:
    """Add each adapter to the weight that it adapts, in place."""
    from peft.tuners.lora import LoraLayer

    for module in tower.modules():
        if isinstance(module, LoraLayer):
            module.merge()


def export_model(model: TrainableModel, folder: Path, usage: dict[str, Any]) -> None:
    """`usage` holds the prompts, the head and the threshold."""
    with atomically(folder) as scratch:
        scratch.mkdir()
        model.save(scratch)
        write_usage(scratch, usage)
        # safetensors lets only the owner read its files, but a model is often served by another account.
        for file in scratch.glob("*.safetensors"):
            shutil.copymode(scratch / USAGE_FILE, file)
