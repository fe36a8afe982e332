"""Takes an open_clip model apart into bodies and projections, and freezes what the job does not train."""

import math
import warnings
from typing import Any

import open_clip
import torch
from open_clip.hf_model import HFTextEncoder
from torch import Tensor, nn

from fairray.config.training import Model, TrainedPart
from fairray.errors import UserError
from fairray.model.bodies import Body, body_of, ignores_what_follows_the_end
from fairray.model.encoder import DualEncoder, Tower
from fairray.model.loading import Clip
from fairray.model.lora import add_adapters, merge_adapters

# Where each kind of tower keeps its last linear map.
PROJECTIONS = {
    "visual": (
        "proj",
        "attnpool.c_proj",
        "head.proj",
        "head.mlp.fc2",
        "head.pool.proj",
        "trunk.head",
        "trunk.head.fc",
    ),
    "text": ("text_projection", "proj", "proj.2"),
}


class Parts:
    """`clip` in pieces that share their memory with its whole `state`, so that training them trains it."""

    def __init__(self, clip: Clip, settings: Model) -> None:
        self.clip = clip
        self.state: dict[str, Tensor] = clip.module.state_dict()
        clip.module.requires_grad_(False)
        self._adapted: list[nn.Module] = []
        self.image_body, image = self._split("visual", settings.train_image, "model.train_image", settings)
        self.text_body, text = self._split("text", settings.train_text, "model.train_text", settings)
        log_scale = clip.module.logit_scale.requires_grad_(settings.train_temperature)
        if settings.temperature:
            log_scale.data.fill_(-math.log(settings.temperature))
        self.encoder = DualEncoder(image, text, log_scale)
        if image.body or text.body:
            self._freeze_unused()
        if not set(self.encoder.trainable()) - {"log_scale"}:
            raise UserError(
                "model: these towers have no projection to train; train their last blocks instead"
            )

    def tokenize(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        """Padded tokens, and for each text the length that can be cut to without changing its features."""
        tokens, tower = self.clip.tokenizer(texts), self.text_body.tower
        lengths = torch.full((len(tokens),), tokens.shape[1])
        if isinstance(tower, HFTextEncoder) and tower.config.pad_token_id is not None:
            lengths = ((tokens != tower.config.pad_token_id) * torch.arange(1, tokens.shape[1] + 1)).amax(
                dim=1
            )
        elif ignores_what_follows_the_end(tower):
            lengths = tokens.argmax(dim=1) + 1
        return tokens, lengths

    def merge_adapters(self) -> None:
        """Bring what LoRA has learnt into `state`, for export."""
        for tower in self._adapted:
            merge_adapters(tower)

    def _split(self, name: str, trained: TrainedPart, key: str, settings: Model) -> tuple[Body, Tower]:
        tower = getattr(self.clip.module, name)
        _unfreeze(tower, trained, key)
        projection = _remove_projection(tower, PROJECTIONS[name]).requires_grad_(trained != "none")
        if trained == "lora":
            add_adapters(tower, settings.lora_rank, key)
            self._adapted.append(tower)
        body = body_of(tower).eval()
        return body, Tower(None if trained in ("projection", "none") else body, projection)

    def _freeze_unused(self) -> None:
        """DDP waits for a gradient from every trainable weight, and some towers hold unused ones."""
        size = open_clip.utils.to_2tuple(self.clip.preprocessing["size"])
        examples = (
            (self.encoder.image, torch.zeros(1, 3, *size)),
            (self.encoder.text, self.tokenize(["a"])[0]),
        )
        for tower, example in examples:
            if tower.body:
                tower.body(example).sum().backward()
                for parameter in tower.body.parameters():
                    parameter.requires_grad_(parameter.grad is not None)
                    parameter.grad = None


def _unfreeze(tower: Any, trained: TrainedPart, key: str) -> None:
    if trained == "all":
        tower.requires_grad_(True)
    elif isinstance(trained, int):
        remaining = trained
        # open_clip imports a deprecated module of timm here.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            groups = tower.layer_groups()
        for name, members in reversed(groups):
            parameters = [
                p for m in members for p in ([m] if isinstance(m, nn.Parameter) else m.parameters())
            ]
            for parameter in parameters:
                parameter.requires_grad_(True)
            # The head, or a last norm by itself, is not a block.
            remaining -= name != "proj" and any(parameter.ndim > 1 for parameter in parameters)
            if remaining == 0:
                return
        raise UserError(f"{key} is {trained}, more blocks than the tower has; write `all`")


def _remove_projection(tower: nn.Module, paths: tuple[str, ...]) -> nn.Module:
    for path in paths:
        *parents, name = path.split(".")
        owner: Any = tower
        for parent in parents:
            owner = getattr(owner, parent, None)
        found = getattr(owner, name, None)
        if isinstance(found, nn.Parameter):
            setattr(owner, name, None)
            projection = nn.Linear(found.shape[0], found.shape[1], bias=False, device="meta")
            projection.weight = nn.Parameter(found.data.T)
            return projection
        if isinstance(found, nn.Linear):
            stand_in = _identity_linear(found.in_features) if name == "c_proj" else nn.Identity()
            setattr(owner, name, None if name == "text_projection" else stand_in)
            return found
    return nn.Identity()


def _identity_linear(size: int) -> nn.Linear:
    """For attention pooling, which reads its projection's weight and never calls it."""
    identity = nn.Linear(size, size, device="meta")
    identity.weight, identity.bias = nn.Parameter(torch.eye(size)), nn.Parameter(torch.zeros(size))
    return identity.requires_grad_(False)
