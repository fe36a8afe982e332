"""Self-information, entropy and KL of discrete distributions, in nats unless `base` says otherwise."""

import math

import torch

from fairray.objective.tensors import Values, as_tensor, check_positive


def self_information(probabilities: Values, *, base: float = math.e) -> torch.Tensor:
    """`-log p` for each entry; infinite for an impossible event."""
    return -_read(probabilities, "probabilities").log() / _log_of(base)


def entropy(probabilities: Values, *, base: float = math.e) -> torch.Tensor:
    """`-sum p log p` along the last dimension, the mean self-information. `0 log 0` is 0."""
    p = _read_distribution(probabilities, "probabilities")
    return -(p * torch.where(p > 0, p, 1.0).log()).sum(-1) / _log_of(base)


def kl_divergence(p: Values, q: Values, *, base: float = math.e) -> torch.Tensor:
    """`sum p log(p / q)` along the last dimension; infinite if q rules out something that p allows."""
    first, second = _read_distribution(p, "p"), _read_distribution(q, "q")
    if first.shape != second.shape:
        raise ValueError(f"p has shape {tuple(first.shape)} and q {tuple(second.shape)}; they must agree")
    # Masking inside the logarithms keeps the gradient finite where p is 0.
    logarithms = torch.where(first > 0, first, 1.0).log() - torch.where(first > 0, second, 1.0).log()
    return (first * logarithms).sum(-1) / _log_of(base)


def _read(values: Values, name: str) -> torch.Tensor:
    tensor = as_tensor(values, name)
    if tensor.numel() == 0:
        raise ValueError(f"{name} is empty; it needs at least one value")
    if not ((tensor >= 0) & (tensor <= 1)).all():
        raise ValueError(f"{name} must lie between 0 and 1, with no NaN")
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _read_distribution(values: Values, name: str) -> torch.Tensor:
    tensor = as_tensor(values, name)
    tolerance = max(1e-4, 2 * torch.finfo(tensor.dtype).eps)
    tensor = _read(tensor, name)
    if ((tensor.sum(-1) - 1).abs() > tolerance).any():
        raise ValueError(f"{name} must add up to 1 along the last dimension; divide counts by their sum")
    return tensor


def _log_of(base: float) -> float:
    check_positive(base, "base")
    if base <= 1:
        raise ValueError(f"base must be above 1, such as 2 for bits, not {base}")
    return math.log(base)
