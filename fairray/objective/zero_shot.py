"""Classes as prompts: their embeddings, the margin of a decision, and the label loss."""

import torch
from torch import Tensor, nn


def class_embeddings(prompts: Tensor, prompt_classes: Tensor, class_count: int) -> Tensor:
    """The normalised mean of each class's prompts."""
    members = nn.functional.one_hot(prompt_classes, class_count).T.to(prompts)
    return nn.functional.normalize(members @ prompts, dim=-1)


def decision_margins(similarities: Tensor) -> Tensor:
    """For each row and class, its similarity minus that of the best other class."""
    own_class = torch.eye(similarities.shape[1], dtype=torch.bool, device=similarities.device)
    return similarities - similarities[:, None, :].masked_fill(own_class, -torch.inf).amax(dim=2)


def label_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's cross-entropy, scaled so that their mean is the mean over the rows that have a label."""
    losses = nn.functional.cross_entropy(logits, labels, ignore_index=-1, reduction="none")
    return losses * len(labels) / (labels >= 0).sum().clamp(min=1)
