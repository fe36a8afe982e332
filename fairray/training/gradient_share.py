"""How much of a step's gradient comes from the penalty."""

from collections import defaultdict

import torch
from torch import Tensor

from fairray.model.encoder import DualEncoder
from fairray.training.embedding import Embeddings


class GradientShare:
    """Measured at the embeddings of the towers that train, where it takes no second backward pass."""

    def __init__(self, encoder: DualEncoder) -> None:
        image, text = (
            any(weight.requires_grad for weight in tower.parameters())
            for tower in (encoder.image, encoder.text)
        )
        self._trained = (image, text, text)
        self._norms: dict[str, list[Tensor]] = defaultdict(list)

    def watch(self, term: str, embeddings: Embeddings) -> Embeddings:
        """The same values, which note the gradient that `term` sends back through them."""
        views, norms = Embeddings(*(part.view_as(part) for part in embeddings)), self._norms[term]
        for view, trained in zip(views, self._trained, strict=True):
            if trained and view.requires_grad:
                view.register_hook(lambda gradient: norms.append(gradient.norm()))
        return views

    def measured(self) -> dict[str, Tensor]:
        """After the backward pass; empty if the penalty had no part in it."""
        if not self._norms["penalty"]:
            return {}
        penalty, rest = (torch.stack(self._norms[term]).norm() for term in ("penalty", "rest"))
        return {"penalty_gradient_share": penalty / (penalty + rest)}
