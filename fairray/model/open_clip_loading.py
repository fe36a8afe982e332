"""Builds an open_clip model: one that has a name, or a timm tower joined to a Hugging Face one."""

import copy
import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import open_clip
import timm
import torch
import transformers
from open_clip.hf_configs import arch_dict
from open_clip.model_traits import InputMode, ModelFamily, traits_from_config
from open_clip.tokenizer import HFTokenizer, SimpleTokenizer
from open_clip.transform import PreprocessCfg, merge_preprocess_dict

from fairray.config.towers import Model
from fairray.errors import UserError
from fairray.model.backend import Unusable, check_vocabulary
from fairray.model.open_clip_backend import OpenClipBackend
from fairray.model.usage import OPEN_CLIP_CONFIG, config_beside, fetched, text_tower_folder

RANDOM_WEIGHTS = "random"
JOINED_CONTEXT_LENGTH = 77
PREPROCESSING_KEYS = ("mean", "std", "interpolation", "resize_mode")
_clip_tokenizers: dict[str, SimpleTokenizer] = {}
open_clip.add_model_config(Path(__file__).with_name("tiny.json"))


def load_named(given: Model) -> OpenClipBackend:
    settings = fetched(given)
    name = str(settings.name)
    name = name if ":" in name else name.replace("/", "-")
    config = open_clip.get_model_config(name)
    if config is None:
        raise UserError(
            f"model.name: open_clip has no {name!r}; open_clip.list_pretrained() lists the names"
            + ". For a model on the hub, remove model.pretrained" * ("/" in str(settings.name))
        )
    traits = traits_from_config(config)
    if traits.family not in (ModelFamily.CLIP, ModelFamily.COCA):
        raise Unusable(
            f"it is a {traits.family.value} model, which has no separate image and text towers; "
            "choose a CLIP, SigLIP or CoCa model"
        )
    random = settings.pretrained == RANDOM_WEIGHTS
    pretrained = None if random else settings.pretrained
    trained_with: dict[str, Any] = {}
    warnings: list[str] = []
    if pretrained and not Path(pretrained).is_file():
        if not (trained_with := open_clip.get_pretrained_cfg(name, pretrained)):
            tags = open_clip.list_pretrained_tags_by_model(name)
            raise UserError(f"model.pretrained: {pretrained!r} is no file, nor one of {name}'s tags {tags}")
    elif pretrained:
        trained_with, warnings = _trained_with(name, config_beside(str(given.pretrained)))
    if traits.image_input is InputMode.NAFLEX:
        warnings.append(f"{name} was pretrained on images of varying shapes; here they all get one size.")
    # open_clip only warns when weights meet another activation than they were trained with.
    if trained_with.get("quick_gelu"):
        config["quick_gelu"] = True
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
        force_preprocess_cfg={key: value for key, value in trained_with.items() if key != "size"},
        pretrained_text=False,
        require_pretrained=not random,
        **overrides,
    )
    if settings.image_size:
        vision = config["vision_cfg"]
        vision["image_size"] = settings.image_size
        # open_clip resizes a timm tower once it is built; the exported one must be built at this size.
        if hasattr(getattr(module.visual, "trunk", None), "set_input_size"):
            arguments = vision.get("timm_model_kwargs") or {}
            vision["timm_model_kwargs"] = arguments | {"img_size": settings.image_size}
    backend = OpenClipBackend(module, config, _tokenizer(name, config))
    backend.warnings = warnings
    return backend


def _tokenizer(name: str, config: dict[str, Any]) -> Any:
    """CLIP's is slow to build and needs no file of the model's, so each form of it is built once."""
    # Where the config names none, open_clip takes SigLIP's tokenizer by the model's name.
    key = json.dumps([config["text_cfg"], "siglip" in name.lower()], sort_keys=True)
    tokenizer = _clip_tokenizers.get(key) or open_clip.get_tokenizer(name)
    if isinstance(tokenizer, SimpleTokenizer):
        _clip_tokenizers[key] = tokenizer
    return tokenizer


def _trained_with(name: str, stated: dict[str, Any] | None) -> tuple[dict[str, Any], list[str]]:
    """The preprocessing and `quick_gelu` of a weights file, and a warning if that is a guess."""
    if stated:
        return stated.get("preprocess_cfg", {}) | {"quick_gelu": stated["model_cfg"].get("quick_gelu")}, []
    tags = open_clip.list_pretrained_tags_by_model(name)
    default = asdict(PreprocessCfg())
    published = (merge_preprocess_dict(default, open_clip.get_pretrained_cfg(name, tag)) for tag in tags)
    ways = Counter(tuple(each[key] for key in PREPROCESSING_KEYS) for each in published)
    usual = dict(zip(PREPROCESSING_KEYS, ways.most_common(1)[0][0], strict=True)) if ways else {}
    doubt = (
        f"Published weights of {name} differ in their preprocessing, and the most common is used: {usual}. "
        f"If model.pretrained needs another, put its {OPEN_CLIP_CONFIG} beside it."
    )
    return usual, [doubt] * (len(ways) > 1)


def load_joined(settings: Model) -> OpenClipBackend:
    image_tower, text_tower = str(settings.image_tower).removeprefix("timm/"), str(settings.text_tower)
    trained_on = timm.get_pretrained_cfg(image_tower)
    if trained_on is None:
        raise UserError(
            f"model.image_tower: timm has no {image_tower!r}; timm.list_pretrained() lists the names"
        )
    size = settings.image_size or trained_on.input_size[-1]
    text, tokenizer = _text_tower(text_tower)
    config: dict[str, Any] = {
        "embed_dim": settings.embedding_size,
        "vision_cfg": {
            "timm_model_name": image_tower,
            "timm_model_kwargs": {"img_size": size} if trained_on.fixed_input_size else None,
            **_timm_projection(image_tower),
            "image_size": size,
        },
        "text_cfg": text,
    }
    with_weights = copy.deepcopy(config)
    with_weights["vision_cfg"]["timm_model_pretrained"] = True
    with_weights["text_cfg"]["hf_model_pretrained"] = True
    module = open_clip.CustomTextCLIP(**with_weights)
    # transformers fills in absent weights at random, and open_clip does not pass its report on.
    report = transformers.AutoModel.from_pretrained(text_tower, output_loading_info=True)[1]
    if absent := sorted(set(report["missing_keys"]) & set(module.text.transformer.state_dict())):
        raise UserError(f"model.text_tower: {text_tower} lacks weights such as {absent[0]}")
    # open_clip would normalise with OpenAI's mean and deviation, not with the tower's own.
    preprocessing = {"size": size, "mean": trained_on.mean, "std": trained_on.std}
    open_clip.set_model_preprocess_cfg(module, preprocessing)
    return OpenClipBackend(module, config, tokenizer)


def _timm_projection(name: str) -> dict[str, Any]:
    """open_clip's projection does not fit a head that widens, as MobileNet's does; a new classifier does."""
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        outline = timm.create_model(name)
    widens = outline.head_hidden_size != outline.num_features
    return {"timm_pool": "avg", "timm_proj": None} if widens else {"timm_pool": "", "timm_proj": "linear"}


def _text_tower(name: str) -> tuple[dict[str, Any], HFTokenizer]:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UserError(
            f"model.text_tower: there is no folder {name}; a path is taken from the job file's place"
        )
    tower = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if tower.model_type not in arch_dict:
        raise UserError(
            f"model.text_tower: {name} is a {tower.model_type} model, which open_clip cannot join to an "
            f"image tower; choose one of the kinds {sorted(arch_dict)}"
        )
    # RoBERTa never uses its first two positions.
    positions = getattr(tower, "max_position_embeddings", 10**6) - 2 * ("roberta" in tower.model_type)
    tokenizer = HFTokenizer(name, min(JOINED_CONTEXT_LENGTH, positions), trust_remote_code=False)
    check_vocabulary(tokenizer.tokenizer, tower.vocab_size)
    config = {
        "hf_model_name": name,
        "hf_tokenizer_name": name,
        "hf_pooler_type": "mean_pooler",
        "hf_proj_type": "linear",
        "context_length": tokenizer.context_length,
    }
    # open_clip masks the id that the tower's config names, and some configs name another than is used.
    if tokenizer.pad_token_id != tower.pad_token_id:
        config["hf_model_config"] = {"pad_token_id": tokenizer.pad_token_id}
    return config, tokenizer
