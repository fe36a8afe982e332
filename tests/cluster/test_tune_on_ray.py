import csv
import json
import os
import signal

import pytest

from fairray import RunFolder, list_runs, load_job
from tests.support import (
    FAIRRAY,
    FROZEN,
    fairray,
    in_background,
    living_in_session,
    predictions,
    sets,
    titled,
    wait_until,
)

pytestmark = pytest.mark.slow
# The third rate diverges; the last two are too low to learn, which ASHA is to notice.
RATES = "search.space={train.learning_rate: [2e-2, 3e-2, 1e38, 1e-7, 2e-7]}"
SEARCH = (
    *(*FROZEN, "train.label_loss=3", "fairness.lambda=0.01", "train.learning_rate=1e-6", "train.epochs=9"),
    *(
        "search.folds=1",
        RATES,
        "search.algorithm=grid",
        "search.metric=auc",
        "search.concurrency=1",
        "comparison.seeds=2",
    ),
    *("comparison.margin=0.2", "tracking.uri=sqlite:///records/mlflow.db"),
)


def trial(search, number):
    return RunFolder(search.path / f"trials/{number:03}")


@pytest.fixture(scope="module")
def searched(job_file, tmp_path_factory):
    """A search, named by relative paths, that was killed during its third trial and then resumed."""
    place = tmp_path_factory.mktemp("search")
    command = ["tune", os.path.relpath(job_file, place), "--out", "search", *sets(*SEARCH)]
    search = RunFolder(place / "search")
    with in_background([*FAIRRAY, *command], place / "log") as process:
        wait_until(lambda: trial(search, 2).summary(), process)
        assert len(living_in_session(process)) > 5
        process.kill()
        process.wait()
        # By themselves, Ray's agents take a minute.
        wait_until(lambda: not living_in_session(process), seconds=20)
    before = [trial(search, number).history() for number in (0, 1)]
    return search, before, fairray(*command, cwd=place)


def rows_of(search):
    with search.trials_file.open() as file:
        return list(csv.DictReader(file))


def test_a_killed_search_resumes_and_repeats_no_finished_trial(searched):
    search, before, done = searched
    assert "Resuming the search" in done.stderr and "SearchGenerator" not in done.stdout + done.stderr
    assert [trial(search, number).history() for number in (0, 1)] == before
    assert [float(row["train.learning_rate"]) for row in rows_of(search)] == [
        1e-6,
        2e-2,
        3e-2,
        1e38,
        1e-7,
        2e-7,
    ]


def test_a_failed_trial_ends_nothing_and_asha_stops_poor_trials_but_never_the_control(searched):
    rows = rows_of(searched[0])
    assert (rows[0]["status"], rows[0]["epochs"], rows[0]["fairness.lambda"]) == ("finished", "9", "0.0")
    assert rows[3]["status"] == "failed" and "not finite" in rows[3]["outcome"]
    assert [(row["status"], row["epochs"]) for row in rows[4:]] == [("stopped", "3")] * 2


def test_only_the_reruns_open_the_test_split(searched):
    search = searched[0]
    for child in search.children():
        if child.predictions_file.exists():
            assert ("test" in set(predictions(child).split)) == (child.path.parent.name != "trials")
    comparison = json.loads(search.comparison_file.read_text())
    assert (comparison["split"], comparison["seeds"]) == ("test", [0, 1])


def test_best_yaml_is_the_winners_job_and_the_report_names_it(searched):
    search = searched[0]
    (winner,) = (row for row in rows_of(search) if row["outcome"] == "winner")
    best = load_job(search.best_job_file)
    assert (best.train.learning_rate, best.search, best.evaluation.test) == (
        float(winner["train.learning_rate"]),
        None,
        True,
    )
    assert f"Trial {winner['trial']} wins" in search.report_file.read_text()


def test_mlflow_has_a_parent_and_a_child_for_each_run_with_its_true_status(searched):
    search = searched[0]
    runs = list_runs(f"sqlite:///{search.path.parent}/records/mlflow.db")
    parent = runs[runs.kind == "search"].iloc[0]
    children = runs[runs.parent == parent.id].set_index("folder")
    assert (parent.status, len(runs), len(children)) == ("finished", 11, 10)
    for row in rows_of(search):
        child = children.loc[str(trial(search, int(row["trial"])).path)]
        assert child.status == row["status"]
        assert row["status"] == "failed" or child["validation/auc"] == float(row["auc"])


def test_a_killed_trial_frees_its_workers_and_without_a_winner_best_yaml_is_the_control(job_file, tmp_path):
    """Each trial takes both cores, so the last can run only if the killed one's were freed."""
    settings = sets(
        *(*FROZEN, "cluster.workers=2", "train.label_loss=3", "train.learning_rate=2e-2", "train.epochs=20"),
        *(
            "search.folds=1",
            "search.space={train.learning_rate: [1e-8, 2e-8]}",
            "search.algorithm=grid",
            "search.metric=auc",
        ),
    )
    search = RunFolder(tmp_path / "search")
    with in_background(
        [*FAIRRAY, "tune", job_file, "--out", search.path, *settings], tmp_path / "log"
    ) as process:
        wait_until(lambda: trial(search, 1).history(), process)
        (driver,) = titled("ImplicitFunc", living_in_session(process))
        driver.send_signal(signal.SIGKILL)
        assert process.wait(600) == 0
    assert [row["status"] for row in rows_of(search)] == ["finished", "failed", "finished"]
    assert (
        "No trial" in (tmp_path / "log").read_text() and load_job(search.best_job_file).fairness.lambda_ == 0
    )
    assert not search.comparison_file.exists()
