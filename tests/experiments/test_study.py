import json
import shutil

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import equalized_odds_difference
from PIL import Image
from sklearn.metrics import roc_auc_score

import fairray
from fairray import RunFolder, UserError
from fairray.data.demo import write_simulated_data
from fairray.experiments.run import perform_all
from fairray.experiments.search.conduct import run_search
from fairray.experiments.search.proposals import propose
from fairray.experiments.search.space import resolve_search
from fairray.experiments.search.trials import Search
from fairray.experiments.workspace import Workspace
from tests.support import FROZEN, edited_manifest, predictions, train_briefly

LEARNS = (*FROZEN, "train.label_loss=3", "train.learning_rate=2e-2", "train.epochs=2", "fairness.lambda=0.1")
STUDY = (*LEARNS, "comparison.seeds=2", "data.site=sex")


@pytest.fixture(scope="module")
def studied(make_job, tmp_path_factory):
    folder = RunFolder(tmp_path_factory.mktemp("folds") / "study")
    return folder, fairray.study(make_job(*STUDY), folder.path, folds=2, local=True)


def pooled(folder, arm, seed):
    runs = [folder.child(f"{arm}/seed-{seed}-fold-{fold}") for fold in (1, 2)]
    rows = [predictions(run).assign(threshold=run.summary().threshold, fold=str(run)) for run in runs]
    return pd.concat(rows).query("split == 'test'")


def test_each_seed_tests_every_row_once_and_the_gap_is_that_of_the_pooled_decisions(studied):
    folder, result = studied
    for arm, seed in (("control", 0), ("candidate", 1)):
        rows = pooled(folder, arm, seed)
        assert sorted(rows.row) == list(range(400))
        gap = equalized_odds_difference(
            rows.label == "yes", rows.score > rows.threshold, sensitive_features=rows.clinic
        )
        assert getattr(result, arm).gap_by_seed[seed] == pytest.approx(gap)
    assert (result.folds, result.count, result.seeds) == (2, 400, [0, 1])
    assert sum(site.count for site in result.sites.values()) == 400
    page = folder.report_file.read_text()
    assert "these fitted models, on this population" in page and "Within each site" in page


def test_it_ends_with_a_model_of_all_rows_and_one_record_holds_its_runs(studied):
    folder, result = studied
    assert result.model == str(folder.path / "final/candidate/model")
    assert "300 rows trained it, and 100 others" in result.model_rows
    assert fairray.load_model(result.model).threshold == folder.child("final/candidate").summary().threshold
    runs = fairray.list_runs()
    assert (runs.parent == runs.id[runs.folder == str(folder)].item()).sum() == 10


def test_it_resumes_without_repeating_a_run_and_compare_gives_its_verdict(studied, make_job, tmp_path):
    folder = RunFolder(shutil.copytree(studied[0].path, tmp_path / "study"))
    shutil.rmtree(folder.path / "candidate/seed-1-fold-2")
    kept = {run: run.summary() for run in folder.children()}
    control, candidate = folder.path / "control", folder.path / "candidate"
    with pytest.raises(UserError, match="have 2 and 1 folds"):
        fairray.compare(control, candidate)
    again = fairray.study(make_job(*STUDY, "comparison.folds=2"), folder.path, local=True)
    assert {run: run.summary() for run in kept} == kept
    assert again.change == studied[1].change == fairray.compare(control, candidate, out=tmp_path / "c").change


def test_a_runs_metrics_are_given_within_each_site(studied):
    run = studied[0].child("final/candidate")
    rows = predictions(run).query("sex == 'male'")
    assert run.metrics()["validation"].sites["male"].auc == pytest.approx(
        roc_auc_score(rows.label, rows.score)
    )
    assert "Within sites it is" in run.report_file.read_text()


def test_shuffling_a_folds_test_labels_changes_nothing_that_was_chosen_for_it(studied, manifest, tmp_path):
    run = studied[0].child("candidate/seed-0-fold-1")
    before = predictions(run)
    tested = before.row[before.split == "test"]

    def shuffle(rows):
        rows.loc[tested, "disease"] = np.random.default_rng(0).permutation(rows.disease[tested])
        return rows

    job = fairray.override_job(run.job(), [edited_manifest(manifest, tmp_path / "rows.csv", shuffle)])
    again = train_briefly(job, tmp_path / "run")
    assert (predictions(again).label != before.label).sum() > 50
    assert predictions(again).score.equals(before.score)
    for key in ("selected_epoch", "threshold"):
        assert getattr(again.summary(), key) == getattr(run.summary(), key)


def test_each_site_is_left_out_in_turn_and_a_shut_test_split_stays_shut(make_job, manifest, tmp_path_factory):
    def meaningless_for_men(rows):
        return rows.assign(disease=rows.disease.where(rows.sex == "female", rows.disease[::-1].to_numpy()))

    table = edited_manifest(manifest, tmp_path_factory.mktemp("sites") / "rows.csv", meaningless_for_men)
    job = make_job(
        *LEARNS, table, f"data.images={manifest.parent}", "comparison.seeds=1", "evaluation.test=false"
    )
    tmp_path = tmp_path_factory.mktemp("study")
    result = fairray.study(job, tmp_path, folds_by="sex", local=True)
    rows = pooled(RunFolder(tmp_path), "candidate", 0)
    assert rows.groupby("fold").sex.unique().map(list).tolist() == [["female"], ["male"]]
    assert result.count == len(rows) == 320 and "test split stayed shut" in " ".join(result.caveats)
    assert all(run.summary().data["rows"] == 320 for run in RunFolder(tmp_path).children())
    assert result.reason.startswith(result.failure) and 'At site "male" the model' in result.failure
    assert "fails at a site that it never saw" in RunFolder(tmp_path).report_file.read_text()


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """Another site's scans, and a table of them in which the labels mean nothing."""
    manifest = write_simulated_data(tmp_path_factory.mktemp("elsewhere"), patients=100, seed=7)
    images = f"data.images={manifest.parent}"
    meaningless = edited_manifest(
        manifest,
        manifest.with_name("other.csv"),
        lambda rows: rows.assign(disease=rows.disease[::-1].to_numpy()),
    )
    return (f"data.manifest={manifest}", images), (meaningless, images)


def test_both_arms_are_judged_at_another_site_each_with_its_own_lambda_and_threshold(
    studied, elsewhere, make_job, tmp_path
):
    job, finals = (
        make_job(*elsewhere[0]),
        [studied[0].child(f"final/{arm}") for arm in ("control", "candidate")],
    )
    there = fairray.evaluate(studied[0].path, job, tmp_path / "both", all_rows=True).comparison()
    assert (there.count, there.claim, there.failure) == (200, "models", None)
    assert there.control.thresholds + there.candidate.thresholds == [
        run.summary().threshold for run in finals
    ]
    apart = [fairray.evaluate(run.path, job, tmp_path / run.path.name, all_rows=True) for run in finals]
    assert [run.job().fairness.lambda_ for run in apart] == [0, 0.1]
    assert fairray.compare(*(run.path for run in apart), out=tmp_path / "c").change == there.change
    second = fairray.train(
        fairray.override_job(finals[1].job(), ["train.seed=1"]), tmp_path / "1", local=True
    )
    seeds = [apart[1].path, fairray.evaluate(second.path, job, tmp_path / "second", all_rows=True).path]
    with pytest.raises(UserError, match="train both with the same seeds"):
        fairray.compare(apart[0].path, seeds)


def test_a_model_that_fails_elsewhere_opens_with_that_beside_its_own_result(
    studied, elsewhere, job_file, command
):
    final, settings = (
        studied[0].child("final/candidate"),
        [word for each in elsewhere[1] for word in ("--set", each)],
    )
    own = f"against {100 * final.metrics()['validation'].auc:.1f} on its own validation split"
    printed = command("evaluate", final, job_file, "--all-rows", "--out", "one", *settings)
    assert "not clearly better than guessing" in (first := printed.strip().splitlines()[0]) and own in first
    page = RunFolder(final.path.cwd() / "one").report_file.read_text()
    assert "The model fails on this data" in page and own in page and "no larger than chance" not in page
    both = json.loads(command("evaluate", studied[0], job_file, "--all-rows", "--json", *settings))
    assert both["reason"].startswith(both["failure"]) and own in both["failure"]


def test_resized_and_compressed_copies_of_training_images_are_refused(studied, make_job, manifest, tmp_path):
    def copied(rows):
        for row, name in rows.image[:20].items():
            with Image.open(manifest.parent / name) as image:
                image.resize((96, 96)).save(tmp_path / f"{row}.jpg", quality=90)
        return rows[:20].assign(image=[f"{row}.jpg" for row in range(20)])

    job = make_job(edited_manifest(manifest, tmp_path / "rows.csv", copied), f"data.images={tmp_path}")
    with pytest.raises(
        UserError, match=r"trained or selected on \d+ .* or on copies of them, such as \d+\.jpg"
    ):
        fairray.evaluate(studied[1].model, job, tmp_path / "run", all_rows=True)


@pytest.mark.slow
def test_a_search_goes_on_inside_each_fold_and_judges_its_trials_by_folds_of_the_rest(make_job, tmp_path):
    workspace = Workspace()

    def run_trials(search):
        while len(search.trials()) < search.settings.trials:
            trial = search.add(propose(search))
            perform_all(search.runs_of(trial), workspace)
            search.pool(trial)

    settings = (
        "search={algorithm: grid, metric: auc, folds: 2, space: {train.learning_rate: [2e-2]}}",
        "train.learning_rate=1e-7",
    )
    job = resolve_search(make_job(*LEARNS, *settings, "comparison={seeds: 1, folds: 2, margin: 0.3}"))
    result = run_search(Search(job, folder := RunFolder(tmp_path)), workspace, run_trials)
    assert (result.winner, folder.summary().fold_winners) == (1, {"fold-1": 1, "fold-2": 1})
    assert result.comparison.count == 400 and "a search of its own" in folder.report_file.read_text()
    judged = predictions(folder.child("candidate/seed-0-fold-1")).query("split == 'test'")
    inside = [folder.child(name) for name in ("trials/fold-1-001", "trials/fold-1-001-2")]
    searched = pd.concat(map(predictions, inside)).query("split == 'test'")
    assert sorted([*judged.row, *searched.row]) == list(range(400))
    assert all(run.summary().data["rows"] == len(searched) for run in inside)

    best = fairray.load_job(folder.best_job_file)
    assert best.train.learning_rate == 2e-2 and best.comparison.folds is None
    assert "test" not in set(predictions(train_briefly(best, tmp_path / "best")).split)
