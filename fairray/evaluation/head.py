"""A refitted last layer, which scores an image's embedding in place of the prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fairray.config import Job
from fairray.data.groups import MISSING_NAME, Groups
from fairray.errors import UserError
from fairray.model.usage import read_usage, scores_alike


@dataclass(frozen=True, eq=False)
class Head:
    """`weights` has a row for each class. Thresholds by group are `shifts`, by the groups of `attribute`."""

    weights: Tensor
    bias: Tensor
    attribute: str | None = None
    shifts: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def stacked(cls, heads: Sequence["Head"]) -> "Head":
        """With the classes of one after those of another. One that kept no shifts has shifts of 0."""
        shifted = next((head for head in heads if head.attribute), heads[0])
        shifts = {
            name: torch.cat([head.shifts.get(name, torch.zeros_like(head.bias)) for head in heads])
            for name in shifted.shifts
        }
        weights, bias = torch.cat([head.weights for head in heads]), torch.cat([head.bias for head in heads])
        return cls(weights, bias, shifted.attribute, shifts)

    def logits(self, images: Tensor, groups: Sequence[str | None] | None = None) -> Tensor:
        """A row whose group is None, or MISSING_NAME, is not shifted."""
        logits = images @ self.weights.T + self.bias
        if self.attribute is None:
            return logits
        known = [*self.shifts, MISSING_NAME]
        unknown = [group for group in groups or () if group is not None and group not in known]
        if groups is None or unknown:
            problem = f"has none for {unknown[0]!r}" if unknown else "so needs each image's group"
            raise UserError(
                f"this model has thresholds by {self.attribute}, and {problem}; give one of {known}"
            )
        for name, shift in self.shifts.items():
            logits[torch.tensor([group == name for group in groups], dtype=torch.bool)] += shift
        return logits

    def shifted_groups(self, attributes: Mapping[str, Groups]) -> list[str | None] | None:
        """What `logits` takes. A group that was too small for a shift of its own counts as none."""
        if self.attribute is None:
            return None
        return [name if name in self.shifts else None for name in attributes[self.attribute].values()]

    def thresholds(self, threshold: float) -> dict[str, float]:
        """Of two classes: what a threshold on the shifted score is, for each group, on the unshifted one."""
        cut = self.bias.new_tensor(threshold).logit()
        return {name: (cut - shift.diff()).sigmoid().item() for name, shift in self.shifts.items()}

    def stored(self) -> dict[str, Any]:
        """Its key in fairray.json."""
        shifts = {name: shift.tolist() for name, shift in self.shifts.items()}
        by_group = {"attribute": self.attribute, "shifts": shifts} if self.attribute else {}
        return {"head": {**by_group, "bias": self.bias.tolist(), "weights": self.weights.tolist()}}


def read_head(usage: Mapping[str, Any]) -> Head | None:
    if not (stored := usage.get("head")):
        return None
    weights, bias = (torch.tensor(stored[key], dtype=torch.float64) for key in ("weights", "bias"))
    shifts = {name: bias.new_tensor(shift) for name, shift in stored.get("shifts", {}).items()}
    return Head(weights, bias, stored.get("attribute"), shifts)


def head_for(job: Job) -> Head | None:
    """The head that the job's model came with, in the order of the job's classes."""
    usage = read_usage(job.model)
    is_used = not job.learns and job.data.classes and scores_alike(usage, job.data)
    if not is_used or not (head := read_head(usage)):
        return None
    order = [usage["classes"].index(name) for name in job.data.classes]
    shifts = {name: shift[order] for name, shift in head.shifts.items()}
    return Head(head.weights[order], head.bias[order], head.attribute, shifts)
