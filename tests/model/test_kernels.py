import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import SiglipVisionConfig
from transformers.models.siglip.modeling_siglip import SiglipMultiheadAttentionPoolingHead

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


@pytest.mark.parametrize("images", [1, 5])
def test_the_shorter_pooling_has_the_features_and_gradients_of_transformers(images):
    torch.manual_seed(0)
    config = SiglipVisionConfig(hidden_size=24, num_attention_heads=3, intermediate_size=16)
    plain = SiglipMultiheadAttentionPoolingHead(config).double()
    nn.init.normal_(plain.attention.in_proj_bias)
    speed_up_training(fast := copy.deepcopy(plain))
    assert "forward" in vars(fast.attention)
    tokens, found = torch.randn(images, 7, 24).double().requires_grad_(), []
    for pooling in (plain, fast):
        features, weights = pooling(tokens), pooling.parameters()
        found.append([features, *torch.autograd.grad(features.square().sum(), [tokens, *weights])])
    torch.testing.assert_close(*found)
