import threading

import numpy as np
import pandas as pd
import pytest
import torch

from fairray import RunError, UserError, override_job
from fairray.training.batches import Batches, parallel_reader, read_ahead
from fairray.training.device import PARTS, Speedometer, Stopwatch
from fairray.training.embedding import Embedder
from fairray.training.loop import create_optimizer
from fairray.training.objective import Objective
from tests.support import predictions, train_briefly
from tests.training.preparation import prepared, set_loss_scale, started

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def tiny(make_job):
    return prepared(make_job("train.epochs=1", "train.warmup_fraction=0", "fairness.lambda=3"))


def test_steps_can_be_read_after_later_ones_are_done(tiny):
    """As on a GPU. The report at an epoch's end still has that step's own time."""
    steps = list(started(override_job(tiny[0], ["train.epochs=2"]), *tiny[1:])[1])
    reported = {step.number for step in steps if "samples_per_second" in step.metrics}
    assert reported >= {len(steps) // 2, len(steps)}


def test_a_step_is_torchs_clipping_then_adamw(tiny):
    job, dataset, inputs, encoder = tiny
    objective, steps = started(*tiny)
    metrics = next(steps).metrics

    encoder, batches = encoder.copy_to(CPU), Batches(job, dataset, inputs)
    optimizer = create_optimizer(encoder, job.train)
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"]
    Objective(job, Embedder(job, encoder, inputs), 2)(batches.at(0)).total.backward()
    norm = torch.nn.utils.clip_grad_norm_(encoder.parameters(), job.train.max_gradient_norm)
    optimizer.step()
    assert metrics["gradient_norm"] == pytest.approx(norm.item()) and norm > 2 * job.train.max_gradient_norm
    assert metrics["loss"] == pytest.approx(metrics["contrastive"] + 3 * metrics["penalty"])
    torch.testing.assert_close(objective.embedder.encoder.trainable(), encoder.trainable())


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_keeps_float32_weights_and_nearly_the_gradient(tiny, precision):
    objective, steps = started(override_job(tiny[0], [f"train.precision={precision}"]), *tiny[1:])
    set_loss_scale(objective, 64)
    found, exact = (next(each).metrics["gradient_norm"] for each in (steps, started(*tiny)[1]))
    assert found == pytest.approx(exact, rel=0.05) and found != exact
    assert {weight.dtype for weight in objective.parameters()} == {torch.float32}


def test_half_precision_serves_each_epochs_validation_but_not_the_final_scores(tiny):
    job, _, inputs, encoder = tiny
    half = Embedder(override_job(job, ["train.precision=bfloat16"]), encoder, inputs)
    rows = np.arange(40), inputs.text_ids[:40]
    exact = Embedder(job, encoder, inputs).embed_rows(*rows, rough=True).images
    assert half.embed_rows(*rows).images.equal(exact)
    assert 1e-5 < (half.embed_rows(*rows, rough=True).images - exact).abs().max() < 0.02


def test_an_overflow_in_float16_skips_the_step_and_halves_the_scale(tiny):
    objective, steps = started(override_job(tiny[0], ["train.precision=float16"]), *tiny[1:])
    set_loss_scale(objective, 2.0**40)
    first, second = next(steps).metrics, next(steps).metrics
    assert (first["skipped"], first["loss_scale"], second["loss_scale"]) == (1, 2**40, 2**39)
    assert "gradient_norm" not in first
    torch.testing.assert_close(objective.embedder.encoder.trainable(), tiny[3].trainable(), rtol=0, atol=0)


def test_a_float16_run_resumes_with_its_loss_scale(make_job, tmp_path, monkeypatch):
    monkeypatch.setattr("fairray.training.objective.GROWTH_STEPS", 3)
    job = make_job(
        "train.precision=float16", "train.micro_batch_size=40", "train.epochs=2", "evaluation.select=last"
    )

    def interrupt(epoch):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_briefly(job, tmp_path / "cut", stop_after=interrupt)
    runs = [train_briefly(job, tmp_path / name) for name in ("cut", "whole")]
    cut, whole = ([of.metrics["loss_scale"] for of in run.history() if of.kind == "step"] for run in runs)
    assert cut == whole and whole[4] != whole[0]
    pd.testing.assert_frame_equal(*map(predictions, runs), check_exact=True)


def test_out_of_memory_names_a_setting_with_which_the_run_goes_on(make_job, tmp_path):
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(RunError, match=r"set train\.micro_batch_size: 30 or auto, or"),
    ):
        patch.setattr(Objective, "forward", lambda *_: torch.empty(2**58))
        train_briefly(make_job("train.epochs=1"), tmp_path)
    assert train_briefly(make_job("train.epochs=1", "train.micro_batch_size=30"), tmp_path).finished


def test_an_epochs_last_step_reports_speed_and_memory(tiny):
    metrics = list(started(*tiny)[1])[-1].metrics
    shares = [metrics[f"{part}_share"] for part in PARTS]
    assert min(shares) > 0 and sum(shares) == pytest.approx(1)
    assert metrics["samples_per_second"] > 0 and 0.1 < metrics["peak_memory_gb"] < 1000


def test_speed_is_averaged_over_a_second_of_steps_and_leaves_out_the_time_between_them(monkeypatch):
    times, stopwatch = iter([0, 0.1, 0.6, 50, 50.1, 50.6]), Stopwatch(CPU)
    speedometer, reports = Speedometer(stopwatch), []
    with monkeypatch.context() as patch:
        patch.setattr("time.perf_counter", lambda: next(times))
        for _ in range(2):
            for part in (None, "data", "towers"):
                stopwatch.lap(part)
            reports.append(speedometer.after_step(30, due=False))
    assert reports[0] == {}
    assert (reports[1]["samples_per_second"], reports[1]["data_share"]) == pytest.approx((50, 1 / 6))


def test_the_next_batch_is_read_before_it_is_asked_for():
    was_read = [threading.Event() for _ in range(3)]
    keys = read_ahead(lambda key: was_read[key].set() or key, range(3))
    assert next(keys) == 0 and was_read[1].wait(60) and not was_read[2].is_set()
    assert list(keys) == [1, 2]


def test_threads_read_rows_in_order_and_pass_errors_on():
    def source(rows):
        if 99 in rows:
            raise UserError("row 99 is damaged")
        return rows

    with parallel_reader(source, CPU) as read:
        assert read(np.arange(70)[::-1].copy()).tolist() == list(range(69, -1, -1))
        with pytest.raises(UserError, match="row 99"):
            read(np.arange(100))
