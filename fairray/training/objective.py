"""On the global batch: contrastive + label_loss * cross-entropy + lambda * penalty + own loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fairray.config import Job
from fairray.errors import UserError
from fairray.evaluation.tasks import task_of
from fairray.model.notes import NoteScorer, class_logits
from fairray.objective.losses import GroupDRO, contrastive_losses, sigmoid_losses
from fairray.objective.tensors import send
from fairray.training.batches import Batch
from fairray.training.device import Stopwatch
from fairray.training.embedding import Embedder
from fairray.training.gradient_share import GradientShare
from fairray.training.own_loss import own_loss_of
from fairray.training.penalty import JobPenalty, PendingPenalty

FIRST_LOSS_SCALE, GROWTH_STEPS = 2.0**12, 2000


@dataclass(frozen=True)
class Loss:
    """`total` has the whole objective's gradient. Its value lacks `strength` times the pending penalty."""

    total: Tensor
    terms: dict[str, Tensor]
    strength: float
    penalty: PendingPenalty
    share: GradientShare


class Objective(nn.Module):
    """Every worker ends up with the whole loss; DDP wraps this module."""

    def __init__(self, job: Job, embedder: Embedder, stratum_count: int) -> None:
        super().__init__()
        self.embedder = embedder
        self.fairness = FairnessTerm(job, embedder.stopwatch, embedder.encoder.notes)
        self.group_dro = GroupDRO(stratum_count, job.train.group_dro) if job.train.group_dro else None
        self.task = task_of(job)
        # Lifts float16 gradients clear of underflow.
        self.scaler = torch.amp.GradScaler(
            embedder.stopwatch.device.type,
            FIRST_LOSS_SCALE,
            growth_interval=GROWTH_STEPS,
            enabled=job.train.precision == "float16",
        )
        self.lambda_, self.label_weight = job.fairness.strength_in_training, job.train.label_loss
        self.own_loss = own_loss_of(job)
        self.lambda_warmup = job.fairness.warmup_fraction
        self.initial_log_scale = embedder.encoder.log_scale.item()

    def trainable(self) -> dict[str, nn.Parameter]:
        """The encoder's weights, and any that a term of the objective has of its own."""
        own = {name: weight for name, weight in self.named_parameters() if not name.startswith("embedder.")}
        return self.embedder.encoder.trainable() | own

    def trained_state(self) -> dict[str, Tensor]:
        """What a checkpoint holds beside the optimizer's state."""
        state: dict[str, Tensor] = dict(self.trainable())
        state |= {"group_dro": self.group_dro.log_weights} if self.group_dro else {}
        if scaling := self.scaler.state_dict():
            state["loss_scale"] = torch.tensor([scaling["scale"], scaling["_growth_tracker"]])
        return state

    def load_trained_state(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self.trained_state().items():
            tensor.data.copy_(saved[name])
        if scaling := self.scaler.state_dict():
            scale, quiet_steps = saved["loss_scale"].tolist()
            self.scaler.load_state_dict(scaling | {"scale": scale, "_growth_tracker": int(quiet_steps)})

    def forward(self, batch: Batch) -> Loss:
        embeddings, share = self.embedder(batch), GradientShare(self.embedder.encoder)
        images, texts, classes = share.watch("rest", embeddings)
        scale, device = self.embedder.encoder.log_scale.exp(), images.device
        # A control measures the distances too, so that its curves can be laid beside a fair run's.
        penalty = self.fairness(*share.watch("penalty", embeddings), batch)
        ramp = min(1, batch.progress / self.lambda_warmup) if self.lambda_warmup else 1
        strength = ramp * self.lambda_
        fairness = strength * penalty.gradient_only() if strength else 0

        bias, text_ids = self.embedder.encoder.bias, send(batch.text_ids, device)
        if notes := self.embedder.encoder.notes:
            assert batch.kinds is not None
            row_losses = self.task.label_losses(notes(images), send(batch.kinds, device))
        elif bias is None:
            row_losses = contrastive_losses(images, texts, scale, text_ids)
        else:
            row_losses = sigmoid_losses(images, texts, scale, bias, text_ids)
        terms = {"contrastive": row_losses.mean()}
        if self.label_weight:
            cross_entropies = self.task.label_losses(scale * images @ classes.T, send(batch.labels, device))
            terms["label_loss"] = cross_entropies.mean()
            row_losses = row_losses + self.label_weight * cross_entropies
        total = (
            self.group_dro(row_losses, send(batch.strata, device)) if self.group_dro else row_losses.mean()
        )
        if self.own_loss:
            terms["own_loss"] = _own_term(self.own_loss, images, texts, batch)
            total = total + terms["own_loss"]
        return Loss(total + fairness, terms, strength, penalty, share)


def _own_term(own_loss: Callable[..., Tensor], images: Tensor, texts: Tensor, batch: Batch) -> Tensor:
    groups = {name: send(codes, images.device) for name, codes in batch.groups.items()}
    try:
        term = own_loss(images, texts, send(batch.labels, images.device), groups)
    except Exception as error:
        # As the user's error, which is not tried again on new workers.
        raise UserError(f"train.own_loss raised {error!r}; its groups are {list(groups)}") from error
    if not (isinstance(term, Tensor) and term.ndim == 0):
        raise UserError("train.own_loss must return a tensor of one number, such as a mean")
    return term


class FairnessTerm:
    """The penalty on the scores that the job names."""

    def __init__(self, job: Job, stopwatch: Stopwatch, notes: NoteScorer | None = None) -> None:
        self._score, self._task, self._stopwatch = job.fairness.score, task_of(job), stopwatch
        self._notes = notes
        self._penalty = JobPenalty(job)

    def __call__(self, images: Tensor, texts: Tensor, classes: Tensor, batch: Batch) -> PendingPenalty:
        if self._score == "pair":
            scores, labels = (images * texts).sum(dim=1, keepdim=True), [batch.labels]
        else:
            notes = self._notes
            logits = class_logits(notes(images), notes.classes) if notes else images @ classes.T
            scores, labels = self._task.margins(logits), self._task.outcomes(batch.labels)
        cases = self._penalty.cases(labels, batch.groups, batch.weights)
        return self._penalty.start(cases, scores, self._stopwatch)
