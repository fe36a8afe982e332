"""What the towers will read: tokens, pixels, and the output of frozen weights, which workers cache."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np
import PIL
import torch
from rich.filesize import decimal
from torch import nn

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.data.images.decoding import decoding_key
from fairray.data.images.store import digest_of
from fairray.data.long_texts import Windows, overflowing, windows_of
from fairray.data.row_cache import CachedRows, Filling, RowCache, filled
from fairray.errors import UserError
from fairray.experiments.listener import Listener
from fairray.model.backend import Preprocessing
from fairray.model.blocks import BlockBody, readable_layers
from fairray.model.layers import Layer
from fairray.model.trainable import EXAMPLE_IMAGES, TrainableModel
from fairray.storage.cache import has_room
from fairray.storage.files import cache_folder
from fairray.training import encoding
from fairray.training.inputs import CachedFeatures, HiddenStates, Inputs, Pixels, Tokens

Source = TypeVar("Source", Pixels, Tokens)


@dataclass(frozen=True)
class InputMaker:
    """`run` has the job's workers compute what the cache lacks."""

    job: Job
    dataset: Dataset
    model: TrainableModel
    run: Callable[[Filling], None]
    listener: Listener
    # Those of a head that came with the model; by default, those that a new one would read.
    layers: Sequence[Layer] = ()

    def inputs(self, states: tuple[HiddenStates, int] | None = None) -> Inputs:
        """`states` are what so many of this model's first image blocks gave, if the cache has that."""
        data, encoder, rows = self.job.data, self.model.encoder, len(self.dataset)
        prompts = [
            (code, text) for code, name in enumerate(data.classes) for text in data.class_prompts[name]
        ]
        texts = [*self.dataset.texts, *(text for _, text in prompts)]
        tokens, windows = _tokenize(self.job, self.model, texts)
        ids = windows.ids[windows.starts]
        return Inputs(
            images=self._pixels() if encoder.image.body else self._image_features(states),
            texts=tokens if encoder.text.body else self._text_features(tokens),
            text_ids=ids[:rows],
            prompt_ids=ids[rows:],
            prompt_classes=np.array([code for code, _ in prompts], dtype=np.int64),
            windows=windows.take(np.arange(rows)),
        )

    def with_hidden_states(self, inputs: Inputs) -> Inputs:
        """Run the frozen first blocks once, where that saves time."""
        images, texts, preprocessing = inputs.images, inputs.texts, self.model.backend.preprocessing
        if isinstance(images, Pixels) and not self.job.train.augment:
            scaling = json.dumps([preprocessing.mean, preprocessing.std]).encode()
            reading = [*_how_images_are_read(self.dataset, preprocessing), scaling]
            inputs = replace(inputs, images=self._after_first_blocks(images, self.dataset.digests, reading))
        # An epoch reads only one window of a long text.
        read = self.job.train.epochs * len(np.union1d(inputs.text_ids, inputs.prompt_ids))
        if isinstance(texts, Tokens) and read >= len(texts.tokens):
            padded = [str(texts.lengths.max()).encode()]
            inputs = replace(inputs, texts=self._after_first_blocks(texts, _text_keys(texts), padded))
        return inputs

    def _pixels(self) -> Pixels:
        dataset, preprocessing = self.dataset, self.model.backend.preprocessing
        cache = RowCache.named("pixels", _how_images_are_read(dataset, preprocessing))
        start = partial(encoding.pixels, preprocessing, dataset.store.decoding)
        filling = Filling(cache, dataset.digests, dataset.images, dataset.store, start)
        return Pixels(self._filled(filling, "Preparing images"), preprocessing.mean, preprocessing.std)

    def _image_features(self, states: tuple[HiddenStates, int] | None) -> CachedFeatures:
        dataset, body, preprocessing = self.dataset, self.model.image_body, self.model.backend.preprocessing
        layers = self.layers or readable_layers(body, preprocessing.pixels(EXAMPLE_IMAGES[:1]))
        tower = chain(
            _identity(self.model, body),
            _how_images_are_read(dataset, preprocessing),
            [json.dumps(layers).encode()],
        )
        encode = partial(encoding.image_layers, layers) if layers else encoding.image_features
        start = partial(encode, body, preprocessing, dataset.store.decoding)
        filling = Filling(
            RowCache.named("features", tower), dataset.digests, dataset.images, dataset.store, start
        )
        if states and layers and isinstance(body, BlockBody):
            hidden, body.cut = states
            start = partial(encoding.layers_after_states, layers, body)
            filling = replace(filling, items=np.arange(len(dataset)), source=hidden.cached, start=start)
        return CachedFeatures(self._filled(filling, "Encoding images"), layers)

    def _text_features(self, tokens: Tokens) -> CachedFeatures:
        body, keys = self.model.text_body, _text_keys(tokens)
        cache, start = (
            RowCache.named("features", _identity(self.model, body)),
            partial(encoding.text_features, body),
        )
        filling = Filling(cache, keys, np.arange(len(keys)), tokens, start)
        return CachedFeatures(self._filled(filling, "Encoding texts"))

    def _after_first_blocks(
        self, source: Source, keys: np.ndarray, reading: list[bytes]
    ) -> Source | HiddenStates:
        """`source` has a row for each key. It is returned where its hidden states are not worth keeping."""
        side, body = (
            ("image", self.model.image_body) if isinstance(source, Pixels) else ("text", self.model.text_body)
        )
        if not isinstance(body, BlockBody):
            return source
        body.cut_before_trained_blocks(examples := source(np.arange(min(2, len(keys)))))
        # With fewer, they take under a quarter of a step.
        if body.cut < len(body.blocks()) / 2:
            return source
        with torch.no_grad():
            row_bytes = body.hidden_states(examples[:1]).nbytes
        tower = chain(_identity(self.model, body), reading, [f"{side} {body.cut} with token means".encode()])
        cache, rows = RowCache.named("blocks", tower), np.arange(len(keys))
        if isinstance(source, Pixels):
            start = partial(encoding.image_states, body, self.model.backend.preprocessing)
            filling = Filling(cache, keys, rows, source.cached, start)
        else:
            filling = Filling(cache, keys, rows, source, partial(encoding.text_states, body))
            row_bytes = row_bytes * int(source.lengths.max()) // examples.shape[1]
        cached, count = self._filled_if_room(filling, row_bytes, f"Encoding {side}s"), len(np.unique(keys))
        blocks = f"The {side} tower's first {f'{body.cut} blocks' if body.cut > 1 else 'block'}"
        size = f"{decimal(count * row_bytes)} for {count:,} {side}s"
        if cached is None:
            self.listener.say(
                f"{blocks} will run in every step: {cache_folder()} has no room to spare for {size}. "
                "Free some, or set FAIRRAY_CACHE or FAIRRAY_CACHE_LIMIT."
            )
            return source
        self.listener.say(f"{blocks} ran once; the cache holds {size}.")
        return HiddenStates(cached, source)

    def _filled_if_room(self, filling: Filling, row_bytes: int, title: str) -> CachedRows | None:
        before = filling.cache.find(filling.keys)
        if not has_room(int((before.shards < 0).sum()) * row_bytes):
            return None
        try:
            return self._filled(filling, title)
        except UserError:
            # A quota, or another writer, took the room. The run's checkpoints need it more.
            for path in set(filling.cache.find(filling.keys).paths) - set(before.paths):
                path.unlink(missing_ok=True)
            return None

    def _filled(self, filling: Filling, title: str) -> CachedRows:
        return filled(filling, title, self.listener.stage, self.run)


def _tokenize(job: Job, model: TrainableModel, texts: list[str]) -> tuple[Tokens, Windows]:
    """The distinct token rows, and which of them each text has."""
    distinct, positions = np.unique(np.array(texts, dtype=object), return_inverse=True)
    tokenizer = model.backend.tokenizer
    too_long = overflowing(tokenizer, distinct.tolist(), tokenizer.context_length)
    pieces = [[text] for text in distinct]
    if job.data.long_texts == "window":
        cut = windows_of(tokenizer, distinct[too_long].tolist(), tokenizer.context_length)
        for position, stretches in zip(np.flatnonzero(too_long), cut, strict=True):
            pieces[position] = stretches
    tokens, lengths = model.tokenize([piece for each in pieces for piece in each])
    rows, first, ids = np.unique(tokens.numpy(), axis=0, return_index=True, return_inverse=True)
    counts = np.array(list(map(len, pieces)))
    windows = Windows(
        ids, counts.cumsum() - counts, counts, too_long, tokenizer.context_length, job.train.seed
    )
    return Tokens(rows, lengths.numpy()[first]), windows.take(positions)


def _text_keys(tokens: Tokens) -> np.ndarray:
    return np.array([digest_of(row.tobytes()) for row in tokens.tokens], np.uint64)


def _how_images_are_read(dataset: Dataset, preprocessing: Preprocessing) -> list[bytes]:
    resizing = json.dumps([PIL.__version__, preprocessing.settings], sort_keys=True)
    return [decoding_key(dataset.store.decoding), resizing.encode()]


def _identity(model: TrainableModel, body: nn.Module) -> Iterator[bytes]:
    """The architecture and the frozen weights."""
    yield json.dumps(model.backend.config, sort_keys=True).encode()
    tensors = body.state_dict(keep_vars=True).values()
    yield from (tensor.numpy().tobytes() for tensor in tensors if not tensor.requires_grad)
