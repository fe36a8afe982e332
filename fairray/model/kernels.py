"""Towers set up to encode and to train as fast as their device allows in float32.

torch's default float32 product leaves half of an AMD processor's vector width unused. oneDNN's, which is the
kernel that `torch.compile` calls, does not.
"""

import copy
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)
# About the tokens in one call, for which oneDNN lays out its weights.
TOKENS = 784
# With fewer weights, setting up oneDNN's kernel takes longer than it saves.
FEWEST_WEIGHTS = 2**16


def for_encoding(body: Module, device: str) -> Module:
    """A copy of `body` that gives the same features, up to rounding, and cannot train."""
    placed: Any = copy.deepcopy(body).to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    _shorten_pooling(placed)
    if device == "cpu" and torch.backends.mkldnn.is_available():
        for module in placed.modules():
            if type(module) is nn.Linear:
                module.forward = _OneDnnLinear(module)  # type: ignore[method-assign,assignment]
        for mlp in filter(_is_siglips_mlp, list(placed.modules())):
            mlp.fc1.forward, mlp.activation_fn = _OneDnnLinear(mlp.fc1, "gelu", "tanh"), nn.Identity()
    return placed


def speed_up_training(towers: nn.Module) -> None:
    """In place. The gradients stay the same, up to rounding."""
    _shorten_pooling(towers)
    for module in towers.modules() if torch.backends.mkldnn.is_available() else ():
        if type(module) is nn.Linear and module.weight.is_cpu and module.weight.numel() >= FEWEST_WEIGHTS:
            module.forward = partial(_trainable_linear, module)  # type: ignore[method-assign]


def _shorten_pooling(towers: Any) -> None:
    for module in towers.modules():
        is_siglips = type(module).__name__ == "SiglipMultiheadAttentionPoolingHead"
        # Under LoRA its attention is no plain one.
        if is_siglips and type(module.attention) is nn.MultiheadAttention:
            module.attention.forward = partial(_attention_of_one_query, module.attention)  # type: ignore[method-assign]


def _attention_of_one_query(
    attention: nn.MultiheadAttention, queries: Tensor, tokens: Tensor, values: Tensor
) -> tuple[Tensor, None]:
    """Projects an image's one query and its pooled result, in place of its hundreds of keys and values.

    The keys' bias adds the same to every token's logit, and so drops out of the softmax.
    """
    by_head = 3, attention.num_heads, attention.head_dim
    to_query, to_keys, to_values = attention.in_proj_weight.view(*by_head, -1)
    query_bias, _, value_bias = attention.in_proj_bias.view(by_head)
    query = (torch.einsum("iw,hdw->ihd", queries[:, 0], to_query) + query_bias) / attention.head_dim**0.5
    shares = (tokens @ torch.einsum("ihd,hdw->iwh", query, to_keys)).softmax(dim=1)
    pooled = torch.einsum("ihw,hdw->ihd", shares.mT @ values, to_values) + value_bias
    return attention.out_proj(pooled.flatten(1))[:, None], None


def _trainable_linear(linear: nn.Linear, inputs: Tensor) -> Tensor:
    # Under autocast or the compiler, torch turns to oneDNN itself.
    is_fast = torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling()
    fits = inputs.dtype == torch.float32 and inputs.numel()
    product = _OneDnnProduct.apply if fits and not is_fast else nn.functional.linear
    return product(inputs, linear.weight, linear.bias)


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), rows, needs = (
            context.saved_tensors,
            gradient.flatten(0, -2),
            context.needs_input_grad,
        )
        return (
            _product(gradient, weight.T) if needs[0] else None,
            _product(rows.T, inputs.flatten(0, -2).T) if needs[1] else None,
            rows.sum(dim=0) if needs[2] else None,
        )


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _is_siglips_mlp(module: Any) -> bool:
    # Under LoRA its first map is no plain one.
    is_plain = type(module).__name__ == "SiglipMLP" and type(module.fc1) is nn.Linear
    return is_plain and module.config.hidden_act == "gelu_pytorch_tanh"


class _OneDnnLinear:
    """With its weights laid out once, and the activation applied while the result is in cache."""

    def __init__(self, linear: nn.Linear, activation: str = "none", algorithm: str = "") -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach().contiguous(), TOKENS)
        self._rest: Any = None if linear.bias is None else linear.bias.detach(), activation, [], algorithm

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), self._weight, *self._rest)
