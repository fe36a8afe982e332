"""Images by name, from folders, buckets, tars and zips, or from a pattern of them."""

import hashlib
import threading
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from fairray.config.data import Decoding
from fairray.data.images.decoding import decode
from fairray.data.images.files import (
    NO_SUCH_IMAGE,
    BucketObject,
    File,
    LooseFile,
    Place,
    are_within_reach,
    files_in,
    normalized,
)
from fairray.data.images.index import Index
from fairray.data.images.picture import BadImage
from fairray.errors import UserError, quoted
from fairray.storage.fetching import ObjectFolder

SEARCHED_NAMES = 100_000


def load_image(path: str | Path, decoding: Decoding | Mapping[str, Any] | None = None) -> Image.Image:
    """A file as training sees it: upright, in 8-bit RGB. An exported model records its `decoding`."""
    try:
        return decode(LooseFile(Path(), str(path)).read(), Decoding.model_validate(decoding or {})).image
    except BadImage as error:
        raise UserError(f"{quoted(path)}: {error}") from None


class ImageStore:
    """Can be pickled, which leaves its index behind."""

    def __init__(self, location: Place | Sequence[Place], decoding: Decoding | None = None) -> None:
        self._locations = (location,) if isinstance(location, Place) else tuple(dict.fromkeys(location))
        if not self._locations:
            raise UserError("data.images is an empty list; name a folder or an archive")
        first, *others = self._locations
        self.location: Any = self._locations if others else first
        self.decoding = decoding or Decoding()
        # One folder needs no index.
        self._folder = first if not others and (isinstance(first, ObjectFolder) or first.is_dir()) else None
        self.buckets = [place for place in self._locations if isinstance(place, ObjectFolder)]
        self._index: Index | None = None
        self._indexing = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location, self.decoding)

    def __str__(self) -> str:
        return ", ".join(map(str, self._locations))

    def __contains__(self, name: str) -> bool:
        try:
            return any(not isinstance(file, LooseFile) or file.exists() for file in self._files(name))
        except BadImage:
            return False

    def is_within_reach(self) -> bool:
        return are_within_reach(self._locations)

    def names(self) -> Iterator[str]:
        """Every file in the store."""
        return (file.name for file in files_in(self._folder)) if self._folder else iter(self._indexed().paths)

    def similar_name(self, name: str) -> str | None:
        """A file that is called the same but for its folder, case or suffix."""
        wanted = _stem(name)
        return next((other for other in islice(self.names(), SEARCHED_NAMES) if _stem(other) == wanted), None)

    def digest(self, name: str) -> int:
        """64 bits that identify the file's content."""
        return digest_of(self.read(name))

    def key(self, name: str) -> int:
        """64 bits that change with the file: its digest, or that of an object's version."""
        versions = [file.version() for file in self._objects(name)]
        return digest_of(str(versions).encode()) if versions else self.digest(name)

    def content_by_key(self, name: str, key: int) -> bytes:
        return self.content(name, None if self._objects(name) else key)

    def content(self, name: str, digest: int | None) -> bytes:
        """The file must still be that of `digest`, since what is made of it is cached under that."""
        with suppress(BadImage):
            content = self.read(name)
            if digest is None or digest_of(content) == digest:
                return content
        raise UserError(f"{self}: {quoted(name)} changed while it was being read; run the command again")

    def load(self, name: str, digest: int | None = None) -> Image.Image:
        try:
            content = self.read(name) if digest is None else self.content(name, digest)
            return decode(content, self.decoding).image
        except BadImage as error:
            raise UserError(f"{self}, {quoted(name)}: {error}") from None

    def read(self, name: str) -> bytes:
        """Copies of one file may share a name. Different ones are no `BadImage`, which a job could skip."""
        if not (files := self._files(name)):
            raise BadImage(NO_SUCH_IMAGE)
        first, content = files[0], files[0].read()
        for other in files[1:]:
            # Where one folder lies within another, a file is found through both.
            same = isinstance(other, LooseFile) and str(other) == str(first)
            if not same and other.read() != content:
                raise UserError(self._indexed().ambiguity(name, first, other))
        return content

    def _files(self, name: str) -> list[File]:
        name = normalized(name)
        if isinstance(self._folder, ObjectFolder):
            return [BucketObject(self._folder, name)]
        return [LooseFile(self._folder, name)] if self._folder else self._indexed().find(name)

    def _objects(self, name: str) -> list[BucketObject]:
        return [file for file in self._files(name) if isinstance(file, BucketObject)] if self.buckets else []

    def _indexed(self) -> Index:
        with self._indexing:
            self._index = self._index or Index(self._locations)
            return self._index


def digest_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _stem(name: str) -> str:
    file = normalized(name).rpartition("/")[2]
    return unicodedata.normalize("NFKC", file.rpartition(".")[0] or file).casefold()
