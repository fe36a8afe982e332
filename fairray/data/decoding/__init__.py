"""The one way from a file's bytes to a picture, for checking, training, evaluation and prediction."""

from fairray.config.data import Decoding
from fairray.data.decoding.numeric import decode_numpy
from fairray.data.decoding.picture import BadImage, Picture
from fairray.data.decoding.raster import decode_raster

__all__ = ["IMAGE_SUFFIXES", "BadImage", "Picture", "decode", "decoding_key"]

IMAGE_SUFFIXES = (
    *("jpg", "jpeg", "png", "tif", "tiff", "bmp", "webp", "gif", "ppm", "pgm", "jp2"),
    *("dcm", "dicom", "npz", "npy"),
)
# Raise it when decoding changes, so that nothing of the old kind is read from the cache.
VERSION = 2


def decode(content: bytes, settings: Decoding) -> Picture:
    """The content decides the format, and not the file's name."""
    try:
        # Old scanners leave out the preamble, and start with a tag of group 2 or 8.
        if content[128:132] == b"DICM" or content.startswith((b"\x02\x00", b"\x08\x00")):
            # pydicom takes a while to import.
            from fairray.data.decoding.dicom import decode_dicom

            return decode_dicom(content, settings)
        if content.startswith((b"PK\x03\x04", b"\x93NUMPY")):
            return decode_numpy(content, settings)
        return decode_raster(content, settings)
    except BadImage:
        raise
    except MemoryError:
        raise BadImage("the image does not fit into memory; scale it down") from None
    except Exception as error:
        # Decoders raise errors of every kind on damaged bytes.
        raise BadImage("the image is damaged or cut short; replace it") from error


def decoding_key(settings: Decoding) -> bytes:
    """All that a picture depends on beside its file."""
    return f"{VERSION} {settings.model_dump_json()}".encode()
