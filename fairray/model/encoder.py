"""The module that DDP trains: two towers, each a body and a projection, and a temperature."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

if TYPE_CHECKING:
    from fairray.model.bodies import Body


class Tower(nn.Module):
    """A frozen body is left out: the tower's inputs are then its cached features."""

    def __init__(self, body: "Body | None", projection: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.projection = projection

    def features(self, inputs: Tensor) -> Tensor:
        return inputs if self.body is None else self.body(inputs)

    def project(self, features: Tensor) -> Tensor:
        return nn.functional.normalize(self.projection(features), dim=-1)


class DualEncoder(nn.Module):
    def __init__(self, image: Tower, text: Tower, log_scale: nn.Parameter) -> None:
        super().__init__()
        self.image = image
        self.text = text
        self.log_scale = log_scale

    def train(self, mode: bool = True) -> "DualEncoder":
        super().train(mode)
        # Batch statistics would make the result depend on how the batch is shared among workers.
        for module in self.modules():
            if isinstance(module, _BatchNorm):
                module.eval()
        return self

    def copy_to(self, device: torch.device) -> "DualEncoder":
        """A copy to train, which leaves this one as the untouched model."""
        copied = copy.deepcopy(self).to(device)
        # A projection can be a transposed view of open_clip's, which fused optimizers do not expect.
        for parameter in copied.parameters():
            parameter.data = parameter.data.contiguous()
        return copied

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def load_trainable(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.trainable().items():
            parameter.data.copy_(weights[name])
