"""What lies in a bucket, on this machine: as a copy in the cache, or read by the object and not kept."""

import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from fairray.config.environment import ray_job_id
from fairray.errors import RunError, UserError
from fairray.storage.cache import entry_path, make_room, writing
from fairray.storage.cache_use import claim
from fairray.storage.checksums import checksum
from fairray.storage.files import private_folder, read_json, write_json
from fairray.storage.locations import PARALLEL_DOWNLOADS, Remote, is_uri, reaching

# An object's size and the time of its last change.
Version = list[int]
ENDPOINTS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_ROLE_ARN", "GOOGLE_APPLICATION_CREDENTIALS")


def local_path(location: str | Path, wanted: Callable[[str], bool] = lambda name: True) -> Path:
    """A path as it is. Of a URI there is one copy, which gets the `wanted` files that it lacks."""
    if not is_uri(location):
        if ray_job_id() and not Path(location).exists():
            raise UserError(
                f"{location} is not on the cluster's head node; put it on S3 or GCS, or in a folder "
                "that the cluster mounts at the same path"
            )
        return Path(location)
    with reaching(str(location)):
        versions = _versions(remote := Remote.at(str(location)))
    if not (names := sorted(filter(wanted, versions))):
        raise _absent(location)
    entry = entry_path("fetched", [remote.uri.encode()])
    claim([entry])
    path = entry / PurePosixPath(remote.root).name
    with writing(entry):
        private_folder(entry.parent)
        _bring_up_to_date(path, remote, versions, names)
    return path


def _bring_up_to_date(copy: Path, remote: Remote, versions: dict[str, Version], names: list[str]) -> None:
    """The record has each file's version and checksum. A file that it does not vouch for goes."""
    record, held = copy.with_name(".versions.json"), {}
    with suppress(FileNotFoundError, UserError):
        held = {name: of for name, of in read_json(record).items() if of[:-1] == versions.get(name)}
    for name in held.keys() & set(names):
        if not ((copy / name).is_file() and checksum(copy / name) == held[name][-1]):
            del held[name]
    kept = {place for name in held for place in (copy / name, *(copy / name).parents)}
    for path in sorted({copy, *copy.rglob("*")} - kept, reverse=True):
        path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)

    def fetch(name: str) -> None:
        with reaching(remote.uri, names_files=True):
            remote.download_file(name, copy / name)
        held[name] = [*versions[name], checksum(copy / name)]

    if lacking := [name for name in names if name not in held]:
        make_room(sum(versions[name][0] for name in lacking))
        try:
            with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
                list(pool.map(fetch, lacking))
        finally:
            write_json(record, held)


class ObjectFolder:
    """A folder in a bucket. It can be pickled, which leaves its connection and its listing behind."""

    def __init__(self, uri: str, access: object = None) -> None:
        self.uri, self._access = uri.rstrip("/"), access or _access()
        self.name = self.uri.rpartition("/")[2]
        self._remote: Remote | None = None
        self._versions: dict[str, Version] | None = None
        self._opening = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.uri, self._access)

    def __str__(self) -> str:
        return self.uri

    def versions(self) -> dict[str, Version]:
        """Of each object, by its name, as they were when this was first asked."""
        with self._opening, reaching(self.uri):
            self._versions = self._versions or _versions(self._connected())
        if not self._versions:
            raise _absent(self.uri)
        return self._versions

    def read(self, name: str) -> bytes | None:
        """None if there is no such object."""
        with reaching(self.uri, names_files=True):
            return self._connected().read(name)

    def is_within_reach(self) -> bool:
        """From a node that was sent this. One that is set up otherwise never asks: it might ask elsewhere."""
        with suppress(RunError), reaching(self.uri):
            return self._access == _access() and self._connected().is_folder()
        return False

    def _connected(self) -> Remote:
        with self._opening:
            self._remote = self._remote or Remote.at(self.uri)
            return self._remote


def object_folders(location: str) -> list[ObjectFolder]:
    """The folder that a URI names, or the several that its last part matches. None for a path or a file."""
    if not is_uri(location):
        return []
    parent, _, last = location.rstrip("/").rpartition("/")
    with reaching(location):
        if not re.search(r"[*?]", last):
            return [ObjectFolder(location)] if Remote.at(location).is_folder() else []
        found = {name: kind for name, kind in Remote.at(parent).children().items() if fnmatchcase(name, last)}
    are_folders = len(found) > 1 and all(found.values())
    return [ObjectFolder(f"{parent}/{name}") for name in sorted(found)] if are_folders else []


def _access() -> object:
    """Where this process would ask and by what kind of credentials, without a secret."""
    return [*map(os.environ.get, ENDPOINTS), *(name in os.environ for name in CREDENTIALS)]


def _versions(remote: Remote) -> dict[str, Version]:
    return {name: [info.size, info.mtime_ns] for name, info in remote.files().items()}


def _absent(location: object) -> UserError:
    return UserError(f"{location}: there is no such file or folder; check the bucket and the path")
