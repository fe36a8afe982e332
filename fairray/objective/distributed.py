"""Ranks and the differentiable gather. Outside a process group, this process is the only worker."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def worker_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def shard_sizes(rows: int, shards: int) -> list[int]:
    return [rows // shards + (shard < rows % shards) for shard in range(shards)]


def own_shard(rows: int) -> slice:
    """This worker's part of `rows` rows."""
    return _span(shard_sizes(rows, worker_count()))


def gather(shard: Tensor, sizes: Sequence[int]) -> Tensor:
    """Concatenate every worker's rows, of which worker r holds `sizes[r]`, in rank order.

    Each worker then computes the whole loss. The backward pass sums the workers' gradients, which cancels
    DDP's averaging: towers and temperature alike get the gradient that one process would compute.
    """
    return shard if worker_count() == 1 else _Gather.apply(shard, list(sizes))


def from_first_worker(value: T) -> T:
    """The first worker's `value` on every worker, for decisions that all must share."""
    box = [value]
    if worker_count() > 1:
        dist.broadcast_object_list(box, src=0)
    return box[0]


def _span(sizes: Sequence[int]) -> slice:
    start = sum(sizes[: rank()])
    return slice(start, start + sizes[rank()])


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, shard: Tensor, sizes: list[int]) -> Tensor:
        context.span = _span(sizes)
        # Collectives abort the process on unequal sizes.
        padded = shard.new_zeros((max(sizes), *shard.shape[1:]))
        padded[: len(shard)] = shard
        pieces = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(pieces, padded)
        return torch.cat([piece[:size] for piece, size in zip(pieces, sizes, strict=True)])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total[context.span], None
