"""The term of the loss that a user wrote, and names as `train.own_loss`."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from fairray.config import Job
from fairray.errors import UserError


def own_loss_of(job: Job) -> Callable[..., Any] | None:
    try:
        return resolve_name(job.train.own_loss) if job.train.own_loss else None
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"train.own_loss is {job.train.own_loss}, but {error}; install its module where the command "
            "runs and on every worker, or add its folder to PYTHONPATH"
        ) from None


def own_loss_fingerprint(job: Job) -> str | None:
    """A digest of its module's file, since the code can change under one name. A notebook has no file."""
    if not (job.train.epochs and own_loss_of(job)):
        return None
    file = getattr(resolve_name(str(job.train.own_loss).partition(":")[0]), "__file__", None)
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:32] if file else None
