"""Images by name, from a folder or a tar archive."""

import hashlib
import io
import posixpath
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fairray.errors import UserError

# Pillow's other decoders include some that start outside programs.
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM")
MAX_PIXELS = 80_000_000


class ImageStore:
    """Holds no open file, so that it can be sent to workers."""

    def __init__(self, location: Path) -> None:
        self.location = location
        self._members = None if location.is_dir() else _index_archive(location)

    def __contains__(self, name: str) -> bool:
        if self._members is not None:
            return _normalized(name) in self._members
        try:
            return (self.location / _normalized(name)).is_file()
        except OSError:
            return False

    def digest(self, name: str) -> int:
        """64 bits that identify the file's content, once its header has shown it to be an image."""
        content = self._read(name)
        self._open(name, content)
        return int.from_bytes(hashlib.sha256(content).digest()[:8])

    def load(self, name: str) -> Image.Image:
        """The image upright and in RGB; 16-bit grey is scaled from 0-65535."""
        image = self._open(name, self._read(name))
        try:
            image = ImageOps.exif_transpose(image)
        except (OSError, SyntaxError) as error:
            raise UserError(f"{self.location}: image {name} is damaged ({error}); replace it") from None
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
        return image.convert("RGB")

    def _open(self, name: str, content: bytes) -> Image.Image:
        problem = f"has over {MAX_PIXELS:,} pixels; scale it down"
        try:
            image = Image.open(io.BytesIO(content), formats=FORMATS)
            if image.mode in ("I", "F"):
                problem = "has 32-bit pixels, whose range is unknown; save it with 8 or 16 bits"
            elif image.width * image.height <= MAX_PIXELS:
                return image
        except Image.DecompressionBombError:
            pass
        except OSError:
            problem = f"is not a readable image; save it as one of {', '.join(FORMATS)}"
        raise UserError(f"{self.location}: {name} {problem}")

    def _read(self, name: str) -> bytes:
        try:
            if self._members is None:
                return (self.location / _normalized(name)).read_bytes()
            offset, size = self._members[_normalized(name)]
            with self.location.open("rb") as archive:
                archive.seek(offset)
                return archive.read(size)
        except OSError as error:
            raise UserError(f"{self.location}: cannot read {name}: {error.strerror}") from None


def _normalized(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def _index_archive(path: Path) -> dict[str, tuple[int, int]]:
    spans = {}
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                if member.isfile():
                    spans[_normalized(member.name)] = (member.offset_data, member.size)
                elif member.islnk() and _normalized(member.linkname) in spans:
                    spans[_normalized(member.name)] = spans[_normalized(member.linkname)]
    except OSError as error:
        raise UserError(f"data.images: cannot read {path}: {error.strerror}") from None
    except tarfile.TarError:
        raise UserError(
            f"data.images: {path} is not a whole, uncompressed tar; unpack it to a folder"
        ) from None
    return spans
