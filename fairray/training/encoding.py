"""What workers compute for the cache: pixels, and the output of frozen towers or of their first blocks.

Once its first arguments are given, each function is the `start` of a `Filling`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fairray.config.data import Decoding
from fairray.data.images.decoding import decode
from fairray.data.images.store import ImageStore
from fairray.data.images.survey import in_parts
from fairray.data.row_cache import VALUES, CachedRows, Columns
from fairray.model.backend import Preprocessing
from fairray.model.blocks import BlockBody
from fairray.model.encoder import full_precision
from fairray.model.kernels import for_encoding
from fairray.model.layers import Layer
from fairray.training.inputs import Tokens, normalized

# A processor is fastest while a tower's activations stay in its cache.
ROWS_AT_ONCE = {"cpu": 4, "cuda": 128}
# The column of the cache that holds the mean tokens after each block.
LAYERS = "layers"
Compute = Callable[[np.ndarray, np.ndarray], Columns]


def pixels(preprocessing: Preprocessing, decoding: Decoding, store: ImageStore, device: str) -> Compute:
    def compute(names: np.ndarray, digests: np.ndarray) -> Columns:
        def read(row: int) -> np.ndarray:
            return preprocessing.levels(decode(store.content(names[row], digests[row]), decoding).image)

        return {VALUES: np.concatenate(list(in_parts(read, range(len(names)))))}

    return compute


def image_features(
    body: nn.Module, preprocessing: Preprocessing, decoding: Decoding, store: ImageStore, device: str
) -> Compute:
    read, placed = pixels(preprocessing, decoding, store, device), for_encoding(body, device)

    def compute(names: np.ndarray, digests: np.ndarray) -> Columns:
        images = normalized(read(names, digests)[VALUES], preprocessing.mean, preprocessing.std)
        return _encoded(placed, images, device)

    return compute


def image_layers(
    layers: Sequence[Layer],
    body: BlockBody,
    preprocessing: Preprocessing,
    decoding: Decoding,
    store: ImageStore,
    device: str,
) -> Compute:
    """The features, and the layers that a head reads."""
    read, placed = pixels(preprocessing, decoding, store, device), for_encoding(body, device)

    def compute(names: np.ndarray, digests: np.ndarray) -> Columns:
        images = normalized(read(names, digests)[VALUES], preprocessing.mean, preprocessing.std)
        return _with_layers(layers, _encoded(placed.read_out, images, device))

    return compute


def layers_after_states(layers: Sequence[Layer], body: BlockBody, states: CachedRows, device: str) -> Compute:
    """The same, from what the first `body.cut` blocks have left in the cache."""
    placed = for_encoding(body, device)

    def compute(rows: np.ndarray, digests: np.ndarray) -> Columns:
        columns = _encoded(placed.read_out, torch.from_numpy(states.read(rows)), device)
        means = np.concatenate([states.read(rows, LAYERS), columns[LAYERS]], axis=1)
        return _with_layers(layers, columns | {LAYERS: means})

    return compute


def _with_layers(layers: Sequence[Layer], columns: Columns) -> Columns:
    blocks, is_central = np.array(layers).T
    return columns | {LAYERS: columns[LAYERS][:, blocks - 1, is_central]}


def image_states(body: nn.Module, preprocessing: Preprocessing, levels: CachedRows, device: str) -> Compute:
    placed = for_encoding(body, device)

    def compute(rows: np.ndarray, digests: np.ndarray) -> Columns:
        images = normalized(levels.read(rows), preprocessing.mean, preprocessing.std)
        return _encoded(placed.hidden_states_and_means, images, device)  # type: ignore[arg-type]

    return compute


def text_features(body: nn.Module, tokens: Tokens, device: str) -> Compute:
    placed = for_encoding(body, device)
    return lambda ids, keys: _encoded(placed, tokens(ids), device)


def text_states(body: nn.Module, tokens: Tokens, device: str) -> Compute:
    """Padded to the length of the job's longest text, so that any of them make a batch."""
    placed = for_encoding(body, device)

    def states(batch: Tensor) -> Tensor:
        hidden = placed.hidden_states(batch)  # type: ignore[operator]
        return nn.functional.pad(hidden, (0, 0, 0, int(tokens.lengths.max()) - hidden.shape[1]))

    return lambda ids, keys: _encoded(states, tokens(ids), device)


@torch.no_grad()
@full_precision()
def _encoded(encode: Callable[[Tensor], Any], inputs: Tensor, device: str) -> Columns:
    """`encode` gives the values, or those and the layers."""
    outputs = [encode(part.to(device)) for part in inputs.split(ROWS_AT_ONCE[device])]
    columns = zip(*outputs, strict=True) if isinstance(outputs[0], tuple) else [outputs]
    return {
        name: torch.cat([*parts]).cpu().numpy()
        for name, parts in zip((VALUES, LAYERS), columns, strict=False)
    }
