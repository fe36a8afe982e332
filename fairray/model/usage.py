"""What an exported model holds beside open_clip's files: its prompts and threshold, and the images it saw."""

from pathlib import Path
from typing import Any

import numpy as np

from fairray.config import FORMAT_VERSION
from fairray.config.training import Model
from fairray.errors import UserError
from fairray.files import read_json
from fairray.storage.locations import is_uri, local_path

USAGE_FILE = "fairray.json"
SEEN_IMAGES_FILE = "seen_images.npy"


def fetched(settings: Model) -> Model:
    """`settings`, with weights that lie on S3 or GCS replaced by this node's copy."""
    if settings.pretrained and is_uri(settings.pretrained):
        return settings.model_copy(update={"pretrained": str(local_path(settings.pretrained))})
    scheme, _, folder = (settings.name or "").partition(":")
    if scheme == "local-dir" and is_uri(folder):
        return settings.model_copy(update={"name": f"local-dir:{local_path(folder)}"})
    return settings


def read_usage(settings: Model) -> dict[str, Any]:
    """Empty for a model that fairray did not export."""
    path = _exported_file(settings, USAGE_FILE)
    usage = read_json(path) if path else {}
    if usage.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer fairray; upgrade to read it")
    return usage


def seen_images(settings: Model) -> np.ndarray:
    """Digests of the images that the model was trained or selected on, as far as it says."""
    path = _exported_file(settings, SEEN_IMAGES_FILE)
    return np.load(path) if path else np.empty(0, dtype=np.uint64)


def _exported_file(settings: Model, name: str) -> Path | None:
    scheme, _, folder = (fetched(settings).name or "").partition(":")
    return Path(folder, name) if scheme == "local-dir" and Path(folder, name).is_file() else None
