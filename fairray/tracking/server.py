"""MLflow's own server, on loopback."""

import logging
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path

from fairray.config import without_password
from fairray.errors import UserError
from fairray.tracking.client import SETTINGS, artifact_root, existing_store, open_client
from fairray.tracking.layouts import BRIEF, VIEW_TAG

USER = "admin"
# MLflow's front page leads to its pages for language-model traces, which show no runs.
RUNS_PAGE = "http://127.0.0.1:{}/#/experiments/{}/runs?workflowType=machine_learning"
logger = logging.getLogger(__name__)


def serve_ui(uri: str | None = None, port: int = 5000) -> int:
    """Serve MLflow's UI on loopback until interrupted. Returns its exit status."""
    store = existing_store(uri)
    if store.startswith(("http://", "https://")):
        raise UserError(f"the records are on a server that has its own UI: open {without_password(store)}")
    experiments = open_client(store).search_experiments(order_by=["creation_time DESC"])
    with _start(store, port, ["--uvicorn-opts=--log-level=warning"], {}) as server:
        try:
            while server.poll() is None and not is_healthy(port):
                time.sleep(0.2)
            for found in (each for each in experiments if each.name != "Default" and server.poll() is None):
                view = f"&viewStateShareKey={BRIEF}" * (VIEW_TAG in found.tags)
                logger.info(
                    "The runs of %s: %s", found.name, RUNS_PAGE.format(port, found.experiment_id) + view
                )
            return server.wait()
        finally:
            server.terminate()


def start_guarded_server(folder: Path, port: int, password: str) -> subprocess.Popen[bytes]:
    """A server whose records are in `folder`, and which answers only `USER` with `password`."""
    settings = folder / "mlflow-auth.ini"
    settings.write_text(
        f"[mlflow]\ndefault_permission = NO_PERMISSIONS\nauth_cache_ttl_seconds = 60\n"
        f"database_uri = sqlite:///{folder}/mlflow-users.db\n".replace("%", "%%"),
        encoding="utf-8",
    )
    environment = {
        "MLFLOW_AUTH_CONFIG_PATH": str(settings),
        "MLFLOW_AUTH_ADMIN_USERNAME": USER,
        "MLFLOW_AUTH_ADMIN_PASSWORD": password,
        "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex(32),
    }
    return _start(f"sqlite:///{folder}/mlflow.db", port, ["--app-name", "basic-auth"], environment)


def is_healthy(port: int) -> bool:
    # Not urllib, which would go by way of a proxy in the environment.
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == HTTPStatus.OK
    return False


def _start(store: str, port: int, options: list[str], settings: Mapping[str, str]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    if root := artifact_root(store):
        command += ["--artifacts-destination", root]
    # The store goes by environment: a command line, with any password in it, is public.
    environment = SETTINGS | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | dict(os.environ)
    return subprocess.Popen(
        [*command, *options], env={**environment, **settings, "MLFLOW_BACKEND_STORE_URI": store}
    )
