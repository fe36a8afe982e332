"""A user on a laptop, and a cluster whose nodes share no disk with it or with each other."""

import json
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from fairray import RunFolder
from fairray.data.demo import write_simulated_data
from fairray.errors import UserError
from fairray.storage.checkpoints import epoch_file
from tests.service.site import HEAD, LAPTOP, NODES, Site
from tests.support import (
    FAIRRAY,
    FROZEN,
    edited_manifest,
    predictions,
    sets,
    titled,
    train_briefly,
    wait_until,
)

pytestmark = pytest.mark.slow


class User:
    def __init__(self, site, job_file, folder):
        self.site, self.job_file, self.folder = site, job_file, folder
        with tarfile.open(folder / "scans.tar", "w") as archive:
            archive.add(job_file.with_name("scans"), "scans")
        self.data = (
            f"data.manifest={site.upload(job_file.with_name('manifest.csv'), 'data/manifest.csv')}",
            f"data.images={site.upload(folder / 'scans.tar', 'data/scans.tar')}",
        )

    def fairray(self, *arguments, status=0, **options):
        done = self.site.run(LAPTOP, [*FAIRRAY, *arguments], **options)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done

    def submit(self, name, *settings, options=("--no-wait",), command="train", status=0):
        settings = sets(*self.data, f"name={name}", *settings)
        return self.fairray("submit", command, self.job_file, *settings, *options, status=status)

    def json(self, *arguments):
        return json.loads(self.fairray(*arguments, "--json").stdout)

    def records(self, name):
        return self.json("runs", "list", "--filter", f"attributes.run_name LIKE '{name}%'")

    def result(self, name, file):
        (self.folder / name).mkdir(exist_ok=True)
        return self.site.download(f"{self.site.runs}/{name}/{file}", self.folder / name / file.split("/")[-1])

    def copy_on_head(self, name):
        """The folder that the driver works in."""
        for file in self.site.storage(HEAD).glob("cache/runs/*/run.json"):
            # A driver that resumes may be fetching this file; the caller looks again.
            with suppress(UserError):
                if (copy := RunFolder(file.parent)).summary().name == name:
                    return copy
        return RunFolder(self.folder / "none")

    def processes(self, host, title):
        return titled(title, self.site.processes(host))


@pytest.fixture(scope="module")
def user(job_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with Site(folder / "hosts") as site:
        yield User(site, job_file, folder)


def test_a_submitted_job_trains_across_two_nodes_to_the_one_process_predictions(user, make_job, tmp_path):
    (user.site.storage(LAPTOP) / ".env").write_text("SECRET=hunter2")
    done = user.submit("across", "cluster.workers=2", options=["--follow"])
    assert "Starting at step 0 of 12, on 2 workers." in done.stdout
    assert f"{user.site.runs}/across/report.html" in done.stdout
    alone = train_briefly(make_job(), tmp_path)
    on_cluster = predictions(user.result("across", "predictions.parquet").parent)
    np.testing.assert_allclose(on_cluster.score, predictions(alone).score, atol=1e-3)

    job, (run,) = user.json("jobs", "status", done.stdout.split()[0]), user.records("across")
    assert (job["status"], job["mlflow_run"], job["id"]) == ("succeeded", run["id"], run["ray_job"])
    assert (run["status"], run["folder"]) == ("finished", f"{user.site.runs}/across")
    assert "report.html" in user.json("runs", "show", run["id"])["artifacts"]
    shown = done.stdout + json.dumps([run, user.json("jobs", "list")])
    assert user.site.token not in shown and user.site.storage_secret not in shown
    uploaded = user.site.storage(HEAD).glob("ray/session_2*/runtime_resources/working_dir_files/*/*")
    assert {path.name for path in uploaded} == {"job.yaml"}
    for node in NODES:
        cache = user.site.storage(node) / "cache"
        assert list(cache.glob("*/*/*.arrow")) and not (cache / "fetched").exists()


def test_a_study_is_planned_and_submitted_from_a_buckets_folder_and_its_model_is_put_to_work(user, tmp_path):
    scans = user.job_file.with_name("scans")
    folder = user.site.upload(scans, "loose/scans").removesuffix("/scans")
    head = "fairness={attributes: [clinic], method: refit, lambda: 1, epsilon: 1}"
    settings = sets(user.data[0], f"data.images={folder}", "name=loose", head, "train.epochs=0")
    settings += sets("comparison.seeds=1", "cluster.workers=2")
    planned = user.fairray("submit", "plan", user.job_file, *settings).stdout
    assert f"2, with 1 core each, on {', '.join(map(user.site.addresses.get, NODES))}" in planned

    status = user.fairray(
        "submit", "study", user.job_file, "--folds", "2", *settings, "--json", env={"LOGNAME": "ada"}
    )
    job, (record,) = json.loads(status.stdout), (of for of in user.records("loose") if of["kind"] == "study")
    assert job["command"].startswith(f"fairray submit study {user.job_file} --folds 2")
    assert (job["user"], record["user"], record["comparison/test/folds"]) == ("ada", "ada", 2)
    assert not list(user.site.storage(HEAD).glob("cache/fetched/**/*.png"))

    model, out = f"{user.site.runs}/loose-study/final/candidate", f"{user.site.runs}/loose-study/scores.csv"
    user.fairray("submit", "predict", model, folder, "--out", out, "--workers", "2")
    user.fairray("predict", model, scans, "--out", tmp_path / "here.csv")
    there, here = pd.read_csv(user.result("loose-study", "scores.csv")), pd.read_csv(tmp_path / "here.csv")
    assert there.image.tolist() == [name.replace(str(scans.parent), folder) for name in here.image]
    np.testing.assert_allclose(there.score, here.score, atol=1e-5)

    others = write_simulated_data(tmp_path / "other", patients=40, seed=7).parent
    table = f"data.manifest={user.site.upload(others, 'other')}/manifest.csv"
    settings = sets(table, "data.images=null", "data.copies=skip", "cluster.workers=2")
    user.fairray(
        "submit",
        "evaluate",
        model,
        user.job_file,
        "--all-rows",
        *settings,
        "--out",
        f"{user.site.runs}/elsewhere",
    )
    judged = predictions(user.result("elsewhere", "predictions.parquet").parent)
    user.fairray("predict", model, *(others / name for name in judged.image), "--out", tmp_path / "other.csv")
    np.testing.assert_allclose(judged.score, pd.read_csv(tmp_path / "other.csv").score, atol=1e-3)


def test_a_missing_or_wrong_token_and_an_unknown_job_are_named(user):
    for token, problem in ((None, "needs a token"), ("0" * 64, "refused the token")):
        assert problem in user.fairray("jobs", "list", status=2, env={"RAY_AUTH_TOKEN": token}).stderr
    assert "has no job 'nothing'" in user.fairray("jobs", "stop", "nothing", status=2).stderr


def test_what_the_cluster_cannot_see_or_hold_is_refused_with_exit_status_two(user):
    refusals = {
        "not visible to every node": ([], ["--out", "/tmp/host/here"]),
        "is not on the cluster's head node": ([f"data.images={user.job_file.parent}"], []),
        "the cluster has room for 2": (["cluster.workers=3"], []),
    }
    for number, (message, (settings, options)) in enumerate(refusals.items()):
        assert message in user.submit(f"refused-{number}", *settings, options=options, status=2).stderr


def test_a_users_error_is_not_retried_and_its_cells_are_kept_from_the_log(user):
    rows = user.folder / "bad.csv"
    edited_manifest(
        user.job_file.with_name("manifest.csv"), rows, lambda rows: rows.replace("yes", "Zebedee")
    )
    bad = f"data.manifest={user.site.upload(rows, 'data/bad.csv')}"
    done = user.submit("diverges", bad, options=["--follow"], status=2)
    seen = user.site.run(LAPTOP, ["ray", "job", "list"]).stdout
    assert "column disease, row" in done.stderr and "column disease, row" in seen
    assert "Zebedee" not in done.stdout + done.stderr + seen
    kept = done.stderr.strip().removesuffix(".").rpartition(f"{user.site.runs}/diverges/")[2]
    assert "('Zebedee')" in user.result("diverges", kept).read_text()

    done = user.submit("diverges", *FROZEN, "train.learning_rate=1e38", options=["--follow"], status=1)
    assert "not finite" in done.stderr and "Restart" not in done.stdout
    assert user.records("diverges")[0]["status"] == "failed"


def test_a_run_survives_every_fault_and_ends_as_one_run_with_the_uninterrupted_weights(
    user, make_job, tmp_path
):
    epochs, site = 150, user.site
    settings = (*FROZEN, f"train.epochs={epochs}", "train.learning_rate=2e-4", "model.dropout=0.2")
    settings += ("evaluation.select=last", "checkpoints.steps=3", "cluster.workers=2")

    def submit(*more):
        return user.submit("faults", *settings, *more).stdout.strip()

    def start(number):
        """The line of the run's start with that number, once it has made some steps."""

        def starts():
            return [event for event in user.copy_on_head("faults").events() if " at step " in event]

        wait_until(lambda: len(starts()) >= number)
        step = int(starts()[-1].split()[3])
        wait_until(lambda: any(r.step > step + 12 for r in user.copy_on_head("faults").history()))
        return step, starts()[-1]

    job = submit("cluster.min_workers=1")
    start(1)
    user.processes("node1", "RayTrainWorker")[0].kill()
    after_worker, line = start(2)
    assert line.startswith("Resuming") and line.endswith("on 2 workers.")

    site.kill_node("node2")
    after_node, line = start(3)
    assert line.endswith("on 1 worker.")

    assert "stopped" in user.fairray("jobs", "stop", job).stdout
    statuses = [run["status"] for run in user.records("faults")]
    site.start_node("node2")
    assert statuses == ["interrupted"], user.fairray("jobs", "logs", job).stdout[-3000:]
    submit()
    after_stop, line = start(4)
    assert line.endswith("on 2 workers.")

    for driver in user.processes(HEAD, "fairray train"):
        driver.kill()
    job = submit()
    after_driver, _ = start(5)
    assert 0 < after_worker < after_node < after_stop < after_driver

    site.stop_storage()
    assert "Everything is kept in" in user.fairray("jobs", "logs", job, "--follow", status=1).stderr
    site.start_storage()
    user.submit("faults", *settings, options=[])

    final = f"checkpoints/{epoch_file(epochs)}"
    whole = load_file(train_briefly(make_job(*settings), tmp_path).path / final)
    for name, weights in load_file(user.result("faults", final)).items():
        np.testing.assert_allclose(weights, whole[name], atol=1e-4)
    history = RunFolder(user.result("faults", "history.jsonl").parent).history()
    assert [record.step for record in history if record.kind == "step"] == list(range(1, 4 * epochs + 1))
    assert [run["status"] for run in user.records("faults")] == ["finished"]


def test_a_search_runs_through_plain_ray_job_submit(user, tmp_path):
    (tmp_path / "job.yaml").write_text(user.job_file.read_text())
    search = ("search.trials=3", "search.folds=1", "comparison.seeds=1", "name=tuned")
    entrypoint = ["fairray", "tune", "job.yaml", *sets(*user.data, *FROZEN, *search)]
    user.site.check(LAPTOP, ["ray", "job", "submit", "--working-dir", tmp_path, "--", *entrypoint])
    assert len(user.result("tuned-search", "trials.csv").read_text().splitlines()) == 4
    runs = user.records("tuned")
    assert len(runs) >= 4 and {run["status"] for run in runs} <= {"finished", "stopped"}


def test_more_jobs_at_once_than_cpus_all_finish(user):
    def run(number):
        workers = f"cluster.workers={1 + number % 3 // 2}"
        return user.submit(f"many-{number}", *FROZEN, "train.epochs=1", workers, options=[])

    with ThreadPoolExecutor(4) as pool:
        assert all("succeeded" in done.stdout for done in pool.map(run, range(4)))
    assert [record["status"] for record in user.records("many-")] == ["finished"] * 4
