"""A Ray cluster that was there before this command, on one of whose nodes it runs."""

import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fairray
from fairray.errors import RunError, UserError
from fairray.folder import RunFolder
from fairray.ray_job import VERSION_KEY, ray_job_metadata
from fairray.runtime.environment import TRAINING_SETTINGS, environment, keeping_sigterm, logging_to

PROBE_SECONDS = 120


def is_present() -> bool:
    """An http:// address is that of a Jobs server, which is for `submit`."""
    address = os.environ.get("RAY_ADDRESS", "")
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return connected or (address not in ("", "local") and "://" not in address)


@contextmanager
def joined(folder: RunFolder) -> Iterator[None]:
    """Leaving ends this command's workers, and nothing else. A caller's own connection is left open."""
    if (submitted_with := ray_job_metadata().get(VERSION_KEY, fairray.__version__)) != fairray.__version__:
        raise UserError(
            f"the cluster has fairray {fairray.__version__}, and the job was submitted with "
            f"{submitted_with}; install the same version on both"
        )
    # Not the folder's own log yet: the folder may turn out to be another job's.
    with environment(TRAINING_SETTINGS), tempfile.NamedTemporaryFile() as log, logging_to(Path(log.name)):
        import ray

        ours = not ray.is_initialized()
        try:
            if ours:
                _connect()
            _require_visible(folder)
            yield
        finally:
            if ours:
                ray.shutdown()
            if folder.job_file.exists():
                with suppress(OSError), folder.ray_log.open("ab") as kept:
                    kept.write(log.read())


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


def _require_visible(folder: RunFolder) -> None:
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
