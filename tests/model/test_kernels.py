import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fairray.model.kernels import speed_up_training


@pytest.mark.parametrize("shape", [(0, 5), (1,), (3, 7)], ids=str)
@pytest.mark.parametrize("frozen", ["", "0.weight", "2.bias"])
def test_the_faster_product_has_torchs_gradients(shape, frozen):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(256, 300), nn.GELU(), nn.Linear(300, 256), nn.Linear(256, 256, False))
    if frozen:
        plain.get_parameter(frozen).requires_grad_(False)
    speed_up_training(fast := copy.deepcopy(plain))
    inputs, found = torch.randn(256, *shape).movedim(0, -1).requires_grad_(), []
    assert "OneDnn" in fast(torch.ones(2, 256)).grad_fn.name()
    for model in (plain, fast):
        outputs = checkpoint(model, inputs, use_reentrant=False)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        found.append([outputs, *torch.autograd.grad(outputs.square().sum(), [inputs, *weights])])
    torch.testing.assert_close(*found)
