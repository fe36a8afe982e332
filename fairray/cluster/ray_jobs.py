"""A client of Ray's Jobs server, whose failures are messages that come within seconds."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import ray
import requests

from fairray.cluster import ray_internals
from fairray.cluster.environment import STOPPING_SETTINGS, environment, logging_to
from fairray.config.environment import COMMAND_KEY, RUN_LINE, USER_KEY
from fairray.errors import RunError, UserError

CONNECT_SECONDS, ANSWER_SECONDS, GREETING_SECONDS = 5, 120, 8
POLL_SECONDS = 2
ENDED = ("succeeded", "failed", "stopped")
COMMAND_NOT_FOUND = 127
JobStatus = dict[str, Any]


class JobsClient:
    """Lists, follows and stops the jobs at `address`, by default RAY_ADDRESS, with Ray's own token."""

    def __init__(self, address: str | None = None) -> None:
        self.address = (address or os.environ.get("RAY_ADDRESS") or "").rstrip("/")
        url = urlparse(self.address)
        if url.scheme not in ("http", "https") or "@" in url.netloc:
            raise UserError(
                "give the Jobs server's URL, as in http://127.0.0.1:8265, with --address or in RAY_ADDRESS, "
                "and its token in RAY_AUTH_TOKEN; `fairray service start` runs one on this machine"
            )
        # Ray would let the environment overrule the address that it is given.
        with self._talking(), environment({"RAY_API_SERVER_ADDRESS": self.address}):
            self._client, self._their_ray = ray_internals.jobs_client(
                self.address, CONNECT_SECONDS, GREETING_SECONDS, ANSWER_SECONDS
            )

    def require_our_ray(self) -> None:
        if self._their_ray.split(".")[:2] != ray.__version__.split(".")[:2]:
            raise UserError(
                f"the cluster at {self.address} runs Ray {self._their_ray}, and this fairray needs Ray "
                f"{ray.__version__}; install the same fairray on both"
            )

    def send(self, identity: str, command: str, folder: Path, metadata: Mapping[str, str]) -> None:
        """Run `command` in a copy of `folder`."""
        # Ray refuses an empty folder.
        files = {"working_dir": str(folder)} if any(folder.iterdir()) else {}
        with self._talking(), logging_to(Path(os.devnull)):
            self._client.submit_job(
                entrypoint=command,
                submission_id=identity,
                runtime_env={**files, "env_vars": STOPPING_SETTINGS},
                metadata=dict(metadata),
            )

    def list(self) -> list[JobStatus]:
        """Every submitted job, newest first."""
        with self._talking():
            jobs = [job for job in self._client.list_jobs() if job.submission_id]
        return [_status(job) for job in sorted(jobs, key=lambda job: -(job.start_time or 0))]

    def status(self, identity: str) -> JobStatus:
        """With the job's MLflow run, once it has one, and its error if it failed."""
        job, log = self._info(identity), self.logs(identity)
        runs = re.findall("^" + RUN_LINE.format(run_id=r"(\w+)", uri="(.+)") + "$", log, re.MULTILINE)
        status = _status(job) | dict(
            zip(("mlflow_run", "mlflow_uri"), runs[-1] if runs else (), strict=False)
        )
        return status | ({"error": _error(job, log)} if status["status"] == "failed" else {})

    def logs(self, identity: str) -> str:
        with self._talking(identity):
            return self._client.get_job_logs(identity)

    def wait(self, identity: str, on_log: Callable[[str], None] | None = None) -> JobStatus:
        """The job's final status. `on_log` gets its log, piece by piece."""
        shown = 0
        while True:
            ended = _status(self._info(identity))["status"] in ENDED
            if on_log and (new := self.logs(identity)[shown:]):
                on_log(new)
                shown += len(new)
            if ended:
                return self.status(identity)
            time.sleep(POLL_SECONDS)

    def stop(self, identity: str) -> JobStatus:
        """Returns once the job has closed its records. Submitting it again resumes it."""
        with self._talking(identity):
            self._client.stop_job(identity)
        return self.wait(identity)

    def _info(self, identity: str) -> Any:
        with self._talking(identity):
            return self._client.get_job_info(identity)

    @contextmanager
    def _talking(self, identity: str | None = None) -> Iterator[None]:
        unknown = UserError(f"{self.address} has no job {identity!r}; `fairray jobs list` shows the ids")
        if identity is not None and not re.fullmatch(r"\w[\w.-]*", identity):
            raise unknown
        try:
            yield
        except ray.exceptions.AuthenticationError as error:
            problem = "refused the token" if "Authentication failed" in str(error) else "needs a token"
            raise UserError(
                f"the Jobs server at {self.address} {problem}; put the cluster's in RAY_AUTH_TOKEN, "
                "or name its file in RAY_AUTH_TOKEN_PATH"
            ) from None
        except (ConnectionError, requests.ConnectionError, requests.Timeout):
            if identity:
                raise RunError(
                    f"lost the connection to {self.address}; the job goes on: fairray jobs status {identity}"
                ) from None
            raise UserError(
                f"no Jobs server answers at {self.address}; check the address, and that the cluster is up"
            ) from None
        except (RuntimeError, requests.RequestException, KeyError) as error:
            if identity and "status code 404" in str(error):
                raise unknown from None
            raise RunError(
                f"{self.address} does not answer as a Ray Jobs server: {' '.join(str(error).split())[:300]}"
            ) from None


def require_success(status: JobStatus) -> None:
    """Raise what the job itself ended with."""
    if status["status"] == "stopped":
        raise RunError(f"job {status['id']} was stopped; submit it again to resume it")
    if status["status"] == "failed":
        kind = UserError if status["exit_status"] == 2 else RunError
        raise kind(f"job {status['id']} failed on the cluster: {status['error']}")


def _status(job: Any) -> JobStatus:
    def moment(milliseconds: int | None) -> str | None:
        return datetime.fromtimestamp(milliseconds // 1000, UTC).isoformat() if milliseconds else None

    # A job from plain `ray job submit` has none.
    metadata = job.metadata or {}
    return {
        "id": job.submission_id,
        "user": metadata.get(USER_KEY),
        "status": job.status.lower(),
        "started": moment(job.start_time),
        "ended": moment(job.end_time),
        "exit_status": job.driver_exit_code,
        "command": metadata.get(COMMAND_KEY, job.entrypoint),
    }


def _error(job: Any, log: str) -> str:
    if job.driver_exit_code == COMMAND_NOT_FOUND:
        return "the head node has no `fairray` command; install fairray on every node"
    if job.driver_exit_code in (1, 2) and "\nError: " in log:
        return log.rpartition("\nError: ")[2].strip()
    first_line = (job.message or "").partition("\n")[0].partition(", last available")[0]
    return f"{first_line.rstrip('.')}. See: fairray jobs logs {job.submission_id}"
