"""What is slow to compute, kept under the hash of all that it depends on."""

import hashlib
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from filelock import FileLock

from fairray.errors import UserError
from fairray.files import atomically, cache_folder

# The cache's folders, and what each holds.
KINDS = {
    "surveys": "what checking found in each image",
    "pixels": "decoded and resized images",
    "features": "the output of frozen towers",
    "fetched": "copies of what lies on S3 or GCS",
    "demo": "the demo's simulated data",
}
# Nothing else is ever removed: FAIRRAY_CACHE may name a folder that holds other things too.
_ENTRY = re.compile(r"(\.partial-[0-9a-f]{8}-)?(?P<key>[0-9a-f]{32})(\.arrow)?")


def cached(
    kind: str,
    ingredients: Iterable[bytes],
    write: Callable[[Path], object],
    is_valid: Callable[[Path], bool],
    suffix: str = "",
) -> Path:
    """The file or folder that `write` makes. Concurrent runs make it once, and a kill leaves none."""
    key = hashlib.sha256()
    for ingredient in ingredients:
        key.update(hashlib.sha256(ingredient).digest())
    path = cache_folder() / kind / f"{key.hexdigest()[:32]}{suffix}"
    if is_valid(path):
        return path
    try:
        # Private, since it holds patients' images.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with lock_of(path):
            if not is_valid(path):
                for abandoned in path.parent.glob(f".partial-*-{path.name}"):
                    remove(abandoned)
                with atomically(path) as scratch:
                    write(scratch)
    except OSError as error:
        raise UserError(
            f"cannot write the cache in {path.parent}: {error.strerror}; free some space "
            "(fairray cache clear), or set FAIRRAY_CACHE to another folder"
        ) from None
    return path


def entries(kind: str) -> Iterator[Path]:
    """Whole entries, and those that are being written or were abandoned."""
    return (path for path in sorted((cache_folder() / kind).glob("*")) if _ENTRY.fullmatch(path.name))


def lock_of(entry: Path) -> FileLock:
    """Held while the entry is written. The system releases it when its holder dies."""
    found = _ENTRY.fullmatch(entry.name)
    assert found
    return FileLock(entry.with_name(f"{found['key']}.lock"))


def remove(entry: Path) -> None:
    if entry.is_dir():
        # Under another name first, so that a kill cannot leave a part that passes for the whole.
        whole = not entry.name.startswith(".")
        shutil.rmtree(entry.rename(entry.with_name(f".partial-00000000-{entry.name}")) if whole else entry)
    else:
        entry.unlink(missing_ok=True)
