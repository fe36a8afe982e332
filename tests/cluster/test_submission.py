import getpass
import json
import shlex
import shutil
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import ray

import fairray
from fairray import Job, UserError
from fairray.cluster.ray_tasks import do_work
from fairray.config import dump_stated_keys, portable_job
from tests.support import ROOT


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)


@contextmanager
def server_of_version(ray_version):
    """Answers the version check alone, as another release of Ray would."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"ray_version": ray_version}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def sent(monkeypatch, tmp_path):
    """What would go to the cluster. Its files are in `tmp_path / "sent"`."""
    found = {}

    class Client:
        def __init__(self, address): ...

        def require_our_ray(self): ...

        def send(self, identity, line, folder, metadata):
            found.update(metadata, words=shlex.split(line)[1:])
            shutil.copytree(folder, tmp_path / "sent")

    monkeypatch.setattr(fairray, "JobsClient", Client)
    return found


@pytest.mark.parametrize(
    "words",
    [
        ["study", "JOB", "--folds", "3", "--control-set", "train.seed=4", "--set", "fairness.lambda=2"],
        ["study", "JOB", "--folds-by", "clinic", "--control", "JOB", "--set", "fairness.lambda=2"],
        ["evaluate", "runs/typo", "JOB", "--all-rows", "--out", "s3://bucket/there"],
        [
            "predict",
            "ViT-B-32:openai",
            "runs/new",
            "s3://bucket/*.zip",
            "--prompt",
            "no=a = b",
            "--prompt",
            "yes=c",
            "--group",
            "f",
            "--workers",
            "3",
            "--out",
            "runs/scores.csv",
        ],
    ],
)
def test_a_submitted_command_makes_the_call_that_it_would_make_here(
    command, sent, job_file, tmp_path, monkeypatch, words
):
    def record(*arguments, listener, **options):
        # Which keys a job states counts too: a model brings its own decoding, unless the job has one.
        given = [*arguments, *options.values()]
        calls.append([of.model_dump(exclude_unset=True) if isinstance(of, Job) else of for of in given])
        raise UserError("far enough")

    calls, words = [], [str(job_file) if word == "JOB" else word for word in words]
    monkeypatch.setattr(fairray, words[0], record)
    (tmp_path / "runs").mkdir()
    command(*(word.replace("runs/", f"{tmp_path}/runs/") for word in words), status=2)
    command("submit", *words, "--no-wait")
    monkeypatch.chdir(tmp_path / "sent")
    command(*sent["words"], status=2)
    assert calls[0] == calls[1]
    assert sent["fairray_command"] == shlex.join(["fairray", "submit", *words, "--no-wait"])
    assert sent["fairray_user"] == getpass.getuser()


@pytest.mark.parametrize("path", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda path: path.stem)
def test_a_job_arrives_as_it_was(path, tmp_path):
    (tmp_path / "job.yaml").write_text(dump_stated_keys(job := portable_job(path)))
    assert portable_job(tmp_path / "job.yaml") == job


def test_folds_that_cannot_be_are_refused_before_anything_is_sent(job_file, sent):
    for options in ({"folds": 1}, {"folds": 2, "folds_by": "clinic"}):
        with pytest.raises(UserError, match="folds"):
            fairray.submit("study", job_file, **options)
    assert not sent


def test_a_gpu_that_torch_cannot_use_is_refused(make_job, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(UserError, match="a GPU that its torch cannot use"):
        do_work(lambda *_: pytest.fail("it ran without its GPU"), list, 1, "cuda")
    for setting in (["cluster.device=cuda"], ["cluster.device=auto", "cluster.accelerator=A100"]):
        with pytest.raises(UserError, match="torch sees no"):
            fairray.train(make_job(*setting), tmp_path, local=True)


def test_another_ray_on_the_cluster_is_reported(job_file):
    with server_of_version("2.40.0") as address, pytest.raises(UserError, match=r"runs Ray 2\.40\.0"):
        fairray.submit("train", job_file, address=address)


def test_another_fairray_on_the_cluster_is_reported(job_file, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"metadata": {"fairray_version": "9.9"}}))
    with pytest.raises(UserError, match=r"submitted with 9\.9"):
        fairray.train(job_file, tmp_path)


def test_bad_data_is_refused_before_anything_is_sent(make_job):
    with server_of_version(ray.__version__) as address, pytest.raises(UserError, match="no column 'nowhere'"):
        fairray.submit("train", make_job("data.text=nowhere"), address=address)


@pytest.mark.parametrize(
    "setting",
    ["tracking.uri=postgresql://me:hunter2@db/records", "data.images=s3://key:hunter2@bucket/images.tar"],
)
def test_a_secret_in_the_job_is_neither_sent_nor_shown(make_job, setting):
    with pytest.raises(UserError, match=r"password|credentials") as refusal:
        fairray.submit("train", make_job(setting))
    assert "hunter2" not in str(refusal.value)


def test_a_server_that_is_down_or_silent_is_named(monkeypatch):
    monkeypatch.setattr("fairray.cluster.ray_jobs.GREETING_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(UserError, match=f"no Jobs server answers at {address}"):
            fairray.JobsClient(address)
    with pytest.raises(UserError, match=f"no Jobs server answers at {address}"):
        fairray.JobsClient(address)


@pytest.mark.parametrize("address", [None, "auto", "head:6379"])
def test_an_address_that_is_no_url_is_refused(address, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(UserError, match="Jobs server's URL"):
        fairray.JobsClient(address)
