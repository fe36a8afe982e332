import numpy as np
import pytest

from fairray import RunFolder, UserError
from fairray.config import dump_job, override_job
from fairray.config.schema import CONTROL
from fairray.experiments.executor import Executor
from fairray.experiments.search.conduct import select
from fairray.experiments.search.proposals import propose
from fairray.experiments.search.ranking import Ranking, trial_rows
from fairray.experiments.search.space import resolve_search
from fairray.experiments.search.stopping import EarlyStopping
from fairray.experiments.search.trials import Search
from fairray.storage.files import write_json
from fairray.storage.migrations import job_with_defaults_of
from tests.support import FROZEN, edited_manifest, train_briefly

UNCONVERGED_REFIT = {"rows": 9, "ridge": 1, "strength": 1, "path": [{"strength": 1, "converged": False}]}
REFIT = ("fairness.method=refit", "fairness.lambda=2", "fairness.epsilon=1")


def audit(eodds, auc=0.8, worst_auc=0.75, balanced_accuracy=0.7, collapsed=False):
    overall = {"auc": auc, "balanced_accuracy": balanced_accuracy, "collapsed": collapsed}
    overall |= {"count": 100, "subjects": 100, "threshold": 0.5, "classes": ["no", "yes"], "resamples": 0}
    clinic = {"eodds": eodds, "worst_auc": worst_auc, "missing": 0, "groups": {}}
    return overall | {"attributes": {"clinic": clinic}}


def finish(trial, metrics, status="finished", **summary):
    trial.folder.update_summary(status=status, **summary)
    write_json(trial.folder.metrics_file, {"validation": metrics})


@pytest.fixture
def new_search(make_job, tmp_path_factory):
    return lambda *settings: Search(
        resolve_search(make_job("search.folds=1", *settings)), RunFolder(tmp_path_factory.mktemp("search"))
    )


def proposals(search):
    """Plays a search in which the gap is smallest at lambda 3."""
    for _ in range(search.settings.trials):
        trial = search.add(propose(search))
        finish(trial, audit(0.1 + 0.05 * abs(np.log((trial.settings.get("fairness.lambda") or 1e-3) / 3))))
    return [trial.settings for trial in search.trials()]


@pytest.mark.parametrize("algorithm", ["optuna", "random"])
def test_the_same_seed_proposes_the_same_trials_after_a_control(new_search, algorithm):
    first, again, other = (
        proposals(new_search(f"search.algorithm={algorithm}", f"search.seed={seed}")) for seed in (0, 0, 1)
    )
    assert first == again != other and len(first) == 12
    assert first[0] == {"fairness.lambda": 0, "fairness.training_lambda": 0}
    assert all(
        0.1 <= trial["fairness.lambda"] <= 100 and 1e-3 <= trial["fairness.epsilon"] <= 1
        for trial in first[1:]
    )


def test_a_refit_is_searched_around_the_recipe_from_the_jobs_own_settings_on(new_search):
    own, *others = proposals(new_search(*REFIT))[1:]
    assert own == {"fairness.lambda": 2, "fairness.epsilon": 1}
    for key in own:
        opening = [trial[key] for trial in others[:5]]
        assert 0.1 <= min(opening) < 0.26 and 3.9 < max(opening) <= 10


@pytest.mark.parametrize("values", ["[3, 4]", "{uniform: [3, 4]}"])
def test_the_jobs_own_settings_are_not_tried_outside_the_space(new_search, values):
    search = new_search(*REFIT, f"search.space={{fairness.lambda: {values}}}")
    assert all(3 <= trial["fairness.lambda"] <= 4 for trial in proposals(search)[1:])


def test_a_search_that_was_begun_keeps_its_ranges(new_search, make_job):
    begun = new_search(*REFIT, "search.space={fairness.lambda: {log_uniform: [0.1, 100]}}")
    begun.folder.update_summary(kind="search")
    begun.folder.job_file.write_text(dump_job(begun.job))
    assert resolve_search(job_with_defaults_of(begun.folder.path, make_job(*REFIT))) == begun.job


def test_optuna_closes_in_on_the_best_lambda(new_search):
    # The job's own lambda is outside the space, so all six opening trials are spread over it.
    search = new_search("search.trials=25", "fairness.lambda=200")
    errors = [abs(np.log(trial["fairness.lambda"] / 3)) for trial in proposals(search)[1:]]
    assert np.median(errors[12:]) < np.median(errors[:6]) / 2


def test_any_key_can_be_searched_with_its_own_type(new_search):
    space = (
        "{train.epochs: {uniform: [2, 9]}, fairness.given_label: [yes, no], data.prompts.yes: [[a, b], c]}"
    )
    for settings in proposals(new_search(f"search.space={space}"))[1:]:
        assert settings["train.epochs"] in range(2, 10) and isinstance(settings["fairness.given_label"], bool)
        assert settings["data.prompts.yes"] in (["a", "b"], ["c"])


def test_a_grid_tries_every_combination_once(new_search):
    search = new_search(
        "search.algorithm=grid", "search.space={fairness.lambda: [1, 2], train.epochs: [3, 4, 5]}"
    )
    assert [tuple(trial.values()) for trial in proposals(search)[1:]] == [
        (a, b) for a in (1, 2) for b in (3, 4, 5)
    ]


@pytest.mark.parametrize(
    ("metrics", "state", "outcome"),
    [
        (audit(0.05, auc=0.77), {}, "its AUC fell by 3.0"),
        (audit(0.05, worst_auc=0.72), {}, "its worst group's AUC fell by 3.0"),
        (audit(0.05, balanced_accuracy=0.6), {}, "its balanced accuracy fell by 10.0"),
        (audit(0.05, worst_auc=None), {}, "its worst group's AUC cannot be estimated"),
        (audit(0.0, collapsed=True), {}, "collapsed"),
        (audit(None), {}, "its error-rate gap cannot be estimated"),
        (audit(0.05), {"unconverged_steps": 1}, "the distance did not converge"),
        (audit(0.05), {"refit": UNCONVERGED_REFIT}, "the distance did not converge"),
        (audit(0.05), {"status": "stopped"}, "stopped early"),
        (audit(0.3), {}, "its error-rate gap is no better than the control's"),
    ],
)
def test_a_trial_that_only_looks_fair_cannot_win(new_search, metrics, state, outcome):
    search = new_search()
    finish(search.add({"fairness.lambda": 0}), audit(0.3))
    finish(search.add({"fairness.lambda": 1}), metrics, **state)
    assert trial_rows(search)[1].outcome == outcome and Ranking(search.job).winner(search.trials()) is None


@pytest.mark.parametrize(("metric", "winner"), [("null", 2), ("worst_auc", 1)])
def test_the_winner_has_the_smallest_gap_or_the_best_named_metric(new_search, metric, winner):
    search = new_search(f"search.metric={metric}")
    for metrics in (audit(0.3), audit(0.2, worst_auc=0.78), audit(0.1, auc=0.785), audit(0.15)):
        finish(search.add({"fairness.lambda": 1}), metrics)
    assert Ranking(search.job).winner(search.trials()).number == winner


def test_shuffled_test_labels_change_no_proposal_and_no_winner(new_search, make_job, manifest, tmp_path):
    from fairray.data.manifest import load_dataset

    test_rows = load_dataset(make_job()).rows_of("test")

    def shuffle(rows):
        rows.loc[test_rows, "disease"] = np.random.default_rng(0).permutation(rows.disease[test_rows])
        return rows

    def search(*settings):
        search = new_search(
            *FROZEN, "train.label_loss=3", "train.learning_rate=2e-2", "search.trials=9", *settings
        )
        for _ in range(9):
            trial = search.add(propose(search))
            train_briefly(override_job(search.job_of(trial), ["evaluation.test=false"]), trial.folder.path)
        select(search)
        return [row.replace(seconds=0) for row in trial_rows(search, search.folder.summary().winner)]

    assert search() == search(edited_manifest(manifest, tmp_path / "rows.csv", shuffle))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["search.space={fairness.lamda: [1]}"], "did you mean lambda"),
        (["search.space={fairness.lambda: {log_uniform: [0, 1]}}"], "starts above 0"),
        (["search.space={fairness.epsilon: {uniform: [0, 1]}}"], "cannot take 0"),
        (["search.space={fairness.lambda: {uniform: [2, 1]}}"], "lower end first"),
        (["search.space={fairness.score: [pair, pear]}"], "cannot take 'pear'"),
        (["search.space={data.split_seed: [1, 2]}"], "cannot be searched"),
        (["search.space={fairness.lambda: {uniform: [1, 2]}}", "search.algorithm=grid"], "a grid needs"),
        (["cluster.workers=60", "search.trials=2"], "room for"),
        (["search.concurrency=5000"], "search.concurrency is 5000"),
    ],
)
def test_a_bad_search_is_refused_before_ray_starts(make_job, tmp_path, monkeypatch, settings, message):
    import fairray

    monkeypatch.setattr(
        "fairray.cluster.executor.private_cluster", lambda log: pytest.fail("Ray was started")
    )
    monkeypatch.setattr("fairray.cluster.executor.usable_cores", lambda: 2)
    with pytest.raises(UserError, match=message):
        fairray.tune(make_job(*settings), tmp_path / "search")
    assert not (tmp_path / "search").exists()


def test_a_search_whose_trials_all_failed_does_not_read_as_a_finding(new_search):
    search = new_search()
    finish(search.add({"fairness.lambda": 0}), audit(0.3))
    search.set_error(search.add({"fairness.lambda": 1}).number, "out of memory")
    select(search)
    selection = search.folder.summary().selection
    assert selection.startswith("1 of 1 trials failed") and "No trial had" not in selection


def with_rates(metrics, specificity):
    groups = {"north": {"count": 50, "subjects": 50, "specificity": specificity}}
    clinic = metrics["attributes"]["clinic"] | {"groups": groups}
    return metrics | {"attributes": {"clinic": clinic}}


@pytest.mark.parametrize(
    ("requirements", "winner"), [("{}", 1), ("{gap: 0.12}", 2), ("{gap: 0.12, specificity: 0.8}", 3)]
)
def test_the_winner_is_the_most_accurate_that_meets_the_requirements(new_search, requirements, winner):
    search = new_search(f"requirements={requirements}", "data.attributes=[clinic]")
    tried = [(0.3, 0.8, 0.9), (0.05, 0.785, 0.7), (0.11, 0.795, 0.7), (0.1, 0.79, 0.81), (0.13, 0.8, 0.9)]
    for gap, auc, specificity in tried:
        finish(search.add({"fairness.lambda": 1}), with_rates(audit(gap, auc=auc), specificity))
    select(search)
    assert search.folder.summary().winner == winner and "misses" not in search.folder.summary().selection


def test_a_trial_that_meets_the_requirements_beats_a_smaller_gap_that_just_misses_them(new_search):
    search = new_search("requirements.specificity=0.8", "data.attributes=[clinic]")
    for gap, specificity in (0.3, 0.9), (0.1, 0.796), (0.15, 0.8):
        finish(search.add({"fairness.lambda": 1}), with_rates(audit(gap), specificity))
    assert Ranking(search.job).winner(search.trials()).number == 2


def test_a_winner_that_misses_the_requirements_is_said_to(new_search):
    search = new_search("requirements.gap=0.1", "data.attributes=[clinic]")
    for gap in (0.3, 0.15):
        finish(search.add({"fairness.lambda": 1}), audit(gap))
    select(search)
    assert search.folder.summary().selection.endswith("It misses the requirements by 5.0 points on average.")


def test_trials_are_judged_by_folds_and_take_the_controls_training_if_only_their_heads_differ(
    make_job, tmp_path
):
    from fairray.cluster.ray_tune import _train, _workspace

    job = resolve_search(make_job(*FROZEN, "train.epochs=1", "fairness.method=refit", "fairness.head=linear"))
    search = Search(job, RunFolder(tmp_path))
    for settings in (CONTROL, {"fairness.lambda": 2, "fairness.epsilon": 0.3}, {"train.learning_rate": 1e-3}):
        trial = search.add(settings)
        # As in a process of its own.
        _workspace.cache_clear()
        _train(search, trial, Executor())
    control, head, other = search.trials()
    assert control.validation().count == 320 and len(control.runs) == 3
    assert [run.history() for run in head.runs] == [run.history() for run in control.runs]
    assert head.validation().auc != control.validation().auc
    assert other.folder.history()[-1].validation != control.folder.history()[-1].validation


@pytest.mark.parametrize(("warmup", "epochs"), [(0, [10, 20]), (0.3, [10, 20]), (1 / 3, [20]), (0.7, [])])
def test_no_trial_is_stopped_before_its_lambda_is_at_full_strength(make_job, tmp_path, warmup, epochs):
    job = make_job("train.epochs=30", f"fairness.warmup_fraction={warmup}")
    stopping = EarlyStopping(RunFolder(tmp_path), job)
    assert [epoch for epoch in range(1, 31) if stopping.rung_at(epoch)] == epochs
