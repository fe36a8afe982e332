"""The objective on the global batch: contrastive + label_loss * cross-entropy + lambda * penalty."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fairray.config import Job
from fairray.objective.contrastive import contrastive_losses
from fairray.objective.robust import GroupDRO
from fairray.objective.zero_shot import label_losses
from fairray.training.batches import Batch
from fairray.training.embedding import Embedder
from fairray.training.fairness import BatchPenalty, FairnessTerm


@dataclass(frozen=True)
class Loss:
    total: Tensor
    terms: dict[str, Tensor]
    penalty: BatchPenalty


class Objective(nn.Module):
    """Every worker computes the whole loss; DDP wraps this module."""

    def __init__(self, job: Job, embedder: Embedder, stratum_count: int) -> None:
        super().__init__()
        self.embedder = embedder
        self.fairness = FairnessTerm(job)
        self.group_dro = GroupDRO(stratum_count, job.train.group_dro) if job.train.group_dro else None
        self.lambda_, self.label_weight = job.fairness.lambda_, job.train.label_loss
        self.lambda_warmup = job.fairness.warmup_fraction
        self.initial_log_scale = embedder.encoder.log_scale.item()

    def trained_state(self) -> dict[str, Tensor]:
        """What a checkpoint holds beside the optimizer's state. Restoring one writes into these tensors."""
        state: dict[str, Tensor] = dict(self.embedder.encoder.trainable())
        return state | ({"group_dro": self.group_dro.log_weights} if self.group_dro else {})

    def forward(self, batch: Batch) -> Loss:
        images, texts, classes = self.embedder(batch)
        scale = self.embedder.encoder.log_scale.exp()
        text_ids, labels, strata = (
            torch.as_tensor(column, device=images.device)
            for column in (batch.text_ids, batch.labels, batch.strata)
        )

        row_losses = contrastive_losses(images, texts, scale, text_ids)
        terms = {"contrastive": row_losses.mean()}
        if self.label_weight:
            cross_entropies = label_losses(scale * images @ classes.T, labels)
            terms["label_loss"] = cross_entropies.mean()
            row_losses = row_losses + self.label_weight * cross_entropies
        total = self.group_dro(row_losses, strata) if self.group_dro else row_losses.mean()

        # A control measures the distances too, so that its curves can be laid beside a fair run's.
        with torch.set_grad_enabled(self.lambda_ > 0):
            penalty = self.fairness(images, texts, classes, batch)
        terms["penalty"] = penalty.total
        ramp = min(1, batch.progress / self.lambda_warmup) if self.lambda_warmup else 1
        return Loss(total + ramp * self.lambda_ * penalty.total, terms, penalty)
