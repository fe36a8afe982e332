"""Writes a model as a folder that plain open_clip loads through `local-dir:`."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save_file

from fairray.config import FORMAT_VERSION
from fairray.config.training import Model
from fairray.files import atomically, write_json
from fairray.model.towers import Parts
from fairray.model.usage import SEEN_IMAGES_FILE, TEXT_TOWER_FILE, USAGE_FILE, seen_images


def export_model(
    parts: Parts, folder: Path, usage: dict[str, Any], seen_digests: np.ndarray, origin: Model
) -> None:
    """`usage` holds the prompts and threshold; `seen_digests` identify the images that shaped the model."""
    clip = parts.clip
    parts.merge_adapters()
    # Loading moved the native text tower under `text.`; it goes back to where open_clip keeps it.
    prefix = "text." if _has_inline_text_tower(clip.config) else ""
    weights = {name.removeprefix(prefix): tensor.contiguous().clone() for name, tensor in parts.state.items()}
    with atomically(folder) as scratch:
        scratch.mkdir()
        save_file(weights, scratch / "open_clip_model.safetensors")
        write_json(
            scratch / "open_clip_config.json",
            {"model_cfg": clip.config, "preprocess_cfg": clip.preprocessing},
        )
        if hasattr(clip.tokenizer, "save_pretrained"):
            clip.tokenizer.save_pretrained(scratch)
        if clip.config["text_cfg"].get("hf_model_name"):
            clip.module.text.config.to_json_file(scratch / TEXT_TOWER_FILE)
        write_json(scratch / USAGE_FILE, {"format_version": FORMAT_VERSION, **usage})
        np.save(scratch / SEEN_IMAGES_FILE, np.union1d(seen_digests, seen_images(origin)))


def _has_inline_text_tower(config: dict[str, Any]) -> bool:
    text = config["text_cfg"]
    custom = config.get("custom_text") or text.get("hf_model_name") or text.get("variable_text")
    return not (custom or text.get("text_arch") == "modern" or "multimodal_cfg" in config)
