import math

import pytest
import torch

from fairray.objective.losses import GroupDRO


def test_weights_grow_exponentially_with_a_groups_loss_and_skip_absent_groups():
    robust, losses, groups = (
        GroupDRO(3, step_size=0.5),
        torch.tensor([1.0, 2.0, 4.0]),
        torch.tensor([0, 2, 2]),
    )
    for step in (1, 2):
        first, last = math.exp(0.5 * step * 1), math.exp(0.5 * step * 3)
        assert robust(losses, groups).item() == pytest.approx((first + 3 * last) / (first + last))
