"""Joins a value and gradient computed on the host to torch's graph."""

from typing import Any

import numpy as np
import torch

from fairray.objective.problem import Floats


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: torch.Tensor, value: float, gradient: Floats) -> torch.Tensor:
        # Half precision would round small gradients to zero before a loss scale could lift them.
        dtype = torch.promote_types(scores.dtype, torch.float32)
        both = torch.from_numpy(np.append(gradient, value)).to(dtype)
        if scores.is_cuda:  # One pinned copy, which the host does not wait for.
            both = both.pin_memory().to(scores.device, non_blocking=True)
        both = both.to(scores.device)
        context.save_for_backward(both[:-1].view(scores.shape))
        return both[-1].clone()

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        if torch.is_grad_enabled():  # The saved gradient would pass for a constant.
            raise RuntimeError("fairray's distances have no second derivative; leave out create_graph=True")
        return upstream * context.saved_tensors[0], None, None


def with_gradient(scores: torch.Tensor, value: float, gradient: Floats) -> torch.Tensor:
    """`value` as a 0-d tensor on the device of `scores`, whose derivative in them is `gradient`."""
    return _KnownGradient.apply(scores, value, gradient)
