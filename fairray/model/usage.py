"""What an exported model holds beside open_clip's files: its prompts and threshold, and the images it saw."""

from pathlib import Path
from typing import Any

import numpy as np

from fairray.config import FORMAT_VERSION
from fairray.config.training import Model
from fairray.errors import UserError
from fairray.files import read_json

USAGE_FILE = "fairray.json"
SEEN_IMAGES_FILE = "seen_images.npy"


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
    scheme, _, folder = (settings.name or "").partition(":")
    return Path(folder, name) if scheme == "local-dir" and Path(folder, name).is_file() else None
