"""Classes as prompts: their embeddings, the margin of a decision, and the label loss."""

import torch
from torch import Tensor, nn


def class_embeddings(prompts: Tensor, prompt_classes: Tensor) -> Tensor:
    """The normalised mean of each class's prompts."""
    return nn.functional.normalize(nn.functional.one_hot(prompt_classes).T.to(prompts) @ prompts, dim=-1)


def decision_margins(similarities: Tensor) -> Tensor:
    """For each row and class, its similarity minus that of the best other class."""
    own_class = torch.eye(similarities.shape[1], dtype=torch.bool, device=similarities.device)
    return similarities - similarities[:, None, :].masked_fill(own_class, -torch.inf).amax(dim=2)


def label_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's cross-entropy, scaled so that their mean is the mean over the rows that have a label."""
    losses = nn.functional.cross_entropy(logits, labels, ignore_index=-1, reduction="none")
    return losses * len(labels) / (labels >= 0).sum().clamp(min=1)
