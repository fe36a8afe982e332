"""Everything that is done once, before workers start: tokens, and the features of frozen towers."""

import copy
import json
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from fairray.config import Job
from fairray.data.cache import cached_array
from fairray.data.dataset import Dataset
from fairray.model.towers import Parts
from fairray.run.listener import Listener
from fairray.training.embedding import in_chunks
from fairray.training.inputs import CachedFeatures, Inputs, Pixels, Source, Tokens

# Raise it when decoding changes, so that no run reads features of the old kind.
FEATURES_VERSION = 1


def prepare_inputs(
    job: Job, dataset: Dataset, parts: Parts, device: torch.device, listener: Listener
) -> Inputs:
    prompts = [
        (code, prompt) for code, name in enumerate(job.data.classes) for prompt in job.data.prompts[name]
    ]
    tokens, ids = _tokenize(parts, [*dataset.texts, *(prompt for _, prompt in prompts)])
    images: Pixels | CachedFeatures = Pixels(dataset.store, dataset.images, parts.clip.transform())
    texts: Tokens | CachedFeatures = tokens
    if parts.encoder.image.body is None:
        digests, first_rows, positions = np.unique(dataset.digests, return_index=True, return_inverse=True)
        identity = _identity(parts, parts.image_body, digests)
        path = cached_array(
            "features",
            identity,
            lambda: _encode(parts.image_body, images, first_rows, "images", device, listener),
        )
        images = CachedFeatures(path, positions)
    if parts.encoder.text.body is None:
        every_text = np.arange(len(tokens.tokens))
        identity = _identity(parts, parts.text_body, tokens.tokens)
        path = cached_array(
            "features",
            identity,
            lambda: _encode(parts.text_body, tokens, every_text, "texts", device, listener),
        )
        texts = CachedFeatures(path, every_text)
    prompt_classes = np.array([code for code, _ in prompts], dtype=np.int64)
    return Inputs(images, texts, ids[: len(dataset)], ids[len(dataset) :], prompt_classes)


def _tokenize(parts: Parts, texts: list[str]) -> tuple[Tokens, np.ndarray]:
    """The distinct token rows, and which of them each text has."""
    distinct, text_positions = np.unique(np.array(texts, dtype=object), return_inverse=True)
    tokens, lengths = parts.tokenize(distinct.tolist())
    rows, first, ids = np.unique(tokens.numpy(), axis=0, return_index=True, return_inverse=True)
    return Tokens(rows, lengths.numpy()[first]), ids[text_positions]


def _identity(parts: Parts, body: nn.Module, content: np.ndarray) -> Iterator[bytes]:
    yield json.dumps([FEATURES_VERSION, parts.clip.config, parts.clip.preprocessing], sort_keys=True).encode()
    yield content.tobytes()
    for tensor in body.state_dict().values():
        yield tensor.numpy().tobytes()


@torch.no_grad()
def _encode(
    body: nn.Module, source: Source, keys: np.ndarray, kind: str, device: torch.device, listener: Listener
) -> np.ndarray:
    layout = torch.channels_last if kind == "images" else torch.preserve_format
    body = copy.deepcopy(body).to(device, memory_format=layout)  # type: ignore[call-overload]
    with listener.stage(f"Encoding {kind}", len(keys)) as advance:
        return in_chunks(lambda inputs: body(inputs.to(device)).cpu().clone(), source, keys, advance).numpy()
