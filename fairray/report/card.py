"""A model's card, and the programs in it that run the model without fairray."""

from contextlib import suppress
from pathlib import Path

from fairray.config import without_password
from fairray.data.checks import BLANK_CONTRAST
from fairray.model.backend import Unusable
from fairray.model.blocks import BlockBody
from fairray.model.resizing import Resizing
from fairray.model.usage import OPEN_CLIP_CONFIG, TRANSFORMERS_CONFIG, checked_usage
from fairray.report.page import macros, write_page
from fairray.report.pages import about_run
from fairray.serving.classifier import Classifier
from fairray.storage.folder import RunFolder


def write_model_card(run: RunFolder, folder: Path, model: Classifier, difference: float) -> Path:
    """`model` was loaded from `folder`, and its scores lie within `difference` of the run's."""
    first, has_head = run.job().model, "head" in checked_usage(folder)
    origin = (first.name, first.pretrained, first.image_tower, first.text_tower)
    examples = [_library_example(model, folder, has_head), macros("use.md").decoding()]
    with suppress(Unusable):
        if model.classes:
            examples.insert(0, _onnx_example(model))
    return write_page(
        "card.md",
        folder / "README.md",
        **about_run(run),
        origin=[without_password(part) for part in origin if part],
        difference=difference,
        examples=examples,
        head=model.head if has_head else None,
        flags=bool(model.familiarity),
    )


def onnx_description(model: Classifier) -> str:
    """It goes into the file, which travels without the card."""
    return f"{_onnx_example(model)}\n{macros('use.md').decoding()}"


def _onnx_example(model: Classifier) -> str:
    return macros("use.md").onnx(model, Resizing.of(model.backend.preprocessing.settings).describe())


def _library_example(model: Classifier, folder: Path, has_head: bool) -> str:
    names, body = (
        {part: name for name, part in model.backend.module.named_modules()},
        model.backend.body("image"),
    )
    blocks = {
        names[body.blocks()[layer.block - 1]]: "centre" if layer.is_central else "whole"
        for layer in model.head.layers
        if isinstance(body, BlockBody)
    }
    library = "open_clip" if (folder / OPEN_CLIP_CONFIG).exists() else "transformers"
    has_hub_tower = (folder / TRANSFORMERS_CONFIG).exists()
    return macros("use.md", by_prompts=not has_head, blank_contrast=BLANK_CONTRAST).library(
        model, library, blocks, has_hub_tower
    )
