"""The objective on the global batch: contrastive + label_loss * cross-entropy + lambda * penalty."""

from dataclasses import dataclass

from torch import Tensor, nn

from fairray.config import Job
from fairray.objective.contrastive import contrastive_losses, sigmoid_losses
from fairray.objective.robust import GroupDRO
from fairray.objective.zero_shot import label_losses
from fairray.training.batches import Batch
from fairray.training.embedding import Embedder
from fairray.training.fairness import FairnessTerm, PendingPenalty
from fairray.training.transfer import send
from fairray.training.update import LossScale


@dataclass(frozen=True)
class Loss:
    """`total` has the whole objective's gradient. Its value lacks `strength` times the pending penalty."""

    total: Tensor
    terms: dict[str, Tensor]
    strength: float
    penalty: PendingPenalty


class Objective(nn.Module):
    """Every worker ends up with the whole loss; DDP wraps this module."""

    def __init__(self, job: Job, embedder: Embedder, stratum_count: int) -> None:
        super().__init__()
        self.embedder = embedder
        self.fairness = FairnessTerm(job, embedder.stopwatch)
        self.group_dro = GroupDRO(stratum_count, job.train.group_dro) if job.train.group_dro else None
        self.loss_scale = LossScale() if job.train.precision == "float16" else None
        self.lambda_, self.label_weight = job.fairness.lambda_, job.train.label_loss
        self.lambda_warmup = job.fairness.warmup_fraction
        self.initial_log_scale = embedder.encoder.log_scale.item()

    def trained_state(self) -> dict[str, Tensor]:
        """What a checkpoint holds beside the optimizer's state. Restoring one writes into these tensors."""
        state: dict[str, Tensor] = dict(self.embedder.encoder.trainable())
        state |= {"group_dro": self.group_dro.log_weights} if self.group_dro else {}
        return state | ({"loss_scale": self.loss_scale.state} if self.loss_scale else {})

    def forward(self, batch: Batch) -> Loss:
        images, texts, classes = self.embedder(batch)
        scale, device = self.embedder.encoder.log_scale.exp(), images.device
        # First, so that a GPU has the other terms and their gradients to compute while the host solves.
        # A control measures the distances too, so that its curves can be laid beside a fair run's.
        penalty = self.fairness(images, texts, classes, batch)
        ramp = min(1, batch.progress / self.lambda_warmup) if self.lambda_warmup else 1
        strength = ramp * self.lambda_
        fairness = strength * penalty.gradient_only() if strength else 0

        bias, text_ids = self.embedder.encoder.bias, send(batch.text_ids, device)
        if bias is None:
            row_losses = contrastive_losses(images, texts, scale, text_ids)
        else:
            row_losses = sigmoid_losses(images, texts, scale, bias, text_ids)
        terms = {"contrastive": row_losses.mean()}
        if self.label_weight:
            cross_entropies = label_losses(scale * images @ classes.T, send(batch.labels, device))
            terms["label_loss"] = cross_entropies.mean()
            row_losses = row_losses + self.label_weight * cross_entropies
        total = (
            self.group_dro(row_losses, send(batch.strata, device)) if self.group_dro else row_losses.mean()
        )
        return Loss(total + fairness, terms, strength, penalty)
