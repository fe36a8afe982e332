"""Checks a caller's values and brings them to the host as float64; joins the result to torch's graph."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from fairray.objective.problem import NEGLIGIBLE_MASS, Floats, Integers

Values = torch.Tensor | ArrayLike


@dataclass(frozen=True)
class Pair:
    """Two samples, the rows of x before those of y. Each one's weights add up to 1."""

    tensor: torch.Tensor
    points: Floats
    weights: Floats
    x_size: int

    @classmethod
    def read(cls, x: Values, y: Values, x_weights: Values | None, y_weights: Values | None) -> Self:
        first, second = as_points(x, "x"), as_points(y, "y")
        points = [to_host(first, "x"), to_host(second, "y")]
        if first.shape[1] != second.shape[1]:
            raise ValueError(
                f"x has {first.shape[1]} dimensions and y has {second.shape[1]}; they must agree"
            )
        p, q = as_weights(x_weights, len(first), "x_weights"), as_weights(y_weights, len(second), "y_weights")
        # A list or an array beside a tensor follows the tensor's precision and device.
        given = [new for new, old in ((first, x), (second, y)) if isinstance(old, torch.Tensor)]
        leaders = given or [first, second]
        dtype = torch.promote_types(torch.promote_types(leaders[0].dtype, leaders[-1].dtype), torch.float32)
        device = leaders[-1].device if leaders[0].is_cpu else leaders[0].device
        tensor = torch.cat([first.to(device, dtype), second.to(device, dtype)])
        return cls(tensor, np.concatenate(points), np.concatenate([p / p.sum(), q / q.sum()]), len(first))

    @property
    def spans(self) -> tuple[slice, slice]:
        return slice(self.x_size), slice(self.x_size, None)

    @property
    def weighted_rows(self) -> tuple[Integers, Integers]:
        """The rows of x, and of y, that carry mass."""
        rows = np.flatnonzero(self.weights > NEGLIGIBLE_MASS)
        return rows[rows < self.x_size], rows[rows >= self.x_size]


def as_tensor(values: Values, name: str) -> torch.Tensor:
    """A floating-point tensor; Python numbers and integers become float64."""
    if not isinstance(values, torch.Tensor):
        try:
            values = torch.from_numpy(np.array(values, order="C"))
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{name} must be a tensor, an array or a list of numbers") from error
    if values.is_complex():
        raise ValueError(f"{name} must be real, not {values.dtype}")
    return values if values.is_floating_point() else values.double()


def to_host(values: torch.Tensor, name: str) -> Floats:
    array = values.detach().cpu().double().numpy()
    if array.size == 0:
        raise ValueError(f"{name} is empty; it needs at least one value")
    if not np.isfinite(array).all():
        raise ValueError(
            f"{name} holds NaN or infinity, first in row {np.argwhere(~np.isfinite(array))[0, 0]}"
        )
    return array


def as_points(values: Values, name: str) -> torch.Tensor:
    """Shape (points, dimensions); numbers are points on the line."""
    tensor = as_tensor(values, name)
    if tensor.ndim > 2:
        raise ValueError(
            f"{name} must have shape (points,) or (points, dimensions), not {tuple(tensor.shape)}"
        )
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, 1)


def as_weights(weights: Values | None, count: int, name: str) -> Floats:
    """Non-negative weights, the largest of them 1, so that no sum overflows."""
    if weights is None:
        return np.ones(count)
    tensor = as_tensor(weights, name)
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but only scores get one; pass {name}.detach()")
    if tensor.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), one for each point, not {tuple(tensor.shape)}")
    array = to_host(tensor, name)
    if array.min() < 0:
        raise ValueError(f"{name} must not be negative, but row {array.argmin()} is {array.min():g}")
    if array.max() == 0:
        raise ValueError(f"{name} are all zero; at least one must be positive")
    return array / array.max()


def as_codes(values: Values, count: int, name: str) -> tuple[Integers, list[Any]]:
    """Number the categories 0, 1, ... in sorted order, and unknown ones -1. Also returns their names."""
    if isinstance(values, torch.Tensor):
        if values.is_floating_point():
            raise ValueError(f"{name} must be integers or strings, not {values.dtype}")
        array = values.cpu().numpy()
    else:
        # Left to itself NumPy would turn a NaN among strings into a category called "nan".
        holds_text = isinstance(values, list | tuple) and any(isinstance(value, str) for value in values)
        array = np.asarray(values, dtype=object if holds_text else None)
    if array.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), one for each score, not {array.shape}")
    if array.dtype.kind in "iub":
        known = array >= 0
    elif array.dtype.kind in "UOT" and all(value is None or isinstance(value, str) for value in array):
        known = np.array([value is not None for value in array])
    else:
        raise ValueError(
            f"{name} must be all integers (negative if unknown) or all strings (None if unknown)"
        )
    if known.all():
        names = np.unique(array)
        return names.searchsorted(array), names.tolist()
    names, codes = np.unique(array[known]), np.full(count, -1, dtype=np.intp)
    codes[known] = names.searchsorted(array[known])
    return codes, names.tolist()


def check_positive(value: Any, name: str) -> None:
    if isinstance(value, torch.Tensor) and value.requires_grad:
        raise ValueError(f"{name} requires a gradient, but only scores get one; pass a number")
    try:
        valid = math.isfinite(value) and value > 0
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(f"{name} must be a finite number above zero, not {value!r}")


def check_choice(value: str, choices: Collection[str], name: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; choose one of {', '.join(choices)}")


def send(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from ordinary memory would first wait for all the work that a GPU has queued."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: torch.Tensor, value: float, gradient: Floats) -> torch.Tensor:
        # Half precision would round small gradients to zero before a loss scale could lift them.
        dtype = torch.promote_types(scores.dtype, torch.float32)
        tensor = torch.from_numpy(gradient.reshape(scores.shape)).to(dtype=dtype)
        context.gradient = tensor if scores.is_cpu else send(tensor, scores.device)
        return torch.scalar_tensor(value, dtype=dtype, device=scores.device)

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        if torch.is_grad_enabled():  # The saved gradient would pass for a constant.
            raise RuntimeError("fairray's distances have no second derivative; leave out create_graph=True")
        return upstream * context.gradient, None, None


def with_gradient(scores: torch.Tensor, value: float, gradient: Floats) -> torch.Tensor:
    """`value` as a 0-d tensor on the device of `scores`, whose derivative in them is `gradient`."""
    return _KnownGradient.apply(scores, value, gradient)
