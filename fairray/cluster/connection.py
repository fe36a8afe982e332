"""Connects to Ray: a private cluster on this machine, or a shared one that was there before this command."""

import os
import secrets
import shutil
import site
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import fairray
from fairray.cluster import ray_internals
from fairray.cluster.environment import (
    REAL_HOME,
    STOPPING_SETTINGS,
    TRAINING_SETTINGS,
    environment,
    keeping_sigterm,
    logging_to,
)
from fairray.cluster.reaper import end, reaped
from fairray.config.environment import VERSION_KEY, ray_job_metadata
from fairray.errors import RunError, UserError
from fairray.storage.folder import RunFolder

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
PROBE_SECONDS = 120


@contextmanager
def local_cluster(
    log_file: Path, *, token: str = TOKEN, jobs_port: int | None = None, cores: int | None = None
) -> Iterator[None]:
    """On loopback, behind a token, and with no contact outside.

    Ray's own output goes to `log_file`. On the way out, or after a kill, every process of Ray's is ended.
    """
    earlier_children = set(psutil.Process().children(recursive=True))
    # A socket's path ends at 107 bytes. Ray opens its folder to all users, so that lies in a private one.
    private = Path(
        tempfile.mkdtemp(prefix="fairray-", dir=None if len(tempfile.gettempdir()) < 20 else "/tmp")
    )
    (scratch := private / "r").mkdir()
    with (
        environment(TRAINING_SETTINGS | STOPPING_SETTINGS | SETTINGS | {"RAY_AUTH_TOKEN": token}),
        reaped(private) as has_started,
    ):
        import ray

        try:
            with logging_to(log_file):
                _start(scratch, jobs_port, cores)
                has_started()
                yield
        finally:
            started = set(psutil.Process().children(recursive=True)) - earlier_children
            ray.shutdown()
            end(started)
            _keep_logs(scratch / "session_latest" / "logs", log_file)
            shutil.rmtree(private, ignore_errors=True)


@keeping_sigterm()
def _start(scratch: Path, jobs_port: int | None, cores: int | None) -> None:
    import ray

    # Without this file in its home, Ray's head asks cloud-metadata addresses where it runs.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    with environment(
        {REAL_HOME: str(Path.home()), "PYTHONUSERBASE": site.getuserbase(), "HOME": str(scratch)}
    ):
        ray_internals.start_on_loopback(
            scratch,
            num_cpus=cores,
            include_dashboard=jobs_port is not None,
            dashboard_port=jobs_port,
            log_to_driver=False,
            configure_logging=False,
        )
    # Without this file, a submitted job joins whichever cluster it finds among the machine's processes.
    (scratch / "ray_current_cluster").write_text(ray.get_runtime_context().gcs_address)


def _keep_logs(logs: Path, log_file: Path) -> None:
    with suppress(OSError), log_file.open("ab") as kept:
        for path in (path for pattern in KEPT_LOGS for path in sorted(logs.glob(pattern))):
            kept.write(f"\n== {path.name}\n".encode() + path.read_bytes())


def is_shared() -> bool:
    """Whether a cluster is there already. An http:// address is a Jobs server's, which is for `submit`."""
    address = os.environ.get("RAY_ADDRESS", "")
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return connected or (address not in ("", "local") and "://" not in address)


@contextmanager
def private_cluster(folder: RunFolder | None) -> Iterator[None]:
    with _log_for(folder) as log, local_cluster(log):
        yield


@contextmanager
def _log_for(folder: RunFolder | None) -> Iterator[Path]:
    """It joins the folder's own at the end: until the job has claimed that, it may be another job's."""
    with tempfile.NamedTemporaryFile() as log:
        try:
            yield Path(log.name)
        finally:
            if folder and folder.job_file.exists():
                with suppress(OSError), folder.ray_log.open("ab") as kept:
                    kept.write(log.read())


@contextmanager
def shared_cluster(folder: RunFolder | None) -> Iterator[None]:
    """Leaving ends this command's workers, and nothing else. A caller's own connection is left open."""
    if (submitted_with := ray_job_metadata().get(VERSION_KEY, fairray.__version__)) != fairray.__version__:
        raise UserError(
            f"the cluster has fairray {fairray.__version__}, and the job was submitted with "
            f"{submitted_with}; install the same version on both"
        )
    with environment(TRAINING_SETTINGS), _log_for(folder) as log, logging_to(log):
        import ray

        ours = not ray.is_initialized()
        try:
            if ours:
                _connect()
            if folder:
                require_visible(folder)
            yield
        finally:
            if ours:
                ray.shutdown()


@keeping_sigterm()
def _connect() -> None:
    import ray

    try:
        ray.init(log_to_driver=False, configure_logging=False, runtime_env={"env_vars": TRAINING_SETTINGS})
    except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        raise RunError(
            f"cannot join the Ray cluster at RAY_ADDRESS={os.environ['RAY_ADDRESS']}: "
            f"{' '.join(str(error).split())[:300]} Run this on one of its nodes, or use fairray submit."
        ) from None


def require_visible(folder: RunFolder) -> None:
    """Results on one node's disk are lost with that node, and a user looks for them in vain elsewhere."""
    import ray

    others = {
        node["NodeID"]: node["NodeManagerAddress"]
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != ray.get_runtime_context().get_node_id()
    }
    fix = "give --out a folder that all nodes share, or an s3:// or gs:// URI"
    if not folder.uri and "runtime_resources" in folder.path.parts:
        raise UserError(f"{folder} is in the Ray job's working directory, which Ray deletes; {fix}")
    if folder.uri or not others:
        return
    place = next(path for path in (folder.path, *folder.path.parents) if path.is_dir())
    probe = place / f".probe-{uuid.uuid4().hex}"
    try:
        probe.touch()
        exists = ray.remote(num_cpus=0)(lambda: probe.exists())
        asked = [exists.options(label_selector={"ray.io/node-id": node}).remote() for node in others]
        answered, _ = ray.wait(asked, num_returns=len(asked), timeout=PROBE_SECONDS)
        blind = [
            address
            for address, answer in zip(others.values(), asked, strict=True)
            if answer in answered and not ray.get(answer)
        ]
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}; {fix}") from None
    finally:
        with suppress(OSError):
            probe.unlink()
    if blind:
        raise UserError(
            f"{folder} is not visible to every node ({', '.join(blind[:5])} cannot see it); {fix}"
        )
