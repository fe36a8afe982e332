"""The operations that `iteration` is written in, so that one text serves the host and a GPU.

Compiled code gets the loops, on the vectors of one pair, whose weights are positive. Python gets torch, on
tensors by stack, pair and point. Each operation is along the points.
"""

import math

import numpy as np
import torch

from fairray.objective.arrays import Array
from fairray.objective.compiler import on_tensors
from fairray.objective.solver import elementary


@on_tensors(torch.exp)
def exp(values: Array) -> Array:
    result = np.empty(len(values))
    for i in range(len(values)):
        result[i] = elementary.exp(values[i])
    return result


@on_tensors(torch.log)
def log(values: Array) -> Array:
    result = np.empty(len(values))
    for i in range(len(values)):
        result[i] = elementary.log(values[i])
    return result


@on_tensors(torch.asinh)
def asinh(values: Array) -> Array:
    result = np.empty(len(values))
    for i in range(len(values)):
        result[i] = elementary.asinh(values[i])
    return result


@on_tensors(torch.abs)
def absolute(values: Array) -> Array:
    return np.abs(values)


@on_tensors(torch.zeros_like)
def zeros_like(values: Array) -> Array:
    return np.zeros(len(values))


@on_tensors(torch.clip)
def clip(values: Array, least: float, most: float) -> Array:
    result = np.empty(len(values))
    for i in range(len(values)):
        result[i] = least if values[i] < least else most if values[i] > most else values[i]
    return result


@on_tensors(lambda values, least, most: values.fmin(most).fmax(least))
def between(values: Array, least: Array, most: Array) -> Array:
    """Clipped to a range for each value. A NaN becomes the most."""
    result = np.empty(len(values))
    for i in range(len(values)):
        result[i] = max(values[i] if values[i] < most[i] else most[i], least[i])
    return result


@on_tensors(lambda values, absent: torch.where(absent, 1.0, values))
def one_where(values: Array, absent: Array) -> Array:
    """1 at the points without weight, of which the host has none."""
    return values


@on_tensors(lambda error, is_valid: torch.where(is_valid, error, torch.inf))
def infinite_unless(error: Array, is_valid: Array) -> Array:
    return error if is_valid else math.inf


@on_tensors(lambda values: values.sum(2, keepdim=True), fastmath={"reassoc"})
def total(values: Array) -> Array:
    result = 0.0
    for i in range(len(values)):
        result += values[i]
    return result


@on_tensors(lambda values: values.abs().sum(2), fastmath={"reassoc"})
def total_size(values: Array) -> Array:
    result = 0.0
    for i in range(len(values)):
        result += abs(values[i])
    return result


@on_tensors(lambda values, limit: values.abs().amax(2) < limit)
def all_within(values: Array, limit: float) -> Array:
    count = 0
    for i in range(len(values)):
        count += abs(values[i]) < limit
    return count == len(values)


@on_tensors(lambda values: values.cumsum(2))
def cumsum(values: Array) -> Array:
    result, running = np.empty(len(values)), 0.0
    for i in range(len(values)):
        result[i] = running = running + values[i]
    return result


@on_tensors(lambda values: values.flip(2).cumsum(2).flip(2))
def cumsum_from_end(values: Array) -> Array:
    result, running = np.empty(len(values)), 0.0
    for i in range(len(values) - 1, -1, -1):
        result[i] = running = running + values[i]
    return result


@on_tensors(lambda values, places: values.expand(*places.shape[:2], -1).gather(2, places))
def take(values: Array, places: Array) -> Array:
    result = np.empty(len(places))
    for i in range(len(places)):
        result[i] = values[places[i]]
    return result


@on_tensors(lambda levels, wanted: torch.searchsorted(levels, wanted).clamp(max=levels.shape[2] - 1))
def search(levels: Array, wanted: Array) -> Array:
    """The first place whose level reaches each wanted one, or else the last. Fast if those increase."""
    result, place = np.empty(len(wanted), np.intp), 0
    for i in range(len(wanted)):
        while place > 0 and levels[place - 1] >= wanted[i]:
            place -= 1
        while place < len(levels) - 1 and levels[place] < wanted[i]:
            place += 1
        result[i] = place
    return result
