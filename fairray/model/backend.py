"""What fairray needs of an image-text model, whichever library holds it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from fairray.model.encoder import Body, full_precision

Side = Literal["image", "text"]


class Unusable(Exception):
    """Why a model is refused. Loading adds which model it was."""


@dataclass(frozen=True)
class Preprocessing:
    """`levels` gives 8-bit (channels, height, width); the model takes `(levels / 255 - mean) / std`."""

    levels: Callable[[Image], np.ndarray]
    mean: Sequence[float]
    std: Sequence[float]
    # All that `levels` depends on, for the cache.
    settings: dict[str, Any]

    def pixels(self, images: Sequence[Image]) -> Tensor:
        return self.scaled(torch.from_numpy(np.stack([self.levels(image) for image in images])))

    def scaled(self, levels: Tensor) -> Tensor:
        mean, std = torch.tensor([self.mean, self.std])[..., None, None]
        return (levels / 255 - mean) / std


class Backend(ABC):
    """One model in its own library. `module` has a `logit_scale`, and SigLIP's a `logit_bias` too.

    `tokenizer(texts, context_length=None)` gives padded tokens, and has a `context_length` of its own.
    `config` is the architecture, as plain data.
    """

    module: Any
    tokenizer: Any
    config: dict[str, Any]
    preprocessing: Preprocessing
    embedding_size: int
    # What had to be assumed about the model.
    warnings: Sequence[str] = ()

    @torch.no_grad()
    @full_precision()
    def embed_images(self, images: Sequence[Image]) -> Tensor:
        """Unit vectors on the host, through the library's own preprocessing and forward pass."""
        features = self._encode_images(images, self.module.logit_scale.device)
        return nn.functional.normalize(features, dim=-1).cpu()

    @torch.no_grad()
    @full_precision()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors on the host, from texts with all their padding."""
        tokens = self.tokenizer(list(texts)).to(self.module.logit_scale.device)
        return nn.functional.normalize(self._encode_texts(tokens), dim=-1).cpu()

    @abstractmethod
    def _encode_images(self, images: Sequence[Image], device: torch.device) -> Tensor: ...

    @abstractmethod
    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """The library's forward pass, on images that are preprocessed."""

    @abstractmethod
    def _encode_texts(self, tokens: Tensor) -> Tensor: ...

    @abstractmethod
    def tower(self, side: Side) -> nn.Module: ...

    @abstractmethod
    def blocks(self, side: Side) -> list[list[nn.Parameter]]:
        """A tower's weights from input to output. Whatever follows the last block belongs to it."""

    @abstractmethod
    def detach_projection(self, side: Side, *, frozen: bool) -> nn.Module | None:
        """Take the last linear map out of a tower, after which `module` no longer embeds.

        SigLIP's image tower has none. Where it is `frozen`, the MLP that ends its pooling stands in.
        """

    @abstractmethod
    def body(self, side: Side) -> Body:
        """The tower, once its projection is detached."""

    @abstractmethod
    def text_lengths(self, tokens: Tensor) -> Tensor:
        """The length to which each text can be cut without changing its features."""

    @abstractmethod
    def save(self, state: dict[str, Tensor], folder: Path) -> None:
        """Write `module`'s whole `state` in the format that it came in."""


def check_vocabulary(tokenizer: Any, embedded_tokens: int) -> None:
    """Without its files, a tokenizer of transformers still loads, and knows only its special tokens."""
    special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    words = [
        number for word, number in tokenizer.get_vocab().items() if number not in special and word != "▁"
    ]
    if not words:
        raise Unusable(
            "it has no tokenizer files, so every word would be unknown; "
            "add them to its folder, as tokenizer.save_pretrained does"
        )
    if max(words) >= embedded_tokens:
        raise Unusable(
            f"its tokenizer has {max(words) + 1:,} tokens and its text tower {embedded_tokens:,}; "
            "give it the tokenizer that it was trained with"
        )
    if tokenizer.pad_token_id is None:
        raise Unusable("its tokenizer has no padding token; name one in its tokenizer_config.json")
