"""CLIP, SigLIP and SigLIP 2 at a fixed size, in the format of Hugging Face transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn

from fairray.model.backend import Backend, Preprocessing, Side, Unusable, check_vocabulary
from fairray.model.blocks import BlockBody, at_ends
from fairray.model.encoder import Body, PoolingMlp


class TransformersBackend(Backend):
    def __init__(self, source: str, image_size: int | None) -> None:
        """`source` is a folder, or an id on the hub."""
        _check_architecture(transformers.PreTrainedConfig.get_config_dict(source)[0])
        self.module = _load_weights(source)
        self._is_siglip = self.module.config.model_type == "siglip"
        self._processor = _load_processor(source)
        if image_size and image_size != self.module.config.vision_config.image_size:
            self._resize(image_size)
        self.tokenizer = _load_tokenizer(source, self.module.config)
        described = self.module.config.to_dict()
        self.config = {key: _without_origin(described[key]) for key in ("text_config", "vision_config")}
        self.embedding_size = (
            described["vision_config"]["hidden_size"] if self._is_siglip else described["projection_dim"]
        )
        self.preprocessing = _preprocessing(self._processor)

    def _encode_images(self, images: Sequence[Image], device: torch.device) -> Tensor:
        return self.encode_pixels(self._processor(list(images), return_tensors="pt").pixel_values.to(device))

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        return self.module.get_image_features(pixels).pooler_output

    def _encode_texts(self, tokens: Tensor) -> Tensor:
        return self.module.get_text_features(tokens).pooler_output

    def tower(self, side: Side) -> Any:
        return self.module.vision_model if side == "image" else self.module.text_model

    def blocks(self, side: Side) -> list[list[nn.Parameter]]:
        tower = self.tower(side)
        weights = list(tower.parameters())
        layers = (next(layer.parameters()) for layer in tower.encoder.layers)
        position = {id(weight): number for number, weight in enumerate(weights)}
        starts = [0, *(position[id(first)] for first in layers)]
        return [weights[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]

    def detach_projection(self, side: Side, *, frozen: bool) -> nn.Module | None:
        tower = self.tower(side)
        if not self._is_siglip:
            return self.module.visual_projection if side == "image" else self.module.text_projection
        if side == "image":
            return PoolingMlp(tower.head, "layernorm") if frozen else None
        projection, tower.head = tower.head, nn.Identity()
        return projection

    def body(self, side: Side) -> Body:
        return (_SiglipBody if self._is_siglip else _ClipBody)(self.tower(side), is_text=side == "text")

    def text_lengths(self, tokens: Tensor) -> Tensor:
        if self._is_siglip:  # It attends to its padding, and reads out the last position.
            return torch.full((len(tokens),), tokens.shape[1])
        return (tokens == self.tokenizer.inner.eos_token_id).int().argmax(dim=1) + 1

    def save(self, state: dict[str, Tensor], folder: Path) -> None:
        self.module.save_pretrained(folder, state_dict=dict(state))
        self._processor.save_pretrained(folder)
        self.tokenizer.inner.save_pretrained(folder)

    @torch.no_grad()
    def _resize(self, size: int) -> None:
        """The positions are interpolated once, so that the exported model takes this size as it is."""
        config, embeddings = self.module.config.vision_config, self.module.vision_model.embeddings
        before, config.image_size = config.image_size, size
        resized = type(embeddings)(config)
        shape = torch.empty(1, *resized.position_embedding.weight.shape)
        positions = embeddings.interpolate_pos_encoding(shape, size, size)[0]
        resized.load_state_dict(embeddings.state_dict() | {"position_embedding.weight": positions})
        self.module.vision_model.embeddings = resized
        settings = self._processor.to_dict()
        for key in filter(settings.get, ("size", "crop_size")):
            settings[key] = {
                name: round(side * size / before) for name, side in settings[key].items() if side
            }
        self._processor = type(self._processor).from_dict(settings)


class _PooledBody(BlockBody):
    def blocks(self) -> list[nn.Module]:
        return list(self.tower.encoder.layers)

    def _pooled(self, output: Any) -> Tensor:
        return output.pooler_output

    def _recompute_blocks(self) -> None:
        self.tower.gradient_checkpointing_enable({"use_reentrant": False})
        # It would make the embeddings ask for a gradient, and the backward pass cross every frozen block.
        self.tower.disable_input_require_grads()


class _SiglipBody(_PooledBody):
    def _embed(self, inputs: Tensor) -> Tensor:
        return self.tower.embeddings(inputs)

    def _block(self, block: nn.Module, hidden: Tensor) -> Tensor:
        return self._run(_layer, block, hidden, False, varying=self.is_text)

    def _finish(self, blocks: Sequence[nn.Module], hidden: Tensor, ends: Tensor | None) -> Tensor:
        hidden = self._through(blocks, hidden)
        if ends is None:
            return self.tower.head(self.tower.post_layernorm(hidden))
        return self.tower.final_layer_norm(at_ends(hidden, ends))


class _ClipBody(_PooledBody):
    def _embed(self, inputs: Tensor) -> Tensor:
        embedded = self.tower.embeddings(inputs)
        return embedded if self.is_text else self.tower.pre_layrnorm(embedded)

    def _block(self, block: nn.Module, hidden: Tensor) -> Tensor:
        return self._run(_layer, block, hidden, self.is_text, varying=self.is_text)

    def _ends(self, tokens: Tensor) -> Tensor:
        end = self.tower.eos_token_id
        # Older configs all say 2, and their end is the highest token.
        return (tokens if end == 2 else (tokens == end).int()).argmax(dim=1)

    def _finish(self, blocks: Sequence[nn.Module], hidden: Tensor, ends: Tensor | None) -> Tensor:
        hidden = self._through(blocks, hidden)
        if ends is None:
            return self.tower.post_layernorm(hidden[:, 0])
        return self.tower.final_layer_norm(at_ends(hidden, ends))


def _layer(layer: nn.Module, hidden: Tensor, causal: bool) -> Tensor:
    return layer(hidden, None, is_causal=True) if causal else layer(hidden, None)


@dataclass(frozen=True)
class _Tokenizer:
    inner: Any
    context_length: int

    def __call__(self, texts: list[str], context_length: int | None = None) -> Tensor:
        length = context_length or self.context_length
        return torch.tensor(
            self.inner(texts, padding="max_length", truncation=True, max_length=length).input_ids
        )


def _check_architecture(config: dict[str, Any]) -> None:
    kind = config.get("model_type")
    if "auto_map" in config:
        raise Unusable("it brings code of its own, which fairray never runs; choose a CLIP or SigLIP model")
    if kind == "siglip2":
        raise Unusable(
            "it is a NaFlex model, whose images vary in size; "
            "choose a SigLIP 2 of a fixed size, such as google/siglip2-base-patch16-224"
        )
    if kind not in ("clip", "siglip"):
        raise Unusable(
            f"its config.json describes a {kind} model, and fairray trains clip and siglip; "
            "to join two separate towers, set model.image_tower and model.text_tower"
        )


def _load_weights(source: str) -> Any:
    module, report = transformers.AutoModel.from_pretrained(
        source,
        dtype=torch.float32,
        attn_implementation="sdpa",
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # transformers only logs these, and draws what is absent at random.
    if absent := sorted(report["missing_keys"]):
        raise Unusable(f"it lacks {len(absent):,} weights, such as {absent[0]}")
    misfits = [name for name, *_ in report["mismatched_keys"]]
    misfits += [name for name in report["unexpected_keys"] if ".encoder.layers." in name]
    if misfits:
        raise Unusable(f"its config.json does not describe its weights, such as {min(misfits)}")
    return module


def _load_processor(source: str) -> Any:
    try:
        return transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    except OSError as error:
        raise Unusable(f"its preprocessor_config.json is absent or damaged ({error})") from error


def _load_tokenizer(source: str, config: Any) -> _Tokenizer:
    """Its defaults become those of pretraining, so that whoever loads the exported one gets them too."""
    length = config.text_config.max_position_embeddings
    options = {"model_max_length": length, "padding_side": "right", "trust_remote_code": False}
    if config.model_type == "siglip":
        options["model_input_names"] = ["input_ids"]
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
    except (OSError, TypeError, ValueError) as error:
        raise Unusable(f"its tokenizer files are absent or damaged ({error})") from error
    if config.model_type == "siglip" and isinstance(tokenizer, transformers.GemmaTokenizer):
        # SigLIP 2 learnt from lower-case texts, but its files name Gemma's tokenizer, which keeps capitals.
        tokenizer = transformers.Siglip2Tokenizer.from_pretrained(source, **options)
    check_vocabulary(tokenizer, config.text_config.vocab_size)
    return _Tokenizer(tokenizer, length)


def _preprocessing(processor: Any) -> Preprocessing:
    def levels(image: Image) -> np.ndarray:
        resized = processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")
        return resized.pixel_values[0].to(torch.uint8).numpy()

    white = 255 * processor.rescale_factor if processor.do_rescale else 255
    moments = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = ((np.broadcast_to(moment, 3) / white).tolist() for moment in moments)
    settings = {"class": type(processor).__name__, **_without_origin(processor.to_dict())}
    return Preprocessing(levels, mean, std, settings)


def _without_origin(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop what says where settings came from, so that an exported model finds its cached features."""
    origin = ("_name_or_path", "transformers_version", "dtype", "processor_class", "image_processor_type")
    return {key: value for key, value in settings.items() if key not in origin}
