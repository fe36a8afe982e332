"""Builds the open_clip model that a job names. Weights that do not load are an error."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import open_clip
import timm
import torch
import transformers
from open_clip.tokenizer import HFTokenizer
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL.Image import Image

from fairray.config.training import Model
from fairray.errors import UserError
from fairray.model.usage import fetched, read_usage, text_tower_folder

RANDOM_WEIGHTS = "random"
open_clip.add_model_config(Path(__file__).with_name("tiny.json"))


@dataclass(frozen=True)
class Clip:
    """A model with `visual` and `text` towers, and the `config` that builds it in open_clip."""

    module: Any
    config: dict[str, Any]
    tokenizer: Any

    @property
    def preprocessing(self) -> dict[str, Any]:
        return open_clip.get_model_preprocess_cfg(self.module)

    def transform(self) -> Callable[[Image], torch.Tensor]:
        return image_transform_v2(PreprocessCfg(**self.preprocessing), is_train=False)


def load_clip(settings: Model, seed: int) -> Clip:
    """Load from the local cache if possible, and ask the model hub only for what that lacks."""
    settings = fetched(settings)
    # Refuses a model from a newer fairray.
    read_usage(settings)
    with suppress(Exception), _hub_offline():
        return _build(settings, seed)
    try:
        return _build(settings, seed)
    except UserError:
        raise
    except Exception as error:
        named = settings.name or f"{settings.image_tower} with {settings.text_tower}"
        reason = " ".join(str(error).split())[:400]
        raise UserError(
            f"model: cannot load {named}: {reason}\nCheck the name and the connection."
        ) from error


def _build(settings: Model, seed: int) -> Clip:
    with torch.random.fork_rng(devices=[]), _quiet():
        torch.default_generator.manual_seed(seed)
        clip = _named(settings.name, settings) if settings.name else _joined(settings)
    clip.module.eval()
    return clip


def _named(name: str, settings: Model) -> Clip:
    name = name if ":" in name else name.replace("/", "-")
    config = open_clip.get_model_config(name)
    if config is None:
        raise UserError(f"model.name: open_clip has no {name!r}; open_clip.list_pretrained() lists the names")
    random = settings.pretrained == RANDOM_WEIGHTS
    pretrained = None if random else settings.pretrained
    if pretrained and not Path(pretrained).is_file():
        if not (tag := open_clip.get_pretrained_cfg(name, pretrained)):
            tags = open_clip.list_pretrained_tags_by_model(name)
            raise UserError(f"model.pretrained: {pretrained!r} is no file, nor one of {name}'s tags {tags}")
        # open_clip only warns when weights meet another activation than they were trained with.
        config["quick_gelu"] = tag.get("quick_gelu", False) or config.get("quick_gelu", False)
    if settings.image_size:
        config["vision_cfg"]["image_size"] = settings.image_size
    overrides = {}
    if folder := text_tower_folder(settings):
        offline = {"hf_model_name": str(folder), "hf_model_pretrained": False}
        overrides["text_cfg"] = config["text_cfg"] | offline
    module = open_clip.create_model(
        name,
        pretrained,
        force_quick_gelu=config.get("quick_gelu", False),
        force_custom_text=True,
        force_image_size=settings.image_size,
        pretrained_text=False,
        require_pretrained=not random,
        **overrides,
    )
    if not (hasattr(module, "visual") and hasattr(module, "text") and hasattr(module, "logit_scale")):
        raise UserError(f"model.name: {name} is not an image tower and a text tower; choose a CLIP model")
    return Clip(module, config, open_clip.get_tokenizer(name))


def _joined(settings: Model) -> Clip:
    image_tower = str(settings.image_tower).removeprefix("timm/")
    trained_on = timm.get_pretrained_cfg(image_tower)
    if trained_on is None:
        raise UserError(
            f"model.image_tower: timm has no {image_tower!r}; timm.list_pretrained() lists the names"
        )
    size = settings.image_size or trained_on.input_size[-1]
    config: dict[str, Any] = {
        "embed_dim": settings.embedding_size,
        "vision_cfg": {
            "timm_model_name": image_tower,
            "timm_model_kwargs": {"img_size": size} if trained_on.fixed_input_size else None,
            "timm_pool": "",
            "timm_proj": "linear",
            "image_size": size,
        },
        "text_cfg": {
            "hf_model_name": settings.text_tower,
            "hf_tokenizer_name": settings.text_tower,
            "hf_pooler_type": "mean_pooler",
            "hf_proj_type": "linear",
            "context_length": 77,
        },
    }
    with_weights = copy.deepcopy(config)
    with_weights["vision_cfg"]["timm_model_pretrained"] = True
    with_weights["text_cfg"]["hf_model_pretrained"] = True
    module = open_clip.CustomTextCLIP(**with_weights)
    # transformers fills in absent weights at random, and open_clip does not pass its report on.
    report = transformers.AutoModel.from_pretrained(settings.text_tower, output_loading_info=True)[1]
    if absent := sorted(set(report["missing_keys"]) & set(module.text.transformer.state_dict())):
        raise UserError(f"model.text_tower: {settings.text_tower} lacks weights such as {absent[0]}")
    # open_clip would normalise with OpenAI's mean and deviation, not with the tower's own.
    preprocessing = {"size": size, "mean": trained_on.mean, "std": trained_on.std}
    open_clip.set_model_preprocess_cfg(module, preprocessing)
    return Clip(module, config, HFTokenizer(settings.text_tower, config["text_cfg"]["context_length"]))


@contextmanager
def _hub_offline() -> Iterator[None]:
    before, huggingface_hub.constants.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        huggingface_hub.constants.HF_HUB_OFFLINE = before


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences the loaders' logs; what they would warn about is an error here."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    transformers.utils.logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.disable(before)
