"""DICOM as a viewer shows it: rescaled, windowed, and with MONOCHROME1 turned the right way round."""

import io
from dataclasses import replace

import numpy as np
import pydicom
from PIL import Image
from pydicom.pixels import apply_color_lut, apply_modality_lut, get_decoder
from pydicom.pixels.processing import apply_voi, apply_windowing
from pydicom.uid import DeflatedExplicitVRLittleEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian

from fairray.config.data import Decoding
from fairray.data.images.picture import SEVERAL_FRAMES, BadImage, Picture, check_size, scaled

META_BYTES = 1024


def decode_dicom(content: bytes, settings: Decoding) -> Picture:
    dataset = _read(content)
    values = dataset.pixel_array
    if values.shape[:2] != (dataset.Rows, dataset.Columns):
        raise BadImage(SEVERAL_FRAMES)
    if dataset.PhotometricInterpretation.startswith("MONOCHROME"):
        return _grey(values, dataset, settings)
    bits = dataset.BitsStored
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = apply_color_lut(values, dataset)[..., :3]
        # The palette's depth says nothing of the pixels', so no rule for those applies.
        bits, settings = 8 * values.itemsize, Decoding()
    return Picture(Image.fromarray(values)) if bits == 8 else scaled(values, settings, (0, 2**bits - 1))


def _read(content: bytes) -> pydicom.Dataset:
    # pydicom would inflate the whole file, however large, before its size can be asked for.
    if DeflatedExplicitVRLittleEndian.encode() in content[:META_BYTES]:
        raise BadImage("this DICOM file is deflated; save it with another transfer syntax")
    dataset = pydicom.dcmread(io.BytesIO(content), force=True)
    if "Rows" not in dataset:
        raise BadImage("this DICOM file holds no image; remove the row")
    check_size(dataset.Columns, dataset.Rows)
    if int(dataset.get("NumberOfFrames") or 1) > 1:
        raise BadImage(SEVERAL_FRAMES)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian if implicit else ExplicitVRLittleEndian
    syntax = dataset.file_meta.TransferSyntaxUID
    if not get_decoder(syntax).is_available:
        raise BadImage(f"pydicom needs a plugin for {syntax.name}; pip install python-gdcm")
    # Enhanced DICOM keeps rescale and window in functional groups.
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in (dataset.get(groups) or [])[:1]:
            for macro in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in (group.get(macro) or [])[:1]:
                    dataset.update(item)
    return dataset


def _grey(stored: np.ndarray, dataset: pydicom.Dataset, settings: Decoding) -> Picture:
    inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
    values = apply_modality_lut(stored, dataset)
    if settings.intensity != "file":
        return scaled(values, settings, None, inverted=inverted)
    if dataset.get("VOILUTSequence"):
        shown = apply_voi(values.round().astype(np.int64), dataset)
        black, white = 0, 2 ** dataset.VOILUTSequence[0].LUTDescriptor[2] - 1
    elif None not in (dataset.get("WindowCenter"), dataset.get("WindowWidth")):
        shown = apply_windowing(values, dataset)
        # pydicom does not say onto what range it maps the window.
        black, white = apply_windowing(np.array([-np.inf, np.inf]), dataset)
    else:
        return scaled(values, settings, _whole_range(dataset), inverted=inverted)
    return replace(scaled(shown, settings, (black, white), inverted=inverted), scaling="the DICOM window")


def _whole_range(dataset: pydicom.Dataset) -> tuple[float, float] | None:
    if "PixelData" not in dataset:
        return None
    if dataset.get("ModalityLUTSequence"):
        return 0, 2 ** dataset.ModalityLUTSequence[0].LUTDescriptor[2] - 1
    lowest = -(2 ** (dataset.BitsStored - 1)) if dataset.PixelRepresentation else 0
    ends = apply_modality_lut(np.array([lowest, lowest + 2**dataset.BitsStored - 1]), dataset)
    return float(ends.min()), float(ends.max())
