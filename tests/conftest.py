import gc
import os
import sys

import pytest
import yaml
from hypothesis import settings

from fairray.cli import main
from fairray.config import load_job
from fairray.data.demo import write_simulated_data

# As the command line does: it saves a quarter of the time that imports take.
gc.set_threshold(10_000)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A Ray cluster takes every core and 5 to 8 GB, so these take turns.
START_RAY = (
    "cluster/",
    "service/",
    "deploy/test_compose_replay",
    "deploy/test_slurm",
    "test_wheel",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In parallel, a file's tests stay together, and so share its fixtures."""
    for item in items:
        file = item.nodeid.partition("::")[0].removeprefix("tests/")
        item.add_marker(pytest.mark.xdist_group(file.replace("/", "-")))
        if file.startswith(START_RAY) and item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.ray)


@pytest.fixture(scope="session", autouse=True)
def own_cache_and_records(tmp_path_factory):
    """Tests leave the user's cache and MLflow records alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAIRRAY_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path_factory.mktemp('records')}/mlflow.db")
        patch.delenv("FAIRRAY_DATA", raising=False)
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        yield os.environ["MLFLOW_TRACKING_URI"]


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    """400 simulated scans of 200 patients."""
    return write_simulated_data(tmp_path_factory.mktemp("scans"), patients=200)


@pytest.fixture(scope="session")
def job_file(manifest):
    """A job of 3 epochs of 4 steps, on a tiny model."""
    job = {
        "name": "small",
        "data": {
            "manifest": "manifest.csv",
            "images": ".",
            "text": "note",
            "label": "disease",
            "subject": "patient",
            "attributes": ["clinic", "sex"],
            "prompts": {"no": "a healthy scan", "yes": "a scan with a lesion"},
        },
        "model": {"name": "tiny", "pretrained": "random"},
        "fairness": {"attributes": ["clinic"], "epsilon": 0.05},
        "train": {"epochs": 3, "batch_size": 61, "learning_rate": 2e-3},
        "evaluation": {"resamples": 100},
        "cluster": {"device": "cpu"},
    }
    path = manifest.with_name("job.yaml")
    path.write_text(yaml.safe_dump(job, sort_keys=False))
    return path


@pytest.fixture(scope="session")
def make_job(job_file):
    return lambda *overrides: load_job(job_file, overrides)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """A folder of small models of each architecture."""
    from tests.model.zoo import write_zoo

    return write_zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process; returns its standard output, or its error if it is to fail."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *arguments: None)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["fairray", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main()
        out, error = capsys.readouterr()
        assert exited.value.code == status, error
        return error if status else out

    return run
