"""Writes a model as a folder that its own library loads, with what fairray needs to serve it."""

from pathlib import Path
from typing import Any

import numpy as np

from fairray.config import FORMAT_VERSION
from fairray.config.training import Model
from fairray.files import atomically, write_json
from fairray.model.trainable import TrainableModel
from fairray.model.usage import SEEN_IMAGES_FILE, USAGE_FILE, seen_images


def export_model(
    model: TrainableModel, folder: Path, usage: dict[str, Any], seen_digests: np.ndarray, origin: Model
) -> None:
    """`usage` holds the prompts and threshold; `seen_digests` identify the images that shaped the model."""
    with atomically(folder) as scratch:
        scratch.mkdir()
        model.save(scratch)
        write_json(scratch / USAGE_FILE, {"format_version": FORMAT_VERSION, **usage})
        np.save(scratch / SEEN_IMAGES_FILE, np.union1d(seen_digests, seen_images(origin)))
