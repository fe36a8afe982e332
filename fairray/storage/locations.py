"""A location is a path on this machine, or an s3:// or gs:// URI that pyarrow reaches."""

import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from fairray.errors import RunError, UserError, quoted
from fairray.storage.checksums import CHUNK_BYTES
from fairray.storage.files import require_new

if TYPE_CHECKING:
    from pyarrow.fs import FileInfo

PARALLEL_DOWNLOADS = 16
TIMEOUT_SECONDS = 10


def is_uri(location: str | Path) -> bool:
    return "://" in str(location)


def check_uri(uri: str) -> None:
    scheme, _, rest = uri.partition("://")
    # Not quoted back: it may hold a secret.
    if "@" in rest.partition("/")[0] or "?" in rest:
        raise UserError(f"a {scheme}:// URI holds credentials or options; give those in the environment")
    if scheme not in ("s3", "gs") or not rest.strip("/"):
        raise UserError(f"{uri}: give a path, s3://BUCKET/PATH or gs://BUCKET/PATH")


@dataclass(frozen=True)
class Remote:
    """A file, or a folder whose files are named by their paths within it."""

    uri: str
    filesystem: Any
    root: str

    @classmethod
    def at(cls, uri: str) -> "Remote":
        check_uri(uri)
        scheme, _, root = uri.rstrip("/").partition("://")
        return cls(uri.rstrip("/"), _s3(root.partition("/")[0]) if scheme == "s3" else _gcs(), root)

    def files(self) -> dict[str, "FileInfo"]:
        """Empty if there is nothing here; a single file has the name ""."""
        from pyarrow.fs import FileSelector

        if (info := self.filesystem.get_file_info(self.root)).is_file:
            return {"": info}
        found = self.filesystem.get_file_info(FileSelector(self.root, allow_not_found=True, recursive=True))
        named = {info.path[len(self.root) + 1 :]: info for info in found if info.is_file}
        # A bucket allows names that would lead out of the folder they are copied to.
        return {name: info for name, info in named.items() if name[0] != "/" and ".." not in name.split("/")}

    def is_folder(self) -> bool:
        from pyarrow.fs import FileType

        return self.filesystem.get_file_info(self.root).type == FileType.Directory

    def children(self) -> dict[str, bool]:
        """What lies directly in the folder, and whether each is a folder."""
        from pyarrow.fs import FileSelector

        found = self.filesystem.get_file_info(FileSelector(self.root, allow_not_found=True))
        return {info.base_name: not info.is_file for info in found}

    def read(self, name: str) -> bytes | None:
        try:
            # A stream would be asked for in many small pieces.
            with self.filesystem.open_input_file(self._path(name)) as file:
                return file.read()
        except FileNotFoundError:
            return None

    def write(self, name: str, source: BinaryIO) -> None:
        with self.filesystem.open_output_stream(self._path(name), compression=None) as stream:
            shutil.copyfileobj(source, stream, CHUNK_BYTES)

    def delete(self, name: str) -> None:
        self.filesystem.delete_file(self._path(name))

    def download(self, names: list[str], target: Path) -> None:
        with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            list(pool.map(self.download_file, names, (target / name for name in names)))

    def download_file(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            self.filesystem.open_input_stream(self._path(name), compression=None) as stream,
            target.open("wb") as file,
        ):
            shutil.copyfileobj(stream, file, CHUNK_BYTES)

    def _path(self, name: str) -> str:
        return posixpath.join(self.root, name) if name else self.root


@contextmanager
def new_file(location: str) -> Iterator[Path]:
    """Refuses one that exists. Yields the path to write, from which a URI gets the file at the end."""
    if not is_uri(location):
        require_new(path := Path(location))
        yield path
        return
    with reaching(location):
        if (remote := Remote.at(location)).files():
            raise UserError(f"cannot write {location}: it exists; choose another name")
    with tempfile.TemporaryDirectory() as folder:
        yield (path := Path(folder, "file"))
        with reaching(location), path.open("rb") as file:
            remote.write("", file)


@contextmanager
def reaching(uri: str, *, names_files: bool = False) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        why = quoted(reason(error)) if names_files else reason(error)
        raise RunError(f"cannot use {uri}: {why}. Check the connection and the credentials.") from None


def reason(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")


def _s3(bucket: str) -> Any:
    from pyarrow import fs

    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint or "AWS_ACCESS_KEY_ID" in os.environ:
        # The SDK would ask the cloud-metadata address for a role and a region that it does not need.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        connect_timeout=TIMEOUT_SECONDS / 2,
        request_timeout=TIMEOUT_SECONDS,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=2),
    )


def _gcs() -> Any:
    from pyarrow import fs

    return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=TIMEOUT_SECONDS))
