"""A private Ray cluster on this machine: on loopback, behind a token, and with no contact outside."""

import logging
import os
import secrets
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
REAL_HOME = "FAIRRAY_REAL_HOME"
SETTINGS = {
    # Binds Ray's servers to 127.0.0.1, and stops it finding its address by way of a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    # One for the process: Ray keeps the first token that it reads.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    # Under `uv run`, Ray would copy the working directory, data and all.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # Tune would take over Ctrl-C, and insist on a metric in every result.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    # A trial's driver reserves no GPU, but must see whether there are any.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
}
KEPT_LOGS = ("raylet.err", "gcs_server.err", "worker-*.err", "worker-*.out")


@contextmanager
def local_cluster(log_file: Path) -> Iterator[None]:
    """Ray's own output goes to `log_file`. On the way out, every process that Ray started is ended."""
    earlier_children = set(psutil.Process().children(recursive=True))
    # Ray's sockets go here, and a socket's path ends at 107 bytes.
    scratch = Path(
        tempfile.mkdtemp(prefix="fairray-", dir=None if len(tempfile.gettempdir()) < 20 else "/tmp")
    )
    with _environment(SETTINGS):
        import ray

        try:
            with _logging_to(log_file):
                _start(scratch)
                yield
        finally:
            started = set(psutil.Process().children(recursive=True)) - earlier_children
            ray.shutdown()
            _end(started)
            _keep_logs(scratch / "session_latest" / "logs", log_file)
            shutil.rmtree(scratch, ignore_errors=True)


def restore_home() -> None:
    """Call first in a worker, which inherits the home that Ray's daemons were given."""
    os.environ["HOME"] = os.environ.get(REAL_HOME, os.environ["HOME"])


def _start(scratch: Path) -> None:
    import ray
    from ray._private import ray_constants

    # Read from the environment on import, which the caller's program may have done already.
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Without this file in its home, Ray's head asks cloud-metadata addresses where it runs.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    with _environment(
        {REAL_HOME: str(Path.home()), "PYTHONUSERBASE": site.getuserbase(), "HOME": str(scratch)}
    ):
        ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            configure_logging=False,
            _temp_dir=str(scratch),
        )


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def _logging_to(log_file: Path) -> Iterator[None]:
    logger, handler = logging.getLogger("ray"), logging.FileHandler(log_file, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    before, logger.handlers = logger.handlers, [handler]
    try:
        yield
    finally:
        logger.handlers = before
        handler.close()


def _end(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(list(processes), timeout=1)


def _keep_logs(logs: Path, log_file: Path) -> None:
    with suppress(OSError), log_file.open("ab") as kept:
        for path in (path for pattern in KEPT_LOGS for path in sorted(logs.glob(pattern))):
            kept.write(f"\n== {path.name}\n".encode() + path.read_bytes())
