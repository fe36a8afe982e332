"""What an exported model holds beside its library's files: prompts, head and threshold.

- The library's own files are `model.safetensors`, `config.json`, `preprocessor_config.json` and the
  tokenizer's; or in open_clip's format `open_clip_model.safetensors` and `open_clip_config.json`.
- `fairray.json` has the prompts, the threshold, the rule for decoding images, the model's `origin` and the
  files' `checksums`. After a refit it has the `head`, and the card says how that gives the scores.
  `familiarity` and `reference` hold means and variances of its own images, for flagging and for `monitor`.
- `README.md` is the model card. `MLmodel` makes the folder an MLflow pyfunc model, if it has a label.
"""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from fairray.config import FORMAT_VERSION
from fairray.config.data import Data
from fairray.config.loading import WEIGHT_SUFFIXES
from fairray.config.towers import HUB_ID, Model
from fairray.errors import UserError
from fairray.storage.checksums import checksum
from fairray.storage.fetching import local_path
from fairray.storage.files import RESTORE, REWRITE, damaged, read_json, warn_once, write_json
from fairray.storage.folder import RunFolder
from fairray.storage.locations import is_uri
from fairray.storage.migrations import current_usage, refuse_newer, seen_file
from fairray.storage.working_copy import for_reading

USAGE_FILE = "fairray.json"
OPEN_CLIP_CONFIG = "open_clip_config.json"
# Beside open_clip's, it describes a Hugging Face text tower.
TRANSFORMERS_CONFIG = "config.json"
# A folder with any of these holds a model.
MODEL_CONFIGS = (OPEN_CLIP_CONFIG, TRANSFORMERS_CONFIG)


def is_stored(model: str) -> bool:
    """Whether it is a folder, here or on S3 or GCS, and not a name."""
    return (is_uri(model) and ":" not in model.partition("://")[0]) or Path(model).is_dir()


def model_settings(model: str) -> dict[str, str]:
    """The job's `model` section for a study, run or model folder, an id on the hub, or `NAME:TAG`."""
    if is_uri(model) and is_stored(model):
        model = str(for_reading(model).path)
    if (folder := Path(model).absolute()).is_dir():
        for candidate in (RunFolder(folder).handed_over().model_folder, folder):
            if any((candidate / name).is_file() for name in MODEL_CONFIGS):
                return {"name": f"local-dir:{candidate}"}
        seeds = [run for run in RunFolder(folder).children() if run.model_folder.is_dir()]
        example = f", such as {seeds[0]}" if seeds else ""
        raise UserError(f"{model} holds no model; give the folder of a finished run or study{example}")
    # A mistyped runs/NAME is not for the hub to hear of.
    is_on_hub = HUB_ID.fullmatch(model) and not Path(model).parent.is_dir()
    if is_on_hub or model.startswith(("hf-hub:", "local-dir:")):
        return {"name": model}
    name, _, tag = model.partition(":")
    if not tag:
        raise UserError(
            f"{model} is not a folder; give a run or model folder, ORG/NAME on the hub, "
            "or NAME:TAG as in ViT-B-32:openai"
        )
    return {"name": name, "pretrained": tag}


def fetched(settings: Model) -> Model:
    """`settings`, with weights that lie on S3 or GCS replaced by this node's copy."""
    if settings.pretrained and is_uri(settings.pretrained):
        return settings.model_copy(update={"pretrained": str(local_path(settings.pretrained))})
    scheme, _, folder = (settings.name or "").partition(":")
    if scheme == "local-dir" and is_uri(folder):
        return settings.model_copy(update={"name": f"local-dir:{local_path(folder)}"})
    return settings


def config_beside(weights: str) -> dict[str, Any] | None:
    """open_clip's description of a model, if one lies beside its weights file."""
    location = f"{weights.rpartition('/')[0] or '.'}/{OPEN_CLIP_CONFIG}"
    try:
        path = local_path(location)
    except UserError:
        return None
    return read_json(path) if path.is_file() else None


def write_usage(folder: Path, usage: dict[str, Any]) -> None:
    """Call it last: it records the checksums of the files that are in the folder."""
    checksums = {file.name: checksum(file) for file in sorted(folder.iterdir()) if file.is_file()}
    write_json(folder / USAGE_FILE, {"format_version": FORMAT_VERSION, **usage, "checksums": checksums})


def read_usage(settings: Model) -> dict[str, Any]:
    """Empty for a model that fairray did not export."""
    path = _exported_file(settings, USAGE_FILE)
    return checked_usage(path.parent) if path else {}


def checked_usage(folder: Path) -> dict[str, Any]:
    """Read fairray.json, and report any file of the model that has changed since the export."""
    usage = read_json(path := folder / USAGE_FILE, REWRITE)
    refuse_newer(usage.get("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
    usage = current_usage(usage, folder)
    checksums = usage.pop("checksums")
    for file in folder.iterdir():
        if file.name in checksums and checksum(file) != checksums[file.name]:
            _check_changed(file)
    return usage


def _check_changed(file: Path) -> None:
    """Users may edit a model, so a file that still opens can only be doubted."""
    if file.suffix == ".json":
        read_json(file, REWRITE)
        return
    if file.suffix == ".safetensors":
        try:
            safe_open(file, "numpy")
        except SafetensorError:
            raise UserError(f"cannot load the model: {damaged(file, REWRITE)}") from None
    warn_once(f"{file} has changed since it was exported. Unless you changed it, it is damaged: {RESTORE}.")


def scores_alike(usage: dict[str, Any], data: Data) -> bool:
    """Whether the model scores this data as it did its own, so that its head and threshold apply.

    A head needs only the same classes, and a model that has one is of no use on others.
    """
    if not (usage.get("head") and data.classes):
        return usage.get("prompts") == data.class_prompts
    if set(usage["classes"]) != set(data.classes):
        raise UserError(
            f"the model's last layer was fitted for the classes {usage['classes']}, and the job has "
            f"{data.classes}; give the job's classes the model's names, with data.label's map"
        )
    return True


def seen_by(settings: Model, name: str) -> np.ndarray | None:
    """One of the files that recognise the pictures that shaped a model, if it still lies in its run."""
    places = (seen_file(weights.parent, name) for weights in _weight_files(settings))
    for path in filter(Path.is_file, places):
        try:
            return np.load(path)
        except (ValueError, EOFError):
            raise damaged(path, REWRITE) from None
    return None


def weights_fingerprint(settings: Model) -> str | None:
    """A digest of weights in a file or a folder, since those can change under one name."""
    return "".join(_digest(file, file.stat().st_mtime_ns) for file in _weight_files(settings)) or None


@cache
def _digest(file: Path, modified: int) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()[:32]


def _weight_files(settings: Model) -> list[Path]:
    settings = fetched(settings)
    scheme, _, folder = (settings.name or "").partition(":")
    files = sorted(Path(folder).glob("*")) if scheme == "local-dir" else [Path(settings.pretrained or "")]
    return [file for file in files if file.suffix in WEIGHT_SUFFIXES and file.is_file()]


def text_tower_folder(settings: Model) -> Path | None:
    """The exported folder, if it holds the architecture that open_clip would ask the hub for."""
    path = _exported_file(settings, TRANSFORMERS_CONFIG)
    return path.parent if path and _exported_file(settings, USAGE_FILE) else None


def _exported_file(settings: Model, name: str) -> Path | None:
    scheme, _, folder = (fetched(settings).name or "").partition(":")
    return Path(folder, name) if scheme == "local-dir" and Path(folder, name).is_file() else None
