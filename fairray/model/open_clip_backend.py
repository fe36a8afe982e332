"""A model in open_clip's format: where its towers keep their blocks and projections, and how it is saved."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from open_clip.hf_model import HFTextEncoder
from open_clip.timm_model import TimmModel
from open_clip.tokenizer import HFTokenizer
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL.Image import Image
from safetensors.torch import save_file
from timm.layers import AttentionPoolLatent
from timm.models._manipulate import group_with_matcher
from torch import Tensor, nn
from torchvision.transforms import Compose

from fairray.model.backend import Backend, Preprocessing, Side, check_vocabulary
from fairray.model.encoder import Body, PoolingMlp
from fairray.model.open_clip_bodies import body_of, ignores_what_follows_the_end
from fairray.model.usage import OPEN_CLIP_CONFIG, TRANSFORMERS_CONFIG
from fairray.storage.files import write_json

# Where each kind of tower keeps its last linear map.
PROJECTIONS = {
    "image": (
        *("proj", "attnpool.c_proj", "head.proj", "head.mlp.fc2", "head.pool.proj"),
        *("trunk.head", "trunk.head.fc"),
    ),
    "text": ("text_projection", "proj", "proj.2"),
}


class OpenClipBackend(Backend):
    """`module` has `visual` and `text` towers, and `config` builds it in open_clip."""

    def __init__(self, module: Any, config: dict[str, Any], tokenizer: Any) -> None:
        if isinstance(tokenizer, HFTokenizer):
            check_vocabulary(tokenizer.tokenizer, module.text.vocab_size)
        self.module, self.config, self.tokenizer = module, config, tokenizer
        self.embedding_size = config["embed_dim"]
        settings = open_clip.get_model_preprocess_cfg(module)
        self._transform = image_transform_v2(PreprocessCfg(**settings), is_train=False)
        # The last two steps make floats.
        resize = Compose(self._transform.transforms[:-2])
        mean, std = (np.broadcast_to(settings[moment], 3).tolist() for moment in ("mean", "std"))
        self.preprocessing = Preprocessing(
            lambda image: np.asarray(resize(image)).transpose(2, 0, 1), mean, std, settings
        )

    def _encode_images(self, images: Sequence[Image], device: torch.device) -> Tensor:
        return self.encode_pixels(torch.stack([self._transform(image) for image in images]).to(device))

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        return self.module.encode_image(pixels)

    def _encode_texts(self, tokens: Tensor) -> Tensor:
        return self.module.encode_text(tokens)

    def tower(self, side: Side) -> Any:
        return self.module.visual if side == "image" else self.module.text

    def blocks(self, side: Side) -> list[list[nn.Parameter]]:
        tower = self.tower(side)
        head = _timm_head(tower.trunk) if isinstance(tower, TimmModel) else set()
        # open_clip imports a deprecated module of timm here.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            groups = tower.layer_groups()
        blocks: list[list[nn.Parameter]] = []
        following: list[nn.Parameter] = []
        for name, members in reversed(groups):
            weights = [p for m in members for p in ([m] if isinstance(m, nn.Parameter) else m.parameters())]
            following += weights
            if name != "proj" and any(weight.ndim > 1 and weight not in head for weight in weights):
                blocks, following = [following, *blocks], []
        return blocks

    def detach_projection(self, side: Side, *, frozen: bool) -> nn.Module | None:
        tower = self.tower(side)
        is_timms = isinstance(tower, TimmModel)
        classifier = tower.trunk.get_classifier() if is_timms else None
        for path in (
            *PROJECTIONS[side],
            *(name for name, part in tower.named_modules() if part is classifier),
        ):
            parent, _, name = path.rpartition(".")
            owner, found = _find(tower, parent), _find(tower, path)
            if isinstance(found, nn.Parameter):
                setattr(owner, name, None)
                projection = nn.Linear(found.shape[0], found.shape[1], bias=False, device="meta")
                projection.weight = nn.Parameter(found.data.T)
                return projection
            if isinstance(found, nn.Linear):
                setattr(owner, name, None if name == "text_projection" else nn.Identity())
                return found
        pooling: Any = _find(tower, "trunk.attn_pool") if is_timms else None
        ends_the_tower = isinstance(pooling, AttentionPoolLatent) and isinstance(
            tower.trunk.fc_norm, nn.Identity
        )
        return PoolingMlp(pooling, "norm") if frozen and ends_the_tower and pooling.mlp else None

    def body(self, side: Side) -> Body:
        return body_of(self.tower(side))

    def text_lengths(self, tokens: Tensor) -> Tensor:
        tower = self.module.text
        if isinstance(tower, HFTextEncoder) and tower.config.pad_token_id is not None:
            return ((tokens != tower.config.pad_token_id) * torch.arange(1, tokens.shape[1] + 1)).amax(dim=1)
        if ignores_what_follows_the_end(tower):
            return tokens.argmax(dim=1) + 1
        return torch.full((len(tokens),), tokens.shape[1])

    def save(self, state: dict[str, Tensor], folder: Path) -> None:
        # Loading moved the native text tower under `text.`; it goes back to where open_clip keeps it.
        prefix = "text." if _has_inline_text_tower(self.config) else ""
        weights = {name.removeprefix(prefix): tensor.contiguous().clone() for name, tensor in state.items()}
        save_file(weights, folder / "open_clip_model.safetensors")
        write_json(
            folder / OPEN_CLIP_CONFIG,
            {"model_cfg": self.config, "preprocess_cfg": self.preprocessing.settings},
        )
        if hasattr(self.tokenizer, "save_pretrained"):
            self.tokenizer.save_pretrained(folder)
        if isinstance(self.module.text, HFTextEncoder):
            self.module.text.config.to_json_file(folder / TRANSFORMERS_CONFIG)


def _timm_head(trunk: Any) -> set[nn.Parameter]:
    """What timm counts to neither the stem nor a block. It puts all that in one group, the last."""
    weights = dict(trunk.named_parameters())
    groups = group_with_matcher([("?", None), *weights.items()], trunk.group_matcher(), reverse=True)
    return {weight for name, weight in weights.items() if groups[name] == groups["?"]}


def _find(owner: Any, path: str) -> Any:
    for name in filter(None, path.split(".")):
        owner = getattr(owner, name, None)
    return owner


def _has_inline_text_tower(config: dict[str, Any]) -> bool:
    text = config["text_cfg"]
    custom = config.get("custom_text") or text.get("hf_model_name") or text.get("variable_text")
    return not (custom or text.get("text_arch") == "modern" or "multimodal_cfg" in config)
