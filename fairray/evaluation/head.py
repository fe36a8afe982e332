"""A refitted last layer, which scores an image in place of the prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fairray.config import Job
from fairray.data.groups import MISSING_NAME, Groups
from fairray.errors import UserError
from fairray.model.layers import Layer
from fairray.model.notes import class_logits
from fairray.model.usage import read_usage, scores_alike


@dataclass(frozen=True, eq=False)
class Probe:
    """A linear map of what is read from an image. With `classes`, each row of it is a kind of one class."""

    weights: Tensor
    bias: Tensor
    classes: Tensor | None = None
    # A plain number, since a traced graph's shapes may not hang on a tensor's values.
    class_count: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "class_count", 0 if self.classes is None else int(self.classes.max()) + 1)

    def __call__(self, read: Tensor) -> Tensor:
        return self.scores(read @ self.weights.T + self.bias)

    def scores(self, logits: Tensor) -> Tensor:
        """The classes' log-probabilities less their mean, or else the groups' probabilities."""
        if self.classes is None:
            return logits.softmax(dim=1)
        by_class = class_logits(logits, self.classes, self.class_count)
        return by_class - by_class.mean(dim=1, keepdim=True)

    def padded(self, before: int, after: int) -> "Probe":
        """For a longer input, of which it reads a part."""
        return replace(self, weights=torch.nn.functional.pad(self.weights, (before, after)))

    def stored(self) -> dict[str, Any]:
        return {name: part.tolist() for name, part in vars(self).items() if torch.is_tensor(part)}


@dataclass(frozen=True, eq=False)
class Head:
    """`weights` has a row for each class. Thresholds by group are `shifts`, by the groups of `attribute`.

    It reads an image's embedding, and then its `layers`. With `probes`, `weights` apply to their scores, side
    by side.
    """

    weights: Tensor
    bias: Tensor
    attribute: str | None = None
    shifts: dict[str, Tensor] = field(default_factory=dict)
    probes: Sequence[Probe] = ()
    layers: Sequence[Layer] = ()

    @classmethod
    def joined(cls, heads: Sequence["Head"]) -> "Head":
        """With the classes of one after those of another. One that kept no shifts has shifts of 0."""
        shifted = next((head for head in heads if head.attribute), heads[0])
        shifts = {
            name: torch.cat([head.shifts.get(name, torch.zeros_like(head.bias)) for head in heads])
            for name in shifted.shifts
        }
        probes = list(dict.fromkeys(probe for head in heads for probe in head.probes))
        weights = torch.cat([head._weights_over(probes) for head in heads])
        bias = torch.cat([head.bias for head in heads])
        return cls(weights, bias, shifted.attribute, shifts, probes, heads[0].layers)

    def _weights_over(self, probes: Sequence[Probe]) -> Tensor:
        """With zeros for the probes that only other heads have."""
        if not probes:
            return self.weights
        widths = {probe: probe.scores(probe.bias[None]).shape[1] for probe in probes}
        own = dict(
            zip(self.probes, self.weights.split([widths[of] for of in self.probes], dim=1), strict=True)
        )
        return torch.cat(
            [own.get(of, self.bias.new_zeros(len(self.bias), widths[of])) for of in probes], dim=1
        )

    def logits(self, read: Tensor, groups: Sequence[str | None] | None = None) -> Tensor:
        """A row whose group is None, or MISSING_NAME, is not shifted."""
        features = torch.cat([probe(read) for probe in self.probes], dim=1) if self.probes else read
        logits = features @ self.weights.T + self.bias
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
        stacked = {
            "layers": [layer.block for layer in self.layers],
            "centres": [layer.block for layer in self.layers if layer.is_central],
            "probes": [probe.stored() for probe in self.probes],
        }
        probes = stacked if self.probes else {}
        return {"head": {**by_group, "bias": self.bias.tolist(), "weights": self.weights.tolist(), **probes}}


def read_head(usage: Mapping[str, Any]) -> Head | None:
    if not (stored := usage.get("head")):
        return None
    weights, bias = (torch.tensor(stored[key], dtype=torch.float64) for key in ("weights", "bias"))
    shifts = {name: bias.new_tensor(shift) for name, shift in stored.get("shifts", {}).items()}
    probes = [
        Probe(
            bias.new_tensor(of["weights"]),
            bias.new_tensor(of["bias"]),
            torch.tensor(of["classes"]) if "classes" in of else None,
        )
        for of in stored.get("probes", ())
    ]
    layers = [Layer(block, block in stored.get("centres", ())) for block in stored.get("layers", ())]
    return Head(weights, bias, stored.get("attribute"), shifts, probes, layers)


def head_for(job: Job) -> Head | None:
    """The head that the job's model came with, in the order of the job's classes."""
    usage = read_usage(job.model)
    is_used = not job.learns and job.data.classes and scores_alike(usage, job.data)
    if not is_used or not (head := read_head(usage)):
        return None
    order = [usage["classes"].index(name) for name in job.data.classes]
    shifts = {name: shift[order] for name, shift in head.shifts.items()}
    return replace(head, weights=head.weights[order], bias=head.bias[order], shifts=shifts)
