"""`predict`: a model's scores for files, folders and archives of images."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fairray.data.images.decoding import IMAGE_SUFFIXES
from fairray.data.images.files import File, FileList, LooseFile, files_in, is_archive, is_hidden
from fairray.data.images.patterns import is_pattern, matches
from fairray.data.images.picture import BadImage
from fairray.data.sources import located
from fairray.errors import UserError, quoted, shown
from fairray.storage.fetching import object_folders

if TYPE_CHECKING:
    from fairray.serving.classifier import Classifier, Prompts

FILES_AT_ONCE = 32
FLAGS_NOTHING = (
    "This model has no record of the images that it was fitted on, so it answers for any image, however "
    "unlike those. Train it with this release, on 20 subjects or more, to have such images flagged."
)
logger = logging.getLogger(__name__)


def predicted_table(
    model: str | Path,
    images: str | Path | Iterable[str | Path],
    prompts: "Prompts | None",
    device: str,
    score: Callable[["Classifier", FileList], list[dict[str, Any]]],
) -> pd.DataFrame:
    """`score` gives the `scored_rows` of all the files, in their order."""
    given = [images] if isinstance(images, str | Path) else images
    files = [file for location in given for file in _files_at(str(location))]
    from fairray.serving.classifier import load_model

    classifier = load_model(model, prompts, device=device)
    scored = score(classifier, FileList(files)) if files else []
    rows = [{"image": str(file), **row} for file, row in zip(files, scored, strict=True)]
    table = pd.DataFrame(rows, columns=["image", *classifier.columns, "problem"])
    table.attrs["threshold"] = classifier.threshold
    logger.info("%s", _describe_rule(classifier))
    if not classifier.familiarity:
        logger.warning(FLAGS_NOTHING)
    elif flagged := int(table["unfamiliar"].eq(True).sum()):
        logger.warning(
            f"{flagged:,} of {len(table):,} images are unlike those that the model was fitted on. They have "
            "no decision, and their scores are not to be trusted."
        )
    return table


def _describe_rule(classifier: "Classifier") -> str:
    threshold = classifier.threshold
    shifted = f" Scores include the shift for this {classifier.attribute}." * bool(classifier.attribute)
    if isinstance(threshold, dict):
        each = "; ".join(f"{name!r} {own}" for name, own in threshold.items())
        return f"A finding is predicted where its score exceeds its threshold: {each}.{shifted}"
    if threshold is None:
        return f"The class with the highest score is predicted.{shifted}"
    return f"{classifier.classes[1]!r} is predicted where the score exceeds {threshold}.{shifted}"


def _files_at(location: str) -> list[File]:
    if folders := object_folders(location):
        return _images_among([file for folder in folders for file in files_in(folder)], location)
    return image_files(located(location))


def image_files(path: Path) -> list[File]:
    """A file, or the images in a folder, an archive or all that a pattern matches."""
    if not (path.exists() or is_pattern(path)):
        raise UserError(f"{path}: no such file or folder")
    if path.exists() and not (path.is_dir() or is_archive(path)):
        return [LooseFile(path.parent, path.name)]
    return _images_among(list(_matched_files(matches(path, "check the pattern"))), path)


def _images_among(visible: list[File], path: Path | str) -> list[File]:
    images = [file for file in visible if _is_named_like_an_image(Path(file.name))]
    others = [Path(file.name) for file in visible if not _is_named_like_an_image(Path(file.name))]
    if not images:
        raise UserError(f"{path} holds no file that is named like an image; name the files themselves")
    if others:
        left_out = f"{len(others)}, such as {quoted(min(others))}"
        logger.warning("%s", shown(f"{path}: files not named like images are left out: {left_out}"))
    return sorted(images, key=lambda file: Path(str(file)))


def _matched_files(places: list[Path]) -> Iterator[File]:
    """Each once, though `**` matches a folder and also what it holds."""
    archives, folders = set(filter(is_archive, places)), set(filter(Path.is_dir, places))
    for place in places:
        if place in archives:
            yield from (file for file in files_in(place) if not is_hidden(file.name))
        elif folders.isdisjoint(place.parents):
            base = place if place in folders else place.parent
            paths = _visible_files(place, set()) if place in folders else [place]
            yield from (
                LooseFile(base, str(file.relative_to(base))) for file in paths if file not in archives
            )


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


def scored_rows(
    classifier: "Classifier", readers: Sequence[Callable[[], bytes]], group: str | None
) -> list[dict[str, Any]]:
    """For each file, its scores and decision, or else its `problem`."""
    rows: list[dict[str, Any]] = [{} for _ in readers]
    readable, pictures = [], []
    for row, read in zip(rows, readers, strict=True):
        try:
            pictures.append(classifier.decode(read()))
            readable.append(row)
        except BadImage as error:
            row["problem"] = str(error)
    table = classifier.predict(pictures, None if group is None else [group] * len(pictures))
    for row, scored in zip(readable, table.to_dict("records"), strict=True):
        row.update(scored)
    return rows
