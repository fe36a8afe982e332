"""Everything that is done once, before workers start: tokens, pixels, and the features of frozen towers."""

import copy
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import PIL
import torch
from torch import Tensor, nn
from torchvision.transforms import Compose

from fairray.config import Job
from fairray.data.arrays import cached_arrays
from fairray.data.dataset import Dataset
from fairray.data.decoding import decoding_key
from fairray.data.long_texts import Windows, overflowing, windows_of
from fairray.data.parallel import in_parts
from fairray.model.precision import full_precision
from fairray.model.towers import Parts
from fairray.run.listener import Listener
from fairray.training.inputs import VALUES, CachedFeatures, Inputs, Pixels, Tokens, normalized

TEXTS_AT_ONCE = 512


def prepare_inputs(
    job: Job, dataset: Dataset, parts: Parts, device: torch.device, listener: Listener
) -> Inputs:
    prompts = [
        (code, prompt) for code, name in enumerate(job.data.classes) for prompt in job.data.prompts[name]
    ]
    tokens, windows = _tokenize(job, parts, [*dataset.texts, *(prompt for _, prompt in prompts)])
    ids = windows.ids[windows.starts]
    return Inputs(
        images=_images(dataset, parts, device, listener),
        texts=tokens if parts.encoder.text.body else _text_features(tokens, parts, device, listener),
        text_ids=ids[: len(dataset)],
        prompt_ids=ids[len(dataset) :],
        prompt_classes=np.array([code for code, _ in prompts], dtype=np.int64),
        windows=windows.take(np.arange(len(dataset))),
    )


def _tokenize(job: Job, parts: Parts, texts: list[str]) -> tuple[Tokens, Windows]:
    """The distinct token rows, and which of them each text has."""
    distinct, positions = np.unique(np.array(texts, dtype=object), return_inverse=True)
    tokenizer = parts.clip.tokenizer
    too_long = overflowing(tokenizer, distinct.tolist(), tokenizer.context_length)
    pieces = [[text] for text in distinct]
    if job.data.long_texts == "window":
        cut = windows_of(tokenizer, distinct[too_long].tolist(), tokenizer.context_length)
        for position, stretches in zip(np.flatnonzero(too_long), cut, strict=True):
            pieces[position] = stretches
    tokens, lengths = parts.tokenize([piece for each in pieces for piece in each])
    rows, first, ids = np.unique(tokens.numpy(), axis=0, return_index=True, return_inverse=True)
    counts = np.array(list(map(len, pieces)))
    windows = Windows(
        ids, counts.cumsum() - counts, counts, too_long, tokenizer.context_length, job.train.seed
    )
    return Tokens(rows, lengths.numpy()[first]), windows.take(positions)


def _images(
    dataset: Dataset, parts: Parts, device: torch.device, listener: Listener
) -> Pixels | CachedFeatures:
    digests, first_rows, positions = np.unique(dataset.digests, return_index=True, return_inverse=True)
    # The last two steps make floats, which would take four times the space.
    *geometry, _, normalize = parts.clip.transform().transforms  # type: ignore[attr-defined]
    resize = Compose(geometry)

    def levels(row: int) -> np.ndarray:
        image = dataset.store.load(dataset.images[row], dataset.digests[row])
        return np.asarray(resize(image)).transpose(2, 0, 1)

    def batches(stage: str) -> Iterator[np.ndarray]:
        return (np.ascontiguousarray(part) for part in in_parts(levels, first_rows, stage, listener.stage))

    preprocessing = json.dumps([PIL.__version__, parts.clip.preprocessing], sort_keys=True).encode()
    content = [decoding_key(dataset.store.decoding), preprocessing, digests.tobytes()]
    if parts.encoder.image.body:
        path = cached_arrays(
            "pixels", content, lambda: ({VALUES: each} for each in batches("Preparing images"))
        )
        return Pixels(path, positions, normalize.mean, normalize.std)
    inputs = (normalized(each, normalize.mean, normalize.std) for each in batches("Encoding images"))
    return CachedFeatures(_features(parts, parts.image_body, content, inputs, device), positions)


def _text_features(tokens: Tokens, parts: Parts, device: torch.device, listener: Listener) -> CachedFeatures:
    ids = np.arange(len(tokens.tokens))

    def inputs() -> Iterator[Tensor]:
        with listener.stage("Encoding texts", len(ids)) as advance:
            for chunk in np.split(ids, range(TEXTS_AT_ONCE, len(ids), TEXTS_AT_ONCE)):
                yield tokens(chunk)
                advance(len(chunk))

    return CachedFeatures(_features(parts, parts.text_body, [tokens.tokens.tobytes()], inputs(), device), ids)


def _features(
    parts: Parts, body: nn.Module, content: list[bytes], inputs: Iterable[Tensor], device: torch.device
) -> Path:
    """`inputs` must be lazy: they are not read if the cache has their features."""

    def identity() -> Iterator[bytes]:
        yield json.dumps(parts.clip.config, sort_keys=True).encode()
        yield from content
        yield from (tensor.numpy().tobytes() for tensor in body.state_dict().values())

    @torch.no_grad()
    def encoded() -> Iterator[dict[str, np.ndarray]]:
        layout = torch.channels_last if body is parts.image_body else torch.preserve_format
        placed = copy.deepcopy(body).to(device, memory_format=layout)  # type: ignore[call-overload]
        for batch in inputs:
            with full_precision():
                features = placed(batch.to(device)).cpu()
            yield {VALUES: features.numpy().copy()}

    return cached_arrays("features", identity(), encoded)
