"""Whichever file is damaged, the result is the undamaged one, or a message that names the file."""

import resource
import shutil
from contextlib import contextmanager

import pandas as pd
import pytest

import fairray
from fairray import RunError, RunFolder, UserError
from fairray.evaluation.predictions import read_all_rows
from fairray.storage.checkpoints import CheckpointStore, epoch_file
from fairray.tracking.mirror import recorded_at
from tests.support import cut, predictions, sets, train_briefly, zeroed

# A tower that reads pixels, and one that reads features.
QUICK = ("model.train_text=projection", "evaluation.select=last")
each_damage = pytest.mark.parametrize("damage", [cut, zeroed])


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAIRRAY_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="module")
def job(make_job):
    return make_job(*QUICK)


@pytest.fixture(scope="module")
def finished(job, tmp_path_factory):
    return fairray.train(job, tmp_path_factory.mktemp("finished"), local=True)


@pytest.fixture(scope="module")
def interrupted(job, tmp_path_factory):
    """It has the checkpoints of steps 4 and 8."""

    def interrupt(epoch):
        if epoch == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_briefly(job, path := tmp_path_factory.mktemp("interrupted"), stop_after=interrupt)
    return RunFolder(path)


@pytest.fixture
def warned(monkeypatch):
    """The command line takes the package's log away from `caplog`."""
    said = []
    monkeypatch.setattr("logging.Logger.warning", lambda _, text, *values, **__: said.append(text % values))
    return said


def copy_of(run, path):
    return RunFolder(shutil.copytree(run.path, path))


def damaged_copies(run, damage, tmp_path):
    for number, file in enumerate(sorted(run.own_files())):
        copy = copy_of(run, tmp_path / str(number))
        damage(twin := copy.path / file.relative_to(run.path))
        yield copy, twin


def assert_same_result(run, other):
    pd.testing.assert_frame_equal(predictions(run), predictions(other), check_exact=True)


def records(run):
    return [(entry.position, entry.metrics.get("loss")) for entry in run.history()]


@each_damage
def test_an_interrupted_run_ends_as_it_would_have(job, interrupted, finished, damage, tmp_path):
    refused, resumed_at = [], {}
    for run, file in damaged_copies(interrupted, damage, tmp_path):
        try:
            train_briefly(job, run.path)
        except UserError as error:
            assert file.name in str(error) and "damaged" in str(error)
            refused.append(file.name)
        else:
            assert_same_result(run, finished)
            assert records(run) == records(finished) or file.name in run.summary().warnings[-1]
            resumed_at[file.stem] = int(run.events()[-1].split("at step ")[-1].split()[0])
    assert refused == ["job.yaml", "run.json"]
    assert resumed_at["step-000000008"] == resumed_at["epoch-0002"] == 4
    assert resumed_at["step-000000004"] == resumed_at["epoch-0001"] == 8


@each_damage
def test_a_finished_run_is_read_as_before_or_names_the_file(finished, manifest, damage, tmp_path, warned):
    def attempt(read, run, file):
        warned.clear()
        try:
            found = read(run)
        except UserError as error:
            return file.name in str(error) or str(error)
        return found == expected[read] or file.name in "".join(warned)

    audited = {"label": "label", "score": "score", "attributes": ["clinic"], "resamples": 0}
    readers = [
        *(RunFolder.job, RunFolder.summary, RunFolder.metrics, records, recorded_at),
        lambda run: read_all_rows(run).to_json(),
        lambda run: fairray.audit(run.path, **audited),
        lambda run: fairray.predict(run.path, [manifest.parent / "scans/0-left.png"]).to_json(),
    ]
    expected = {read: read(finished) for read in readers}
    for run, file in damaged_copies(finished, damage, tmp_path):
        assert [attempt(read, run, file) for read in readers] == [True] * len(readers), file


def test_predictions_give_no_wrong_number_wherever_they_were_zeroed(finished, tmp_path):
    run, whole, expected = RunFolder(tmp_path), finished.predictions_file.read_bytes(), predictions(finished)
    for start in range(0, len(whole) - 64, 64):
        run.predictions_file.write_bytes(whole[:start] + bytes(64) + whole[start + 64 :])
        try:
            pd.testing.assert_frame_equal(read_all_rows(run), expected, check_exact=True)
        except UserError as error:
            assert "predictions.parquet is damaged" in str(error)


@pytest.mark.parametrize("name", ["predictions.parquet", "metrics.json", "model/open_clip_model.safetensors"])
def test_the_same_command_rebuilds_an_output(job, finished, name, tmp_path):
    run = copy_of(finished, tmp_path / "run")
    (cut if name.startswith("model") else zeroed)(file := run.path / name)
    fairray.train(job, run.path, local=True)
    assert run.finished and (run.events(), run.history()) == (finished.events(), finished.history())
    assert file.read_bytes() == (finished.path / name).read_bytes()


@each_damage
def test_a_report_is_drawn_again_without_scoring(job, finished, damage, tmp_path):
    damage((run := copy_of(finished, tmp_path / "run")).report_file)
    page = fairray.train(job, run.path, local=True).report_file.read_text(encoding="utf-8")
    assert "\0" not in page and "</html>" in page and run.summary() == finished.summary()


def test_an_output_is_named_if_no_checkpoint_can_rebuild_it(job, finished, tmp_path):
    run = copy_of(finished, tmp_path / "run")
    for file in (run.metrics_file, *run.checkpoint_folder.glob("step-*")):
        zeroed(file)
    with pytest.raises(UserError, match=r"metrics\.json is damaged.*lost its checkpoints"):
        train_briefly(job, run.path)
    assert run.finished


@pytest.mark.parametrize(("lines", "resumes_at"), [(10, 8), (9, 4), (5, 4), (4, 8)])
def test_lost_records_are_made_again_if_the_history_reaches_a_checkpoint(
    job, interrupted, finished, lines, resumes_at, tmp_path
):
    run = copy_of(interrupted, tmp_path / "run")
    run.history_file.write_text("".join(run.history_file.read_text().splitlines(keepends=True)[:lines]))
    train_briefly(job, run.path)
    assert run.events()[-1].startswith(f"Resuming at step {resumes_at} ")
    named = any("history.jsonl is damaged" in warning for warning in run.summary().warnings)
    assert named == (records(run) != records(finished)) == (lines < 5)


def test_a_checkpoint_that_is_damaged_during_the_run_is_not_loaded(interrupted, tmp_path):
    store = CheckpointStore(copy_of(interrupted, tmp_path / "run").checkpoint_folder)
    zeroed(store.folder / epoch_file(2))
    with pytest.raises(RunError, match=r"epoch-0002\.safetensors is damaged"):
        store.read(epoch_file(2))


@each_damage
def test_a_damaged_cache_changes_no_result(job, finished, cache, damage, tmp_path):
    files = list(cache.glob("*/*/*.arrow"))
    assert {file.parents[1].name for file in files} == {"surveys", "pixels", "features"}
    for file in files:
        damage(file)
    assert_same_result(train_briefly(job, tmp_path), finished)


def test_the_link_to_mlflow_is_rebuilt(finished, job_file, command, tmp_path):
    run = copy_of(finished, tmp_path / "run")
    cut(run.tracking_file)
    assert "Report:" in command("train", job_file, *sets(*QUICK), "--local", "--out", run.path)
    assert fairray.sync_run(run.path) == recorded_at(finished)["run_id"] == recorded_at(run)["run_id"]


def test_a_damaged_mlflow_database_is_named(finished, own_cache_and_records, command, tmp_path):
    run, uri = copy_of(finished, tmp_path / "run"), f"sqlite:///{tmp_path}/mlflow.db"
    for damage in (cut, lambda path: zeroed(path, 0)):
        damage(shutil.copyfile(own_cache_and_records.removeprefix("sqlite:///"), tmp_path / "mlflow.db"))
        for words in (["list"], ["sync", run.path]):
            assert "mlflow.db is damaged" in command("runs", *words, "--uri", uri, status=2)


def test_a_resume_removes_what_killed_writes_left(job, interrupted, tmp_path):
    run = copy_of(interrupted, tmp_path / "run")
    for name in (".partial-0123abcd-run.json", ".partial-0123abcd-model/weights", "trials/000/.partial-0-a"):
        (run.path / name).parent.mkdir(parents=True, exist_ok=True)
        (run.path / name).touch()
    fairray.train(job, run.path, local=True)
    assert not list(run.path.rglob(".partial-*"))


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_limit_on_file_size_is_named_and_the_run_resumes(job, interrupted, finished, tmp_path):
    run = copy_of(interrupted, tmp_path / "run")
    with pytest.raises(RunError, match=r"ulimit -f.*same command resumes"), files_of_at_most(100_000):
        train_briefly(job, run.path)
    assert_same_result(train_briefly(job, run.path), finished)


def test_scores_that_do_not_fit_leave_no_file_to_refuse_the_retry(finished, manifest, command, tmp_path):
    words = ("predict", finished.path, manifest.parent / "scans", "--out", "scores.csv")
    with files_of_at_most(5000):
        error = command(*words, status=2)
    assert "cannot write scores.csv" in error and not list(tmp_path.iterdir())
    command(*words)
    assert len(pd.read_csv("scores.csv")) == 400
