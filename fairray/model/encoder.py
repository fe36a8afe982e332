"""The module that DDP trains: two towers, each a body and a projection, and a temperature."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fairray.model.notes import NoteScorer


class Body(nn.Module, ABC):
    """A library's tower without its projection, and the ways to run it faster or in less memory."""

    def __init__(self, tower: Any) -> None:
        super().__init__()
        self.tower = tower
        self.compiles = self.recomputes = False
        # By a weight's name, the number of blocks that follow it. Only `train.layer_decay` needs it.
        self.blocks_after: dict[str, int] = {}

    def configure(self, *, compiles: bool, recomputes: bool) -> None:
        """Both apply to training alone. `recomputes` is activation checkpointing, block by block."""
        self.compiles, self.recomputes = compiles, recomputes
        if recomputes:
            self._recompute_blocks()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # Batch statistics would make the result depend on how the batch is shared among workers.
        for module in self.modules():
            if isinstance(module, _BatchNorm):
                module.eval()
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        return self._pooled(self._run(_call, self.tower, inputs, varying=not inputs.is_floating_point()))

    @abstractmethod
    def _pooled(self, output: Any) -> Tensor: ...

    @abstractmethod
    def _recompute_blocks(self) -> None: ...

    def _run(self, function: Callable[..., Any], module: nn.Module, *inputs: Any, varying: bool) -> Any:
        """With `varying`, one compilation serves every number of texts and every length."""
        if not (self.compiles and self.training):
            return function(module, *inputs)
        for tensor in filter(torch.is_tensor, inputs if varying else ()):
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(min(tensor.ndim, 2))))
        return _compiled(function)(module, *inputs)


class PoolingMlp(nn.Module):
    """The residual MLP that ends SigLIP's attention pooling, taken out of it to serve as a projection."""

    def __init__(self, pooling: Any, norm_name: str) -> None:
        super().__init__()
        self.norm, self.mlp = getattr(pooling, norm_name), pooling.mlp
        setattr(pooling, norm_name, nn.Identity())
        pooling.mlp = _Zero()

    def forward(self, features: Tensor) -> Tensor:
        return features + self.mlp(self.norm(features))


class _Zero(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return torch.zeros_like(inputs)


class Tower(nn.Module):
    """A frozen body is left out: the tower's inputs are then its cached features."""

    def __init__(self, body: Body | None, projection: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.projection = projection

    def features(self, inputs: Tensor) -> Tensor:
        return inputs if self.body is None else self.body(inputs)

    def project(self, features: Tensor) -> Tensor:
        return nn.functional.normalize(self.projection(features), dim=-1)


class DualEncoder(nn.Module):
    """It has a `bias` if, and only if, it trains with the sigmoid loss."""

    def __init__(self, image: Tower, text: Tower, log_scale: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.image = image
        self.text = text
        self.log_scale = log_scale
        self.bias = bias
        self.notes: NoteScorer | None = None

    def with_notes(self, notes: NoteScorer | None) -> "DualEncoder":
        """The same towers, which train towards these vectors and not towards the text tower's."""
        joined = DualEncoder(self.image, self.text, self.log_scale, self.bias)
        joined.notes = notes
        return joined if notes else self

    def copy_to(self, device: torch.device) -> "DualEncoder":
        """A copy to train, which leaves this one as the untouched model."""
        copied = copy.deepcopy(self).to(device)
        # A projection can be a transposed view of open_clip's, which fused optimizers do not expect.
        for parameter in copied.parameters():
            parameter.data = parameter.data.contiguous()
        return copied

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def load_trainable(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.trainable().items():
            parameter.data.copy_(weights[name])


def _call(tower: nn.Module, inputs: Tensor) -> Any:
    return tower(inputs)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # One function serves both towers, frozen and trained blocks, and a last micro-batch that is smaller.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    return torch.compile(function, dynamic=False)


@contextmanager
def full_precision() -> Iterator[None]:
    """torch may round the inputs of products and convolutions, and on a GPU does so by default."""
    # The `allow_tf32` flags would raise in a program that has set any `fp32_precision`.
    backends: Any = torch.backends
    operations = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
    before = [operation.fp32_precision for operation in operations]
    for operation in operations:
        operation.fp32_precision = "ieee"
    try:
        yield
    finally:
        for operation, precision in zip(operations, before, strict=True):
            # An operation that followed the program's general setting goes back to following it.
            operation.fp32_precision = "none"
            if operation.fp32_precision != precision:
                operation.fp32_precision = precision


def class_embeddings(prompts: Tensor, prompt_classes: Tensor, class_count: int) -> Tensor:
    """The normalised mean of each class's prompts."""
    members = nn.functional.one_hot(prompt_classes, class_count).T.to(prompts)
    return nn.functional.normalize(members @ prompts, dim=-1)
