"""Takes a model through training, export and reloading in a moment, so that it cannot fail there later."""

import json
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from fairray.config.towers import Model
from fairray.errors import UserError
from fairray.model.backend import Backend, Unusable
from fairray.model.loading import load_backend, refusing
from fairray.model.trainable import EXAMPLE_IMAGES, EXAMPLE_TEXTS, TrainableModel, export_model
from fairray.model.usage import weights_fingerprint
from fairray.storage.files import scratch_folder

TOLERANCE = 1e-4
NUDGE = 1e-3


def rehearse(settings: Model) -> None:
    """Raises UserError, with the cause, for a model that would not work."""
    _rehearse(settings.model_dump_json(), weights_fingerprint(settings))


@cache
def _rehearse(described: str, weights: str | None) -> None:
    settings = Model.model_construct(**json.loads(described))
    with refusing(settings, "train"):
        backend = load_backend(settings, seed=0)
        if len({backend.preprocessing.levels(image).shape for image in EXAMPLE_IMAGES}) > 1:
            raise Unusable("its preprocessing does not bring all images to one size")
        model = TrainableModel(backend, settings)
        trained = [weight for name, weight in model.encoder.trainable().items() if "." in name]
        if not trained and "projection" in (settings.train_image, settings.train_text):
            raise UserError(
                "model: these towers have no projection to train; train their last blocks instead"
            )
        random = torch.Generator().manual_seed(0)
        for weight in trained:
            weight.data.add_(torch.randn(weight.shape, generator=random), alpha=NUDGE)
        images, texts = _as_training_embeds(model)
        if not (images.isfinite().all() and texts.isfinite().all()):
            raise Unusable("its weights give numbers that are not finite")
        if (texts[0] - texts[1]).norm() <= TOLERANCE * texts[0].norm():
            raise Unusable("it gives different texts one embedding; its config and its tokenizer disagree")
        if images.shape != texts.shape:
            raise Unusable(f"its towers end in {images.shape[1]} and {texts.shape[1]} numbers")
    # Not in the system's folder for temporary files, which may be too small for a model.
    with refusing(settings, "export"), scratch_folder() as scratch:
        export_model(model, scratch / "model", {})
        del backend, model, trained
        reloaded = _reload(scratch / "model")
        served = torch.cat([reloaded.embed_images(EXAMPLE_IMAGES), reloaded.embed_texts(EXAMPLE_TEXTS)])
        if not (difference := (served - torch.cat([images, texts])).abs().max()) <= TOLERANCE:
            raise Unusable(f"once exported, its embeddings would differ from training's by {difference:.2g}")


def _reload(folder: Path) -> Backend:
    try:
        return load_backend(Model(name=f"local-dir:{folder}"), seed=0)
    except UserError as error:
        raise Unusable(f"its library would not load it again: {error.__cause__ or error}") from None


@torch.no_grad()
def _as_training_embeds(model: TrainableModel) -> tuple[Tensor, Tensor]:
    preprocessing, encoder = model.backend.preprocessing, model.encoder.eval()
    tokens, lengths = model.tokenize(EXAMPLE_TEXTS)
    texts = [model.text_body(row[None, :length]) for row, length in zip(tokens, lengths, strict=True)]
    images = model.image_body(preprocessing.pixels(EXAMPLE_IMAGES))
    return encoder.image.project(images), encoder.text.project(torch.cat(texts))
