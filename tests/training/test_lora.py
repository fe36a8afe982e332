import numpy as np
import pytest
import torch

import fairray
from fairray.model.trainable import add_adapters
from fairray.storage.checkpoints import CheckpointStore
from fairray.training.checkpoints import Checkpoints
from tests.support import predictions
from tests.training.gradients import step_gradients
from tests.training.preparation import prepared

LORA = ("model.train_image=lora", "model.train_text=lora", "model.lora_rank=2")


def test_each_adapter_gets_the_gradient_of_the_weight_that_it_adapts(make_job):
    """With W + B A and B at zero, the gradient of B is that of W times A transposed."""
    case = prepared(make_job(*LORA))
    found, whole, weights = step_gradients(*case), step_gradients(*prepared(make_job())), case[3].trainable()
    adapters = [name for name in found if "lora_B" in name]
    # Query, key and value together, attention's output and the two maps of the MLP, in four blocks.
    assert len(adapters) == 16 and len(found) == 2 * 16 + 3
    for name in adapters:
        layer = name.partition(".lora_B")[0].replace(".base_layer", "")
        adapted = f"{layer}.in_proj_weight" if layer.endswith("attn") else f"{layer}.weight"
        expected = whole[adapted] @ weights[name.replace("lora_B", "lora_A")].double().T
        assert expected.norm() > 1e-6
        torch.testing.assert_close(found[name], expected)


def test_the_exported_model_has_the_adapters_merged_in(make_job, tmp_path):
    run = fairray.train(
        make_job(*LORA, "train.epochs=1", "train.learning_rate=0.02"), tmp_path / "run", local=True
    )
    again = fairray.evaluate(run.path, make_job(), tmp_path / "again")
    np.testing.assert_allclose(predictions(again).score, predictions(run).score, atol=1e-5)
    trained = Checkpoints(CheckpointStore(run.checkpoint_folder, 1)).load_epoch(1)
    adapters = [weight for name, weight in trained.items() if "lora_B" in name]
    assert min(weight.abs().max() for weight in adapters) > 0.01


def test_a_tower_without_linear_layers_is_refused():
    with pytest.raises(fairray.UserError, match="no linear layer"):
        add_adapters(torch.nn.Conv2d(3, 3, 1), 2, "model.train_image")
