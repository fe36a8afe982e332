"""A frozen tower, set up to encode as fast as its device allows in float32."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


def for_encoding(body: Module, device: str) -> Module:
    """A copy of `body` that gives the same features, up to rounding, and cannot train."""
    placed = copy.deepcopy(body).to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        for module in placed.modules():
            if type(module) is nn.Linear:
                module.forward = _OneDnnLinear(module)  # type: ignore[method-assign,assignment]
    return placed


class _OneDnnLinear:
    """torch's default float32 product leaves half of an AMD processor's vector width unused."""

    def __init__(self, linear: nn.Linear) -> None:
        self._weight = linear.weight.detach().contiguous().to_mkldnn()
        self._bias = None if linear.bias is None else linear.bias.detach().to_mkldnn()

    def __call__(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs.contiguous().to_mkldnn(), self._weight, self._bias).to_dense()
