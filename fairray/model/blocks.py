"""A tower that is a row of blocks, and so can start from what its frozen first blocks gave earlier."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fairray.model.encoder import Body
from fairray.model.layers import Layer, read_layers, token_means

# The change that a cut may make, as a share of the features' norm.
TOLERANCE = 1e-4


class BlockBody(Body):
    """It takes pixels or tokens, or in their place the `hidden_states` that its first `cut` blocks give.

    Those are (rows, positions, width). A text's have one more channel, which marks the position read out.
    """

    def __init__(self, tower: Any, *, is_text: bool) -> None:
        super().__init__(tower)
        self.is_text, self.cut = is_text, 0

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.ndim != 3:
            return self._whole(inputs)
        hidden, ends = (inputs[..., :-1], inputs[..., -1].argmax(dim=1)) if self.is_text else (inputs, None)
        return self._finish(self.blocks()[self.cut :], hidden.contiguous(), ends)

    def hidden_states(self, inputs: Tensor) -> Tensor:
        hidden = self._through(self.blocks()[: self.cut], self._embed(inputs))
        if not self.is_text:
            return hidden
        is_end = torch.arange(hidden.shape[1], device=hidden.device) == self._ends(inputs)[:, None]
        return torch.cat([hidden, is_end[..., None].to(hidden.dtype)], dim=2)

    def hidden_states_and_means(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Also the `token_means` after each of those blocks, as (rows, blocks, 2, width)."""
        return self._through_with_means(self.blocks()[: self.cut], self._embed(pixels))

    def read_out(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """An image's features, and the `token_means` after each block that it passes but the last."""
        start, hidden = (self.cut, inputs) if inputs.ndim == 3 else (0, self._embed(inputs))
        *earlier, last = self.blocks()[start:]
        hidden, means = self._through_with_means(earlier, hidden)
        return self._finish([last], hidden, None), means

    def _through_with_means(self, blocks: Sequence[nn.Module], hidden: Tensor) -> tuple[Tensor, Tensor]:
        means = [token_means(hidden)[:, None][:, :0]]
        for block in blocks:
            hidden = self._block(block, hidden)
            means.append(token_means(hidden)[:, None])
        return hidden, torch.cat(means, dim=1)

    def first_trained_block(self) -> int:
        """From 0; the number of blocks if none trains."""
        trained = [any(weight.requires_grad for weight in block.parameters()) for block in self.blocks()]
        return [*trained, True].index(True)

    def on_some_tokens(self, inputs: Tensor, seeds: Tensor, dropout: float) -> Tensor:
        """An image's features, when the blocks that train see only some tokens, drawn by each row's seed."""
        blocks, first = self.blocks(), min(self.first_trained_block(), len(self.blocks()) - 1)
        hidden = inputs if inputs.ndim == 3 else self._through(blocks[:first], self._embed(inputs))
        # The first token stays, since CLIP reads the image there.
        count = round((hidden.shape[1] - 1) * (1 - dropout))
        drawn = [
            1 + np.random.default_rng(seed).permutation(hidden.shape[1] - 1)[:count]
            for seed in seeds.tolist()
        ]
        kept = torch.from_numpy(np.pad(np.reshape(drawn, (len(hidden), count)), ((0, 0), (1, 0)))).to(
            hidden.device
        )
        return self._finish(blocks[first:], hidden[torch.arange(len(hidden))[:, None], kept], None)

    def cut_before_trained_blocks(self, examples: Tensor) -> None:
        """Set `cut` to the number of frozen first blocks, or to 0 if cutting would change the result."""
        self.cut = self.first_trained_block() % len(self.blocks())
        if self.cut and not self._cut_changes_nothing(examples):
            self.cut = 0

    def _cut_changes_nothing(self, examples: Tensor) -> bool:
        """False if the frozen blocks have dropout, or a release of their library works in another way."""
        try:
            with torch.random.fork_rng(devices=[]):
                before = torch.get_rng_state()
                hidden = self.train().hidden_states(examples)
                if hidden.requires_grad or not torch.get_rng_state().equal(before):
                    return False
            with torch.no_grad():
                whole = self.eval()(examples)
                return bool((self(hidden) - whole).norm() <= TOLERANCE * whole.norm())
        except (AttributeError, TypeError, ValueError, RuntimeError):
            return False
        finally:
            self.eval()

    @abstractmethod
    def blocks(self) -> list[nn.Module]: ...

    def _whole(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs)

    @abstractmethod
    def _embed(self, inputs: Tensor) -> Tensor:
        """What enters the first block."""

    @abstractmethod
    def _block(self, block: nn.Module, hidden: Tensor) -> Tensor: ...

    def _ends(self, tokens: Tensor) -> Tensor:
        """The position at which each text is read out; by default the last."""
        return torch.full_like(tokens[:, 0], tokens.shape[1] - 1)

    @abstractmethod
    def _finish(self, blocks: Sequence[nn.Module], hidden: Tensor, ends: Tensor | None) -> Tensor:
        """The last `blocks`, and all that follows them."""

    def _through(self, blocks: Sequence[nn.Module], hidden: Tensor) -> Tensor:
        for block in blocks:
            hidden = self._block(block, hidden)
        return hidden

    def _recomputed(self, function: Callable[..., Tensor], block: nn.Module, *inputs: Any) -> Tensor:
        """For blocks that do no activation checkpointing of their own."""
        if self.recomputes and self.training:
            return checkpoint(self._run, function, block, *inputs, varying=self.is_text, use_reentrant=False)
        return self._run(function, block, *inputs, varying=self.is_text)


@contextmanager
def recording_means(body: Body, layers: Sequence[Layer]) -> Iterator[list[Tensor]]:
    """Collects these layers, while the tower's own library runs it."""
    means: list[Tensor] = []

    def record(layer: Layer, block: nn.Module, inputs: Any, hidden: Tensor) -> None:
        means.append(token_means(hidden)[:, int(layer.is_central)].cpu())

    with ExitStack() as hooks:
        for layer in layers:
            assert isinstance(body, BlockBody)
            hooks.enter_context(body.blocks()[layer.block - 1].register_forward_hook(partial(record, layer)))
        yield means


def readable_layers(body: Body, examples: Tensor) -> list[Layer]:
    """`read_layers`, if the tower is a row of blocks that gives the same features one block at a time."""
    if not isinstance(body, BlockBody):
        return []
    with suppress(AttributeError, TypeError, ValueError, RuntimeError), torch.no_grad():
        whole = body(examples)
        if (body.read_out(examples)[0] - whole).norm() <= TOLERANCE * whole.norm():
            return read_layers(len(body.blocks()))
    return []


def at_ends(hidden: Tensor, ends: Tensor) -> Tensor:
    return hidden.gather(1, ends[:, None, None].expand(-1, 1, hidden.shape[2]))[:, 0]
