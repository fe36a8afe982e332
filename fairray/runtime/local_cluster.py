"""A private Ray cluster on this machine: on loopback, behind a token, and with no contact outside."""

import secrets
import shutil
import site
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fairray.runtime.environment import REAL_HOME, TRAINING_SETTINGS, environment, keeping_sigterm, logging_to

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
# One for the process: Ray keeps the first token that it reads.
TOKEN = secrets.token_hex(32)
SETTINGS = {
    # Binds Ray's servers to 127.0.0.1, and stops it finding its address by way of a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # The Jobs server would still report that reports are off.
    "RAY_USAGE_STATS_REPORT_URL": "nowhere:",
    "RAY_AUTH_MODE": "token",
    # A trial's driver reserves no GPU, but must see whether there are any.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
}
KEPT_LOGS = ("raylet.err", "gcs_server.err", "dashboard.err", "worker-*.err", "worker-*.out")


@contextmanager
def local_cluster(
    log_file: Path, *, token: str = TOKEN, jobs_port: int | None = None, cores: int | None = None
) -> Iterator[None]:
    """Ray's own output goes to `log_file`. On the way out, every process that Ray started is ended."""
    earlier_children = set(psutil.Process().children(recursive=True))
    # Ray's sockets go here, and a socket's path ends at 107 bytes.
    scratch = Path(
        tempfile.mkdtemp(prefix="fairray-", dir=None if len(tempfile.gettempdir()) < 20 else "/tmp")
    )
    with environment(TRAINING_SETTINGS | SETTINGS | {"RAY_AUTH_TOKEN": token}):
        import ray

        try:
            with logging_to(log_file):
                _start(scratch, jobs_port, cores)
                yield
        finally:
            started = set(psutil.Process().children(recursive=True)) - earlier_children
            ray.shutdown()
            end(started)
            _keep_logs(scratch / "session_latest" / "logs", log_file)
            shutil.rmtree(scratch, ignore_errors=True)


def end(processes: Iterable[psutil.Process]) -> None:
    processes = list(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)


@keeping_sigterm()
def _start(scratch: Path, jobs_port: int | None, cores: int | None) -> None:
    import ray
    from ray._private import ray_constants

    # Read from the environment on import, which the caller's program may have done already.
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Without this file in its home, Ray's head asks cloud-metadata addresses where it runs.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    with environment(
        {REAL_HOME: str(Path.home()), "PYTHONUSERBASE": site.getuserbase(), "HOME": str(scratch)}
    ):
        ray.init(
            address="local",
            num_cpus=cores,
            include_dashboard=jobs_port is not None,
            dashboard_port=jobs_port,
            log_to_driver=False,
            configure_logging=False,
            _temp_dir=str(scratch),
        )
    # Without this file, a submitted job joins whichever cluster it finds among the machine's processes.
    (scratch / "ray_current_cluster").write_text(ray.get_runtime_context().gcs_address)


def _keep_logs(logs: Path, log_file: Path) -> None:
    with suppress(OSError), log_file.open("ab") as kept:
        for path in (path for pattern in KEPT_LOGS for path in sorted(logs.glob(pattern))):
            kept.write(f"\n== {path.name}\n".encode() + path.read_bytes())
