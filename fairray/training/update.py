"""From a loss to new weights: loss scaling, clipping and the optimizer's step, with no wait for a GPU."""

import torch
from torch import Tensor, nn

GROWTH_STEPS = 2000


class LossScale:
    """Lifts float16 gradients clear of underflow. It halves on overflow, and doubles after a quiet stretch.

    torch's GradScaler follows the same rule, but takes passes of its own over the gradients.
    """

    def __init__(self) -> None:
        # The scale and the steps since it changed, as a tensor that a checkpoint can write into.
        self.state = torch.tensor([2.0**12, 0.0])

    @property
    def value(self) -> float:
        return self.state[0].item()

    def update(self, overflowed: bool) -> None:
        self.state[1] += 1
        if overflowed or self.state[1] == GROWTH_STEPS:
            self.state[0] *= 0.5 if overflowed else 2
            self.state[1] = 0


def gradient_norm(optimizer: torch.optim.Optimizer) -> Tensor:
    gradients = [weight.grad for group in optimizer.param_groups for weight in group["params"]]
    return nn.utils.get_total_norm([gradient for gradient in gradients if gradient is not None])


def step_if(is_finite: Tensor, optimizer: torch.optim.Optimizer, divisor: Tensor) -> None:
    """The fused kernel divides the gradients and decides whether to step, as it does for a GradScaler."""
    vars(optimizer).update(grad_scale=divisor.float(), found_inf=(~is_finite).float())
    optimizer.step()
