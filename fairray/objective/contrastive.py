"""CLIP's contrastive loss."""

import torch
from torch import Tensor


def contrastive_losses(images: Tensor, texts: Tensor, scale: Tensor, text_ids: Tensor) -> Tensor:
    """Each pair's symmetric cross-entropy (Radford et al., 2021); their mean is CLIP's loss.

    `images` and `texts` are unit vectors. Rows that share a text id are not each other's negatives.
    """
    same_text = (text_ids[:, None] == text_ids[None, :]).fill_diagonal_(False)
    logits = ((scale * images) @ texts.T).masked_fill(same_text, -torch.inf)
    return -(logits.log_softmax(dim=1).diagonal() + logits.log_softmax(dim=0).diagonal()) / 2
