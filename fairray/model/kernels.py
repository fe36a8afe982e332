"""A frozen tower, set up to encode as fast as its device allows in float32."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)
# About the tokens in one call, for which oneDNN lays out its weights.
TOKENS = 784


def for_encoding(body: Module, device: str) -> Module:
    """A copy of `body` that gives the same features, up to rounding, and cannot train."""
    placed: Any = copy.deepcopy(body).to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        for module in placed.modules():
            if type(module) is nn.Linear:
                module.forward = _OneDnnLinear(module)  # type: ignore[method-assign,assignment]
        for mlp in filter(_is_siglips_mlp, list(placed.modules())):
            mlp.fc1.forward, mlp.activation_fn = _OneDnnLinear(mlp.fc1, "gelu", "tanh"), nn.Identity()
    return placed


def _is_siglips_mlp(module: Any) -> bool:
    # Under LoRA its first map is no plain one.
    is_plain = type(module).__name__ == "SiglipMLP" and type(module.fc1) is nn.Linear
    return is_plain and module.config.hidden_act == "gelu_pytorch_tanh"


class _OneDnnLinear:
    """torch's default float32 product leaves half of an AMD processor's vector width unused.

    This is the kernel that `torch.compile` calls, which applies the activation while the result is in cache.
    """

    def __init__(self, linear: nn.Linear, activation: str = "none", algorithm: str = "") -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach().contiguous(), TOKENS)
        self._rest: Any = None if linear.bias is None else linear.bias.detach(), activation, [], algorithm

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), self._weight, *self._rest)
