import csv
import getpass
import io
import shutil
import socket
import sys
import urllib.request
from contextlib import contextmanager, suppress

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fairray
from fairray import RunFolder, UserError
from fairray.experiments.run import perform
from fairray.experiments.workspace import Run, Workspace
from fairray.report.spreadsheet import to_csv
from fairray.storage.files import write_json
from fairray.tracking.client import import_mlflow, open_client
from fairray.tracking.keys import safe_name
from fairray.tracking.mirror import recorded_at
from tests.support import FROZEN, edited_manifest, in_background, wait_until

NAMES = ["65+", "<40", "Asian (other)", "हिन्दी", "=1+1"]


def train(job, path, **options):
    return perform(Run(job, RunFolder(path), last_stage="score", **options), Workspace())


def logged(folder, key):
    where = recorded_at(folder)
    return [
        (m.step, m.value)
        for m in sorted(
            open_client(where["uri"]).get_metric_history(where["run_id"], key), key=lambda m: m.step
        )
    ]


def until_sent(folder):
    wait_until(lambda: recorded_at(folder).get("summary") and recorded_at(folder)["sent"][0] > 0)


def losses(folder):
    return [(record.step, record.metrics["loss"]) for record in folder.history() if record.kind == "step"]


@pytest.fixture(scope="module")
def run(make_job, manifest, tmp_path_factory):
    place = tmp_path_factory.mktemp("tracked")
    odd_groups = edited_manifest(manifest, place / "rows.csv", lambda rows: rows.assign(clinic=NAMES * 80))
    job = make_job(
        odd_groups, "name=odd", "train.label_loss=3", "train.epochs=6", "tracking.experiment=mirror"
    )
    return fairray.train(job, place / "run", local=True)


def test_mlflow_has_the_settings_versions_data_and_the_chosen_checkpoints_metrics(run):
    record = fairray.show_run(str(run.path))
    assert (record["name"], record["status"], record["fairness.lambda"]) == ("odd", "finished", "1.0")
    assert record["version.torch"] == run.summary().versions["torch"]
    assert (record["validation/auc"], record["test/auc"]) == tuple(
        run.metrics()[s].auc for s in ("validation", "test")
    )
    assert set(record["artifacts"]) == {"events.log", "job.yaml", "run.json", "metrics.json", "report.html"}
    stored = open_client(recorded_at(run)["uri"]).get_run(record["id"])
    assert stored.info.status == "FINISHED"
    assert stored.inputs.dataset_inputs[0].dataset.digest == run.summary().fingerprint
    assert logged(run, "train/loss") == losses(run)
    assert [epoch for epoch, _ in logged(run, "epoch/auc")] == [1, 2, 3, 4, 5, 6]


def test_a_few_metrics_come_first_and_are_those_of_the_last_split(run):
    record, test = fairray.show_run(str(run.path)), run.metrics()["test"]
    leading = {key.removeprefix("brief/"): record[key] for key in record if key.startswith("brief/")}
    assert leading == {
        **{name: getattr(test, name) for name in ("auc", "sensitivity", "specificity")},
        "collapsed": 0,
        "gap": test.metric("eodds", "clinic"),
        "gap_floor": record["test/clinic/eodds_floor/mean"],
        "worst_auc": test.metric("worst_auc", "clinic"),
    }
    assert min(key for key in record if "/" in key) == "brief/auc"
    assert (record["brief"], record["user"]) == ("eodds by clinic, on test", getpass.getuser())
    note = open_client(recorded_at(run)["uri"]).get_run(record["id"]).data.tags["mlflow.note.content"]
    assert f"auc {test.auc:.3g}," in note.splitlines()[0] and "Main figures" not in record["description"]


def test_a_figure_that_the_test_split_lacks_is_not_left_at_validations(run, tmp_path):
    folder, store = RunFolder(shutil.copytree(run.path, tmp_path / "run")), f"sqlite:///{tmp_path}/mlflow.db"
    validation, test = run.metrics().values()
    write_json(folder.metrics_file, {"validation": validation})
    assert fairray.show_run(fairray.sync_run(folder.path, store), store)["brief/auc"] == validation.auc
    write_json(folder.metrics_file, {"validation": validation, "test": test.replace(auc=None)})
    folder.update_summary(claimed=folder.summary().claimed + 1)
    assert "brief/auc" not in fairray.show_run(fairray.sync_run(folder.path, store), store)


@pytest.mark.parametrize("name", NAMES)
def test_any_group_name_is_logged(run, name):
    assert logged(run, f"distance/clinic/{safe_name(name)}")[0] == (
        1,
        run.history()[0].distances["clinic"][name],
    )


@given(
    st.lists(
        st.text(min_size=1, max_size=300) | st.sampled_from([*NAMES, "65 plus", "a/b", "a//b", ".."]),
        unique=True,
    )
)
def test_names_are_valid_in_mlflow_and_never_collide(names):
    from mlflow.utils.validation import _validate_metric_name

    for name in names:
        _validate_metric_name(f"test/{safe_name(name)}/{safe_name(name)}/auc")
    assert len(set(map(safe_name, names))) == len(names)


def test_no_note_or_image_name_reaches_mlflow(run, tmp_path):
    # A store of its own, since the report of another test's findings may say "no finding".
    (store := tmp_path / "store").mkdir()
    fairray.sync_run(shutil.copytree(run.path, tmp_path / "run"), f"sqlite:///{store}/mlflow.db")
    files = [path for path in store.rglob("*") if path.is_file()]
    assert any(path.name == "report.html" for path in files)
    assert not [
        path for path in files if b"-left.png" in path.read_bytes() or b"no finding" in path.read_bytes()
    ]


def test_steps_that_a_resumed_run_repeats_are_logged_once(make_job, tmp_path):
    job, folder = make_job(*FROZEN), RunFolder(tmp_path)

    def interrupt(epoch):
        if epoch == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(job, tmp_path, stop_after=interrupt)
    # Only now is the last checkpoint sure to have been written.
    max(folder.checkpoint_folder.glob("step-*")).unlink()
    first = recorded_at(folder)
    assert open_client(first["uri"]).get_run(first["run_id"]).info.status == "KILLED"
    assert len(logged(folder, "train/loss")) == 8
    assert "Resuming at step 4 " in train(job, tmp_path).events()[-1]
    assert recorded_at(folder)["run_id"] == first["run_id"] and logged(folder, "train/loss") == losses(folder)
    folder.tracking_file.unlink()
    assert fairray.sync_run(tmp_path) == first["run_id"] and logged(folder, "train/loss") == losses(folder)
    assert [epoch for epoch, _ in logged(folder, "epoch/auc")] == [1, 2, 3]


def test_one_failed_request_at_the_end_does_not_leave_the_run_running(make_job, tmp_path, monkeypatch):
    mlflow = import_mlflow()
    close, failures = mlflow.MlflowClient.set_terminated, [TimeoutError()]

    def close_at_the_second_try(*arguments):
        if failures:
            raise failures.pop()
        close(*arguments)

    monkeypatch.setattr(mlflow.MlflowClient, "set_terminated", close_at_the_second_try)
    folder = RunFolder(tmp_path / "run")
    train(make_job(*FROZEN), folder.path, stop_after=lambda epoch: until_sent(folder))
    assert not failures and fairray.show_run(str(folder.path))["status"] == "finished"


def test_an_interrupted_run_is_closed_before_its_last_steps_are_sent(make_job, tmp_path, monkeypatch):
    def interrupt(epoch):
        until_sent(folder)
        monkeypatch.setattr("fairray.tracking.mirror._MirroredRun._send_history", lambda run: 1 / 0)
        raise KeyboardInterrupt

    monkeypatch.setattr("fairray.tracking.mirror.LAST_TRIES_SECONDS", 0)
    folder = RunFolder(tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        train(make_job(*FROZEN), folder.path, stop_after=interrupt)
    assert fairray.show_run(str(folder.path))["status"] == "interrupted"


def test_sync_closes_a_run_whose_process_was_killed(make_job, tmp_path):
    folder = train(make_job(*FROZEN), tmp_path, tracked=False)
    folder.update_summary(status="running")
    assert fairray.show_run(fairray.sync_run(tmp_path))["status"] == "interrupted"


def test_runs_are_filtered_and_sorted_by_number(run, make_job, tmp_path):
    for strength in (10, 2):
        train(
            make_job(*FROZEN, f"fairness.lambda={strength}", "tracking.experiment=mirror"),
            tmp_path / str(strength),
        )
    table = fairray.list_runs(experiment="mirror", sort="fairness.lambda", descending=True)
    assert table["fairness.lambda"].tolist() == ["10.0", "2.0", "1.0"]
    assert fairray.list_runs(experiment="mirror", where="attributes.run_name = 'odd'").id.tolist() == [
        recorded_at(run)["run_id"]
    ]
    with pytest.raises(UserError, match="MLflow"):
        fairray.list_runs(where="nonsense")
    with pytest.raises(UserError, match="no records"):
        fairray.list_runs(f"sqlite:///{tmp_path}/none.db")


def test_exported_text_cannot_become_a_formula():
    cells = ["=1+1", "+1+1", "-1+1", "@A1", "\t=1", " =1", "a;=1"]
    header, *rows = csv.reader(io.StringIO(to_csv([{"=name": cell, "number": -0.5} for cell in cells])))
    assert header[0] == "'=name" and [row[0] for row in rows] == [
        *(f"'{cell}" for cell in cells[:-1]),
        "a;=1",
    ]
    assert pd.read_csv(io.StringIO(to_csv([{"number": -0.5, "text": "-1.5"}]))).iloc[0].tolist() == [
        -0.5,
        -1.5,
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return listening.getsockname()[1]


@contextmanager
def mlflow_server(folder, port):
    def answers():
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True

    command = [
        sys.executable,
        "-m",
        "fairray",
        "ui",
        "--uri",
        f"sqlite:///{folder}/mlflow.db",
        "--port",
        port,
    ]
    open_client(f"sqlite:///{folder}/mlflow.db")
    with in_background(command, folder / "server.log") as process:
        wait_until(answers, process)
        yield


@pytest.mark.slow
def test_a_server_that_goes_down_loses_nothing(make_job, tmp_path, caplog):
    from contextlib import ExitStack

    port, server, folder = free_port(), ExitStack(), RunFolder(tmp_path / "run")
    job = make_job(*FROZEN, "train.epochs=4", f"tracking.uri=http://127.0.0.1:{port}")

    def stop_and_restart(epoch):
        if epoch == 1:
            wait_until(lambda: recorded_at(folder).get("sent") == [4, True])
            server.close()
        elif epoch == 3:
            wait_until(lambda: "Cannot write to MLflow" in caplog.text)
            server.enter_context(mlflow_server(tmp_path, port))

    with server:
        server.enter_context(mlflow_server(tmp_path, port))
        train(job, folder.path, stop_after=stop_and_restart)
        assert logged(folder, "train/loss") == losses(folder) and len(losses(folder)) == 16
        record = fairray.show_run(str(folder.path))
        assert record["status"] == "finished" and "metrics.json" in record["artifacts"]


@pytest.mark.slow
def test_a_server_that_never_answers_stalls_no_training_and_sync_sends_the_records_later(
    make_job, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("fairray.tracking.mirror.LAST_WAIT_SECONDS", 0.1)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3600")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        folder = train(
            make_job(*FROZEN, f"tracking.uri=http://127.0.0.1:{silent.getsockname()[1]}"), tmp_path / "run"
        )
    assert folder.finished and "fairray runs sync" in caplog.text
    fairray.sync_run(folder.path, f"sqlite:///{tmp_path}/later.db")
    assert logged(folder, "train/loss") == losses(folder)
