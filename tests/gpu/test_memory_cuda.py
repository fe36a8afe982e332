import gc
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import fairray
from fairray.training import memory
from fairray.training.embedding import Embedder
from fairray.training.inputs import Pixels, Tokens
from tests.support import predictions, train_briefly
from tests.training.preparation import prepared

pytestmark = pytest.mark.gpu
AUTO = ("cluster.device=cuda", "train.micro_batch_size=auto")
# In float32 its 240 rows need about 30 GB at once, and weights, gradients and AdamW 2.4 GB.
LARGE = ("model.name=ViT-B-16", "train.batch_size=240", "train.epochs=2", "train.learning_rate=1e-5")


@contextmanager
def leaving_free(size):
    """As a neighbour on the same GPU would."""
    gc.collect()
    torch.cuda.empty_cache()
    held = [torch.empty(max(torch.cuda.mem_get_info()[0] - size, 0), dtype=torch.uint8, device="cuda")]
    try:
        yield
    finally:
        held.clear()
        torch.cuda.empty_cache()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_auto_finishes_a_run_that_ran_out_of_memory(make_job, tmp_path, precision):
    job = make_job(*AUTO, *LARGE, f"train.precision={precision}")
    with leaving_free(8 * 10**9), pytest.raises(fairray.RunError, match="120 or auto"):
        train_briefly(fairray.override_job(job, ["train.micro_batch_size=null"]), tmp_path)
    with leaving_free(8 * 10**9):
        run = train_briefly(job, tmp_path)
    (line,) = (event for event in run.events() if "is auto" in event)
    assert run.finished and 8 <= int(line.partition("takes ")[2].split()[0]) < 240


def test_auto_leaves_the_result_of_a_run_that_fits(make_job, tmp_path):
    auto = train_briefly(make_job(*AUTO, "evaluation.select=last"), tmp_path / "auto")
    plain = train_briefly(make_job("cluster.device=cuda", "evaluation.select=last"), tmp_path / "plain")
    assert "takes all 61 rows" in auto.events()[0]
    np.testing.assert_allclose(predictions(auto).score, predictions(plain).score, atol=1e-4)


def test_trying_leaves_the_random_numbers_and_gives_the_memory_back(make_job):
    job, _, inputs, encoder = prepared(make_job(*AUTO, *LARGE))
    embedder = Embedder(job, encoder.copy_to(torch.device("cuda")), inputs)
    embedder.encoder.image.body.tower.patch_dropout = torch.nn.Dropout(0.5)
    # cuBLAS keeps a workspace from its first use.
    memory.Attempt(embedder, 1).run(1)
    with leaving_free(6 * 10**9):
        state, held = torch.cuda.get_rng_state(), torch.cuda.memory_allocated()
        memory.settle_micro_batch_size(embedder, job.train)
        assert torch.cuda.max_memory_allocated() < held + 10**8
    assert 1 < embedder.micro_batch_size < 240 and torch.cuda.get_rng_state().equal(state)


def test_a_gpu_runs_its_frozen_first_blocks_in_every_step(make_job):
    inputs = prepared(make_job("cluster.device=cuda", "model.train_image=1", "model.train_text=1"))[2]
    assert (type(inputs.images), type(inputs.texts)) == (Pixels, Tokens)


def test_init_sees_the_gpu(manifest, tmp_path):
    fairray.init_job(manifest, tmp_path / "job.yaml")
    drafted = (tmp_path / "job.yaml").read_text()
    assert torch.cuda.get_device_name(0) in drafted
    assert ("bfloat16" in drafted) == torch.cuda.is_bf16_supported(including_emulation=False)
