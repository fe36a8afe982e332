"""The term of the loss that a user wrote, and names as `train.own_loss`."""

import hashlib
import inspect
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
    """Of the files that name and define it, since code can change under one name. A notebook has none."""
    if not (job.train.epochs and (own_loss := own_loss_of(job))):
        return None
    modules = resolve_name(str(job.train.own_loss).partition(":")[0]), inspect.getmodule(own_loss)
    files = [file for module in dict.fromkeys(modules) if (file := getattr(module, "__file__", None))]
    code = b"".join(Path(file).read_bytes() for file in files)
    return hashlib.sha256(code).hexdigest()[:32] if code else None
