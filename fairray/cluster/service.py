"""The whole service on one machine: a Ray head with its Jobs server, and MLflow, both on loopback.

One process holds both. A file in the service's folder names it first, and then its children.
"""

import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock

from fairray.cluster.connection import local_cluster
from fairray.cluster.reaper import end
from fairray.errors import RunError, UserError
from fairray.storage.files import read_json, to_json, write_json, write_text
from fairray.tracking.server import USER, is_healthy, start_guarded_server

HOST = "127.0.0.1"
DEFAULT_FOLDER = "fairray-service"
START_SECONDS, STOP_SECONDS = 300, 150
SECRETS_FILE, SHELL_FILE, STATE_FILE, LOG_FILE = "secrets.json", "env", "processes.json", "service.log"


def start_service(
    folder: str | Path = DEFAULT_FOLDER,
    *,
    port: int = 8265,
    mlflow_port: int = 5000,
    cores: int | None = None,
) -> dict[str, str]:
    """Start the service in the background. Returns the environment of its clients, which is also in `env`.

    The runs and the records stay in `folder` from one start to the next.
    """
    folder = Path(folder).expanduser().absolute()
    _prepare(folder)
    if _living(folder):
        raise UserError(f"the service of {folder} is running; `fairray service stop` ends it")
    for number, option in ((port, "--port"), (mlflow_port, "--mlflow-port")):
        if _is_taken(number) or port == mlflow_port:
            raise UserError(f"port {number} is in use; choose another with {option}")
    settings = read_json(folder / SECRETS_FILE) | {
        "RAY_ADDRESS": f"http://{HOST}:{port}",
        "RAY_AUTH_MODE": "token",
        "MLFLOW_TRACKING_URI": f"http://{HOST}:{mlflow_port}",
        "MLFLOW_TRACKING_USERNAME": USER,
    }
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in settings.items())
    write_text(folder / SHELL_FILE, exports, private=True)
    (folder / STATE_FILE).unlink(missing_ok=True)
    # Jobs inherit this environment, and must find the `fairray` that started the service.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    inherited = {"FAIRRAY_RUNS": str(folder / "runs"), **os.environ, **settings, "PATH": path}
    with (folder / LOG_FILE).open("ab") as log:
        holder = subprocess.Popen(
            [sys.executable, "-m", __name__, str(port), str(mlflow_port), str(cores or 0)],
            cwd=folder,
            env={name: value for name, value in inherited.items() if name != "RAY_ADDRESS"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    deadline = time.monotonic() + START_SECONDS
    try:
        while not (folder / STATE_FILE).exists():
            if holder.poll() is not None or time.monotonic() > deadline:
                raise RunError(f"the service did not start; {folder / LOG_FILE} says why")
            time.sleep(0.2)
    except BaseException:
        holder.terminate()
        holder.wait()
        raise
    return settings


def stop_service(folder: str | Path = DEFAULT_FOLDER) -> bool:
    """Stop its jobs so that they can be resumed, then its own processes. Returns whether it was running."""
    folder = Path(folder).expanduser().absolute()
    if not (folder / SECRETS_FILE).exists():
        raise UserError(f"{folder} is not a service's folder; give the one it was started with, by --dir")
    living = _living(folder)
    doomed = set(living)
    for process in living:
        with suppress(psutil.NoSuchProcess):
            doomed.update(process.children(recursive=True))
            if process.pid == read_json(folder / STATE_FILE)[0][0]:
                process.terminate()
                deadline = time.monotonic() + STOP_SECONDS
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.1)
    end(doomed)
    (folder / STATE_FILE).unlink(missing_ok=True)
    return bool(living)


def _prepare(folder: Path) -> None:
    try:
        if not (folder / SECRETS_FILE).exists():
            if folder.exists() and any(folder.iterdir()):
                raise UserError(f"{folder} exists and is not a service's folder; choose another with --dir")
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o700)
            drawn = {name: secrets.token_hex(32) for name in ("RAY_AUTH_TOKEN", "MLFLOW_TRACKING_PASSWORD")}
            write_text(folder / SECRETS_FILE, to_json(drawn), private=True)
            (folder / ".gitignore").write_text("*\n")
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}; choose another with --dir") from None


def _living(folder: Path) -> list[psutil.Process]:
    """The system gives an id out again, so a process counts only if it also started when ours did."""
    living = []
    for pid, started in read_json(folder / STATE_FILE) if (folder / STATE_FILE).exists() else []:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            if abs(process.create_time() - started) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def _is_taken(port: int) -> bool:
    with suppress(OSError), socket.create_server((HOST, port)):
        return False
    return True


def _hold(folder: Path, port: int, mlflow_port: int, cores: int) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    me = psutil.Process()
    mlflow = start_guarded_server(folder, mlflow_port, os.environ["MLFLOW_TRACKING_PASSWORD"])
    try:
        with local_cluster(
            folder / "ray.log", token=os.environ["RAY_AUTH_TOKEN"], jobs_port=port, cores=cores or None
        ):
            from fairray.cluster.ray_jobs import ENDED, JobsClient

            jobs = JobsClient(f"http://{HOST}:{port}")
            while not is_healthy(mlflow_port):
                if mlflow.poll() is not None:
                    raise RunError("MLflow's server ended")
                time.sleep(0.2)
            processes = [me, *me.children(recursive=True)]
            write_json(folder / STATE_FILE, [(process.pid, process.create_time()) for process in processes])
            with suppress(KeyboardInterrupt):
                threading.Event().wait()
            with ThreadPoolExecutor() as pool:
                pool.map(jobs.stop, [job["id"] for job in jobs.list() if job["status"] not in ENDED])
    finally:
        end(me.children(recursive=True))


if __name__ == "__main__":
    # Held to the end, so that two services never share a folder.
    with FileLock(".lock", timeout=0):
        _hold(Path.cwd(), *map(int, sys.argv[1:]))
