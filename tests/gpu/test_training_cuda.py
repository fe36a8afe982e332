import numpy as np
import pytest
import torch

import fairray
from fairray.experiments.executor import Executor
from tests.support import FROZEN, predictions, train_briefly

pytestmark = pytest.mark.gpu
EVERY_TERM = (
    "fairness.score=decision",
    "fairness.given_label=true",
    "train.label_loss=3",
    "train.group_dro=0.1",
)


@pytest.mark.parametrize(
    "settings",
    [
        (),
        EVERY_TERM,
        (*FROZEN, "model.dropout=0.2"),
        ("model={name: ZOO/clip}",),
        ("model={name: ZOO/siglip}",),
    ],
)
def test_a_gpu_trains_to_the_cpus_result(make_job, zoo, tmp_path, settings, monkeypatch):
    settings = [each.replace("ZOO", str(zoo)) for each in settings]
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)
    runs = []
    for device in ("cpu", "cuda"):
        monkeypatch.setenv("FAIRRAY_CACHE", str(tmp_path / f"cache-{device}"))
        job = make_job(*settings, "evaluation.select=last", f"cluster.device={device}")
        runs.append(predictions(train_briefly(job, tmp_path / device)).score)
    np.testing.assert_allclose(*runs, atol=1e-3)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_learns_and_its_export_scores_alike_on_a_cpu(make_job, tmp_path, precision):
    job = make_job(
        "cluster.device=cuda", f"train.precision={precision}", "train.label_loss=3", "train.epochs=8"
    )
    run = fairray.train(job, tmp_path / "run", local=True)
    on_cpu = fairray.evaluate(run.path, make_job(), tmp_path / "cpu")
    assert run.metrics()["test"].auc > 0.85
    np.testing.assert_allclose(predictions(on_cpu).score, predictions(run).score, atol=1e-4)


def test_encoding_gives_its_gpu_memory_back(make_job):
    def encode(task, device):
        torch.empty(2**30, dtype=torch.uint8, device=device)

    before = torch.cuda.memory_reserved()
    Executor().on_workers(encode, [None], make_job("cluster.device=cuda"))
    assert torch.cuda.memory_reserved() <= before


def test_a_gpu_run_resumes(make_job, tmp_path):
    job = make_job("cluster.device=cuda", "evaluation.select=last")

    def interrupt(epoch):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_briefly(job, tmp_path / "cut", stop_after=interrupt)
    resumed, whole = (predictions(train_briefly(job, tmp_path / name)).score for name in ("cut", "whole"))
    np.testing.assert_allclose(resumed, whole, atol=1e-4)


def test_a_ray_worker_trains_a_full_clip_on_its_gpu(make_job, tmp_path):
    pytest.importorskip("ray")
    job = make_job(
        *("model.name=ViT-B-16-quickgelu", "cluster.device=cuda", "train.precision=bfloat16"),
        *("train.learning_rate=1e-5", "train.epochs=2", "evaluation.select=last"),
    )
    on_ray, here = fairray.train(job, tmp_path / "ray"), train_briefly(job, tmp_path / "here")
    np.testing.assert_allclose(predictions(on_ray).score, predictions(here).score, atol=0.02)
    assert np.abs(predictions(on_ray).score - predictions(on_ray).initial_score).max() > 0.02
