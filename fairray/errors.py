"""The failures that the command line reports in one message, without a traceback."""


class UserError(ValueError):
    """A mistake in a job, its data or a command; the message names the place and the fix. Exit status 2."""


class RunError(RuntimeError):
    """A valid job that could not be finished. Exit status 1."""


class WorkerFailure(Exception):
    """A worker died, or failed in a way that is not known to repeat itself. Another is started."""

    @classmethod
    def of(cls, cause: BaseException) -> "WorkerFailure":
        return cls(f"a worker failed with {type(cause).__name__}: {' '.join(str(cause).split())[:200]}")
