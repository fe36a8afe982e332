"""A vector for each kind of note, in place of the text tower's, and what such scores say of the classes."""

import torch
from torch import Tensor, nn

FLAT = 1e-6


def class_logits(logits: Tensor, classes: Tensor, count: int = -1) -> Tensor:
    """The log of each class's probability, which is the sum of its kinds'. `classes` has each kind's."""
    members = nn.functional.one_hot(classes, count).T.bool()
    return logits.log_softmax(dim=1)[:, None, :].masked_fill(~members, -torch.inf).logsumexp(dim=2)


class NoteScorer(nn.Module):
    """A linear map of an image's embedding. It trains on standardised ones, so that one rate suits all."""

    centre: Tensor
    spread: Tensor
    classes: Tensor

    def __init__(self, weights: Tensor, bias: Tensor, classes: Tensor, images: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", images.mean(dim=0).float())
        self.register_buffer("spread", images.std(dim=0).clamp(min=FLAT).float())
        self.register_buffer("classes", classes)
        self.weight = nn.Parameter(weights.float() * self.spread)
        self.bias = nn.Parameter(bias.float() + weights.float() @ self.centre)

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.linear((images - self.centre) / self.spread, self.weight, self.bias)

    def plain(self) -> tuple[Tensor, Tensor]:
        """The weights and bias for embeddings as they are, on the host."""
        weights = (self.weight / self.spread).detach().cpu().double()
        return weights, self.bias.detach().cpu().double() - weights @ self.centre.cpu().double()
