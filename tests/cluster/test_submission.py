import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import ray

import fairray
from fairray import UserError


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
