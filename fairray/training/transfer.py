"""Copies between the host and a GPU that make neither wait for the other."""

import numpy as np
import torch
from torch import Tensor


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A copy from ordinary memory would first wait for all the work that the GPU has queued."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor


class HostCopy:
    """Starts to copy a tensor. `wait` then waits for that alone, and not for work queued since."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.detach().to("cpu", non_blocking=True)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> np.ndarray:
        if self._done:
            self._done.synchronize()
        return self._copy.numpy().astype(np.float64)
