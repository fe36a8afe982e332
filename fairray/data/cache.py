"""Arrays that are slow to compute, kept under the hash of all that they depend on."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from filelock import FileLock

from fairray.errors import UserError
from fairray.files import atomically, cache_folder


def cached_array(kind: str, ingredients: Iterable[bytes], compute: Callable[[], np.ndarray]) -> Path:
    """The `.npy` file of `compute()`. Concurrent runs compute it once; a damaged file is computed again."""
    key = hashlib.sha256()
    for ingredient in ingredients:
        key.update(hashlib.sha256(ingredient).digest())
    path = cache_folder() / kind / f"{key.hexdigest()[:32]}.npy"
    if _is_whole(path):
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not _is_whole(path):
                with atomically(path) as scratch:
                    np.save(scratch, compute())
    except OSError as error:
        raise UserError(
            f"cannot write the cache in {path.parent}: {error.strerror}; set FAIRRAY_CACHE"
        ) from None
    return path


def _is_whole(path: Path) -> bool:
    try:
        np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return False
    return True
