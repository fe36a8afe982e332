"""CLIP's and SigLIP's losses, with their rows shared among workers and computed tile by tile; GroupDRO."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import logsigmoid, softplus
from torch.utils.checkpoint import checkpoint

from fairray.objective import distributed

# Logits held at once. A processor is fastest within its cache, a GPU with few large kernels.
TILE_ENTRIES = {"cpu": 2**20, "cuda": 2**25}


def contrastive_losses(images: Tensor, texts: Tensor, scale: Tensor, text_ids: Tensor) -> Tensor:
    """Each pair's symmetric cross-entropy (Radford et al., 2021); their mean is CLIP's loss.

    `images` and `texts` are unit vectors. Rows that share a text id are not each other's negatives.
    Every worker passes the whole batch and gets every row's loss.
    """
    count, own = len(images), distributed.own_shard(len(images))
    images = scale * images
    own_sums = torch.cat(_Negatives.apply(images[own], texts, text_ids[own], text_ids))
    sizes = [rows + count for rows in distributed.shard_sizes(count, distributed.worker_count())]
    by_worker = distributed.gather(own_sums, sizes).split(sizes)
    by_image = torch.cat([sums[:-count] for sums in by_worker])
    by_text = torch.stack([sums[-count:] for sums in by_worker]).logsumexp(dim=0)
    positives = (images * texts).sum(dim=1)
    return -(logsigmoid(positives - by_image) + logsigmoid(positives - by_text)) / 2


def sigmoid_losses(images: Tensor, texts: Tensor, scale: Tensor, bias: Tensor, text_ids: Tensor) -> Tensor:
    """Each image's logistic losses, summed over the texts (Zhai et al., 2023); their mean is SigLIP's loss.

    The arguments, and the treatment of rows that share a text id, are those of `contrastive_losses`.
    """
    count, own = len(images), distributed.own_shard(len(images))
    images = scale * images

    def negatives(images: Tensor, image_ids: Tensor) -> Tensor:
        # As in `_exp_`, the slopes must not underflow.
        logits = (images @ texts.T + bias).clamp(min=-50)
        return softplus(logits, threshold=50).masked_fill(image_ids[:, None] == text_ids, 0).sum(dim=1)

    # The backward pass starts with the last tile, and computes the others again.
    *tiles, last = ((images[own][rows], text_ids[own][rows]) for rows in _tiles(images[own], texts))
    own_sums = [*(checkpoint(negatives, *tile, use_reentrant=False) for tile in tiles), negatives(*last)]
    sums = distributed.gather(torch.cat(own_sums), distributed.shard_sizes(count, distributed.worker_count()))
    return sums - logsigmoid((images * texts).sum(dim=1) + bias)


class _Negatives(torch.autograd.Function):
    """The log-sum-exp of the negatives' logits, for each image and for each text."""

    @staticmethod
    def forward(
        context: Any, images: Tensor, texts: Tensor, image_ids: Tensor, text_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        by_image, by_text = images.new_empty(len(images)), texts.new_full((len(texts),), -torch.inf)
        for rows in _tiles(images, texts):
            logits = _logits(images[rows], texts, image_ids[rows], text_ids)
            by_image[rows] = _log_sum_exp(logits, dim=1)
            by_text = by_text.logaddexp(_log_sum_exp(logits, dim=0))
        # The backward pass starts with the last tile, and computes the others again.
        context.save_for_backward(images, texts, image_ids, text_ids, by_image, by_text, logits)
        return by_image, by_text

    @staticmethod
    @once_differentiable
    def backward(context: Any, image_weights: Tensor, text_weights: Tensor) -> tuple[Tensor | None, ...]:
        images, texts, image_ids, text_ids, by_image, by_text, logits = context.saved_tensors
        image_gradient, text_gradient = torch.empty_like(images), torch.zeros_like(texts)
        for index, rows in enumerate(reversed(list(_tiles(images, texts)))):
            if index:
                logits = _logits(images[rows], texts, image_ids[rows], text_ids)
            slopes = _exp_(logits - by_image[rows, None]).mul_(image_weights[rows, None])
            slopes.addcmul_(_exp_(logits - by_text), text_weights)
            image_gradient[rows] = slopes @ texts
            text_gradient.addmm_(slopes.T, images[rows])
        return image_gradient, text_gradient, None, None


def _tiles(images: Tensor, texts: Tensor) -> Iterator[slice]:
    height = max(1, TILE_ENTRIES[images.device.type] // len(texts))
    return (slice(top, top + height) for top in range(0, len(images), height))


def _logits(images: Tensor, texts: Tensor, image_ids: Tensor, text_ids: Tensor) -> Tensor:
    """A pair that is no negative gets -1e30, which counts for nothing but unlike infinity makes no NaN."""
    return (images @ texts.T).masked_fill_(image_ids[:, None] == text_ids, -1e30)


def _log_sum_exp(logits: Tensor, dim: int) -> Tensor:
    peaks = logits.amax(dim, keepdim=True)
    return _exp_(logits - peaks).sum(dim).log_() + peaks.squeeze(dim)


def _exp_(exponents: Tensor) -> Tensor:
    """Underflow slows a processor many times over, here and in the products that follow."""
    return exponents.clamp_(min=-50).exp_()


class GroupDRO(nn.Module):
    """A baseline that weights groups by how badly they do (Sagawa et al., 2020, algorithm 1)."""

    log_weights: Tensor

    def __init__(self, group_count: int, step_size: float) -> None:
        super().__init__()
        self.step_size = step_size
        self.register_buffer("log_weights", torch.zeros(group_count, dtype=torch.float64))

    def forward(self, losses: Tensor, groups: Tensor) -> Tensor:
        """Raise each group's weight by its mean loss, then average the present groups by their weights."""
        members = nn.functional.one_hot(groups, len(self.log_weights)).to(losses.dtype)
        counts = members.sum(dim=0)
        group_losses = losses @ members / counts.clamp(min=1)
        self.log_weights += self.step_size * group_losses.detach()
        weights = self.log_weights.masked_fill(counts == 0, -torch.inf).softmax(dim=0)
        return weights.to(losses.dtype) @ group_losses
