"""What earlier releases stored must open. If one of these fails, write a migration; never a new sample."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fairray
from fairray.storage.migrations import job_with_defaults_of
from fairray.tracking.client import import_mlflow
from tests.formats.samples import unpack, work_in
from tests.support import predictions


@pytest.fixture
def sample(tmp_path, monkeypatch):
    return work_in(unpack("version-1.tar.gz", tmp_path), monkeypatch)


def test_the_job_still_means_the_run_that_it_made(sample):
    before = (sample / "finished/run.json").read_text()
    job = job_with_defaults_of(sample / "finished", fairray.load_job("job.yaml"))
    assert fairray.train("job.yaml", "finished", local=True).job() == job
    assert (sample / "finished/run.json").read_text() == before


@pytest.mark.slow
def test_the_checkpoint_resumes_to_the_stored_result_and_the_runs_compare(sample):
    resumed = fairray.train("job.yaml", "interrupted", local=True)
    assert resumed.events()[-1].startswith("Resuming at step")
    np.testing.assert_allclose(predictions(resumed).score, predictions("finished").score, atol=1e-3)
    stored = json.loads(Path("finished/metrics.json").read_text())["test"]["auc"]
    assert fairray.compare("finished", "interrupted").control.auc == pytest.approx(stored)


def test_the_model_gives_its_stored_scores(sample):
    stored = predictions("finished")
    np.testing.assert_allclose(fairray.predict("finished/model", stored.image).score, stored.score, atol=1e-4)
    served = import_mlflow().pyfunc.load_model("finished/model")
    answer = served.predict({"image": [Path(name).read_bytes() for name in stored.image]})
    np.testing.assert_allclose(answer.score, stored.score, atol=1e-4)


def test_the_records_are_read(sample):
    assert sorted(fairray.list_runs().status) == ["finished", "interrupted"]
    stored = json.loads(Path("finished/metrics.json").read_text())["test"]["auc"]
    assert fairray.show_run("finished")["test/auc"] == stored


@pytest.mark.parametrize("file", ["job.yaml", "interrupted/run.json", "interrupted/checkpoints"])
def test_a_newer_format_is_refused(sample, file):
    newer = "99"
    for path in Path(file).glob("step-*"):
        with safe_open(path, "pt") as opened:
            metadata = opened.metadata() | {"format_version": newer}
        save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata)
    if Path(file).is_file():
        Path(file).write_text(re.sub(r'(format_version"?: )\d+', rf"\g<1>{newer}", Path(file).read_text()))
    with pytest.raises(fairray.UserError, match="newer fairray"):
        fairray.train("job.yaml", "interrupted", local=True)
