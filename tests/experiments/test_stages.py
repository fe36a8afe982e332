"""What each stage hands to the executor, and what runs share."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file

from fairray import RunFolder, UserError, override_job
from fairray.config.schema import CONTROL
from fairray.experiments.executor import Executor
from fairray.experiments.folds import folds_of
from fairray.experiments.run import perform, perform_all
from fairray.experiments.study import Study, arms_of
from fairray.experiments.workspace import Run, Workspace
from tests.support import FROZEN, predictions, train_briefly

REFIT = ("fairness={attributes: clinic, method: refit, lambda: 1, epsilon: 1}", "train.epochs=1")


class Counting(Executor):
    def __init__(self, workers=1):
        self.tasks, self.workers = Counter(), workers

    def worker_count(self, job):
        return self.workers

    def on_workers(self, work, tasks, job):
        self.tasks[work.__name__] += len(tasks)
        return super().on_workers(work, tasks, job)

    on_cores = on_workers

    def on_group(self, work, task, job, folder):
        return self.on_workers(work, [task], job)[0]


def judged_runs(job, path):
    workspace = Workspace(executor := Counting())
    folds = folds_of(job, workspace.dataset(job))
    study = Study(RunFolder(path), override_job(job, CONTROL), job, folds, arms_of(job))
    perform_all(runs := study.all_judged_runs(), workspace)
    executor.tasks.pop("fill", None)
    return runs, executor.tasks


def assert_each_is_as_if_alone(runs, path):
    for number, run in enumerate(runs):
        alone = train_briefly(run.job, path / str(number))
        pd.testing.assert_frame_equal(predictions(run.folder), predictions(alone), check_exact=True)


def test_frozen_arms_share_the_embeddings_of_all_folds_and_the_plain_head_of_each(make_job, tmp_path):
    arm = "{groups: {fairness.method: group_thresholds}}"
    job = make_job(*REFIT, "train.epochs=0", f"comparison={{seeds: 1, folds: 2, arms: {arm}}}")
    runs, tasks = judged_runs(job, tmp_path / "study")
    assert len(runs) == 6 and tasks == {
        "embed_rows": 1,
        "fit_probes": 2,
        "fit_plain_head": 2,
        "fit_fair_head": 4,
        "fit_familiarity": 2,
    }
    assert_each_is_as_if_alone(runs[3:], tmp_path)


@pytest.mark.parametrize(("in_training", "trainings"), [(0, 2), (1, 4)])
def test_arms_that_differ_only_in_their_heads_share_the_training(make_job, tmp_path, in_training, trainings):
    job = make_job(
        *FROZEN, *REFIT, f"fairness.training_lambda={in_training}", "comparison={seeds: 1, folds: 2}"
    )
    runs, tasks = judged_runs(job, tmp_path / "study")
    assert (tasks["train_towers"], tasks["fit_plain_head"]) == (trainings, trainings)
    assert all(len(run.folder.history()) == run.folder.summary().steps + 1 for run in runs)
    assert_each_is_as_if_alone(runs[2:], tmp_path)


@pytest.mark.parametrize("status", ["running", "finished"])
def test_arms_still_share_a_training_that_an_earlier_command_did(make_job, tmp_path, status):
    job = make_job(*FROZEN, *REFIT)
    train_briefly(job, tmp_path / "fair").update_summary(status=status)
    arms = {"fair": job, "plain": override_job(job, CONTROL)}
    runs = [
        Run(of, RunFolder(tmp_path / name), last_stage="score", tracked=False) for name, of in arms.items()
    ]
    perform_all(runs, Workspace(executor := Counting()))
    assert "train_towers" not in executor.tasks
    assert_each_is_as_if_alone(runs[1:], tmp_path)


def test_the_penalty_in_training_and_the_head_are_independent(make_job, tmp_path):
    def trained(name, *settings):
        run = train_briefly(make_job(*FROZEN, *REFIT, *settings), tmp_path / name)
        weights = load_file(next(run.checkpoint_folder.glob("epoch-*")))
        return np.concatenate([weight.flatten() for weight in weights.values()]), run

    decisions = ("fairness.score=decision", "fairness.given_label=true")
    in_training, _ = trained("training", "fairness.method=training", "fairness.lambda=5", *decisions)
    both, fair = trained("both", "fairness.training_lambda=5")
    plain_head, plain = trained("plain head", "fairness.training_lambda=5", "fairness.lambda=0")
    head_alone, _ = trained("head")
    assert (both == in_training).all() and (both == plain_head).all() and (both != head_alone).any()
    assert (fair.summary().refit.strength, plain.summary().refit.strength) == (1, 0)
    assert override_job(fair.job(), CONTROL).fairness.strength_in_training == 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [("train.epochs=0", "needs towers that train"), ("fairness.method=training", "remove")],
)
def test_a_training_lambda_that_would_do_nothing_is_refused(make_job, setting, message):
    with pytest.raises(UserError, match=message):
        make_job(*REFIT, "fairness.training_lambda=1", setting)


def test_workers_share_out_encoding_and_embedding_to_one_workers_scores(make_job, tmp_path, monkeypatch):
    job = make_job(*REFIT, "model.train_image=1", "model.train_text=none")
    alone = train_briefly(job, tmp_path / "alone")
    monkeypatch.setenv("FAIRRAY_CACHE", str(tmp_path / "cache"))
    run = Run(job, RunFolder(tmp_path / "two"), last_stage="score", tracked=False)
    perform(run, Workspace(executor := Counting(workers=2)))
    # Pixels, hidden states and frozen features in two parts, and the few texts in one. The trained model
    # embeds in two parts, and the untouched one from its cached features.
    assert (executor.tasks["fill"], executor.tasks["embed_rows"]) == (7, 3)
    pd.testing.assert_frame_equal(predictions(run.folder), predictions(alone), atol=1e-4)


def test_a_finished_training_starts_no_worker_again(make_job, tmp_path):
    train_briefly(make_job(*FROZEN, "evaluation.test=false"), tmp_path)
    run = Run(make_job(*FROZEN), RunFolder(tmp_path), last_stage="score", tracked=False)
    assert "test" in perform(run, Workspace(executor := Counting())).metrics()
    assert set(executor.tasks) == {"embed_rows", "fit_familiarity"}
