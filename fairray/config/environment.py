"""What the environment tells a command of the Ray job that it is the entrypoint of."""

import getpass
import json
import os
from pathlib import Path

# Keys of a Ray job's metadata.
VERSION_KEY, USER_KEY, COMMAND_KEY = "fairray_version", "fairray_user", "fairray_command"
RUN_LINE = "MLflow: run {run_id} in {uri}"


def ray_job_metadata() -> dict[str, str]:
    return json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("metadata") or {}


def ray_job_id() -> str | None:
    return ray_job_metadata().get("job_submission_id")


def user_name() -> str:
    """The account that gave the command. In a submitted job, that is not the account that runs it."""
    try:
        return ray_job_metadata().get(USER_KEY) or getpass.getuser()
    except (KeyError, OSError):
        # A container's user may have no name.
        return str(os.getuid())


def local_runs_folder() -> Path:
    """./runs; but Ray deletes a job's working directory, so there it is a folder in the home."""
    return Path.home() / "fairray-runs" if ray_job_id() else Path("runs")
