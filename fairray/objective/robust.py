"""GroupDRO (Sagawa et al., 2020, algorithm 1): a baseline that weights groups by how badly they do."""

import torch
from torch import Tensor, nn


class GroupDRO(nn.Module):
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
