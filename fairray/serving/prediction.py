"""`predict`: a model's scores for files and folders of images."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fairray.data.images.decoding import IMAGE_SUFFIXES
from fairray.data.images.picture import BadImage
from fairray.data.images.store import ImageStore
from fairray.errors import UserError

if TYPE_CHECKING:
    from fairray.serving.classifier import Classifier, Prompts

FILES_AT_ONCE = 32
logger = logging.getLogger(__name__)


def predict(
    model: str | Path,
    images: str | Path | Iterable[str | Path],
    *,
    prompts: "Prompts | None" = None,
    device: str = "cpu",
    group: str | None = None,
) -> pd.DataFrame:
    """A row for each file, and for each image under a folder: `image`, its scores, and `prediction`.

    A file that cannot be read keeps its row, with no score and with the reason under `problem`.
    A model with thresholds by group needs the `group` that all these images are of.
    """
    given = [images] if isinstance(images, str | Path) else images
    files = [file for path in given for file in _files(Path(path))]
    from fairray.serving.classifier import load_model

    classifier = load_model(model, prompts, device=device)
    rows = [
        row
        for start in range(0, len(files), FILES_AT_ONCE)
        for row in _rows(classifier, files[start : start + FILES_AT_ONCE], group)
    ]
    return pd.DataFrame(rows, columns=["image", *classifier.score_columns, "prediction", "problem"])


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    visible = [file.relative_to(path) for file in _visible_files(path, set())]
    others = {name for name in visible if not _is_named_like_an_image(name)}
    if len(others) == len(visible):
        raise UserError(f"{path} holds no file that is named like an image; name the files themselves")
    if others:
        logger.warning(
            "%s: files not named like images are left out: %d, such as %s", path, len(others), min(others)
        )
    return sorted(path / name for name in visible if name not in others)


def _visible_files(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Linked folders are followed, each once."""
    visited.add(folder.resolve())
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise UserError(f"cannot read {folder}: {error.strerror}") from None
    for entry in entries:
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in visited:
            yield from _visible_files(entry, visited)


def _is_named_like_an_image(name: Path) -> bool:
    """DICOM files often have no suffix, or the last number of their UID for one."""
    suffix = name.suffix[1:].lower()
    return suffix in ("", *IMAGE_SUFFIXES) or suffix.isdigit()


def _rows(classifier: "Classifier", files: list[Path], group: str | None) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{"image": str(file)} for file in files]
    readable, pictures = [], []
    for row, file in zip(rows, files, strict=True):
        try:
            pictures.append(classifier.decode(ImageStore(file.parent).read(file.name)))
            readable.append(row)
        except BadImage as error:
            row["problem"] = str(error)
    table = classifier.predict(pictures, None if group is None else [group] * len(pictures))
    for row, scored in zip(readable, table.to_dict("records"), strict=True):
        row.update(scored)
    return rows
