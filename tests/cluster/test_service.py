import json
import shlex
import socket
import subprocess

import pytest

import fairray
from fairray import UserError
from tests.cluster.tracing import forget_the_tests_settings, outside, traced_addresses
from tests.support import FAIRRAY, FROZEN, sets

SESSION = """
set -eu
fairray() {{ {fairray} "$@"; }}
status() {{ "$@" > /dev/null 2>> refusals && echo 0 || echo $?; }}
sleep 3600 & bystander=$!
trap 'fairray service stop; kill $bystander' EXIT
fairray service start
. fairray-service/env
fairray submit train {job} {settings} --follow > followed
fairray jobs status "$(head -1 followed)" --json > status.json
fairray runs list --json > runs.json
(unset RAY_AUTH_TOKEN; status fairray jobs list) > statuses
(export MLFLOW_TRACKING_PASSWORD=wrong; status fairray runs list) >> statuses
status fairray service start >> statuses
fairray service stop
status fairray jobs list >> statuses
kill -0 $bystander
"""


@pytest.mark.slow
def test_the_service_runs_a_job_on_loopback_behind_its_secrets_and_stops_only_itself(
    job_file, tmp_path, monkeypatch
):
    """The trace returns only once every process has ended, so none can be left behind."""
    forget_the_tests_settings(monkeypatch, tmp_path / "home")
    settings = shlex.join(sets(*FROZEN, "cluster.workers=2"))
    session = SESSION.format(fairray=shlex.join(FAIRRAY), job=shlex.quote(str(job_file)), settings=settings)
    calls = traced_addresses(["bash", "-c", session], tmp_path)
    assert {("bind", "127.0.0.1", 8265), ("bind", "127.0.0.1", 5000)} <= calls and outside(calls) == set()

    status, (run,) = (json.loads((tmp_path / name).read_text()) for name in ("status.json", "runs.json"))
    assert (status["status"], status["mlflow_run"], status["id"]) == ("succeeded", run["id"], run["ray_job"])
    assert run["status"] == "finished" and (tmp_path / "fairray-service/runs/small/report.html").exists()
    assert (tmp_path / "statuses").read_text().split() == ["2"] * 4
    assert (tmp_path / "fairray-service/env").stat().st_mode & 0o077 == 0
    shown = (tmp_path / "followed").read_text() + (tmp_path / "runs.json").read_text()
    secrets = json.loads((tmp_path / "fairray-service/secrets.json").read_text()).values()
    assert "Epoch 3" in shown and not any(secret in shown for secret in secrets)
    assert not list((tmp_path / "home").glob("*ray*"))


def test_a_taken_port_and_a_foreign_folder_are_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match=r"in use.*--port"):
        fairray.start_service(tmp_path / "service", port=taken.getsockname()[1])
    assert fairray.stop_service(tmp_path / "service") is False
    for call in (fairray.start_service, fairray.stop_service):
        with pytest.raises(UserError, match="not a service's folder"):
            call(tmp_path)


def test_stop_spares_a_process_that_has_inherited_an_old_id(tmp_path):
    (tmp_path / "secrets.json").write_text("{}")
    with subprocess.Popen(["sleep", "60"]) as stranger:
        (tmp_path / "processes.json").write_text(json.dumps([[stranger.pid, 0]]))
        try:
            assert fairray.stop_service(tmp_path) is False and stranger.poll() is None
        finally:
            stranger.kill()
