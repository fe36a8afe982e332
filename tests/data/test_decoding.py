import io

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom.uid import RLELossless, SecondaryCaptureImageStorage, generate_uid

from fairray import UserError, load_image

GREY = np.arange(240, dtype=np.uint8).reshape(12, 20)
RGB = np.stack([GREY, GREY[::-1], 255 - GREY], axis=2)
ORIENTATION = 0x0112


@pytest.fixture
def decoded(tmp_path):
    def decode(content, **decoding):
        # The content decides the format, and not this name.
        (tmp_path / "scan.jpg").write_bytes(content)
        return np.asarray(load_image(tmp_path / "scan.jpg", decoding))

    return decode


def saved(image, kind, **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def dicom(values, photometric="MONOCHROME2", bits=None, compress=False, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = SecondaryCaptureImageStorage, generate_uid()
    dataset.set_pixel_data(values, photometric, bits or 8 * values.itemsize)
    dataset.update(tags)
    if compress:
        dataset.compress(RLELossless)
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def turned(kind):
    """Stored on its side, with the tag that sets it upright."""
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    return saved(np.rot90(RGB), kind, exif=exif)


COLOUR_FORMS = {
    "PNG": lambda: saved(RGB, "PNG"),
    "TIFF": lambda: saved(RGB, "TIFF", compression="tiff_lzw"),
    "palette": lambda: saved(Image.fromarray(RGB).quantize(256), "PNG"),
    "alpha": lambda: saved(Image.fromarray(RGB).convert("RGBA"), "PNG"),
    "CMYK": lambda: saved(Image.fromarray(RGB).convert("CMYK"), "TIFF"),
    "turned PNG": lambda: turned("PNG"),
    "turned TIFF": lambda: turned("TIFF"),
    "npz": lambda: npz(scan=RGB, age=61),
    "channels first": lambda: npz(scan=RGB.transpose(2, 0, 1)),
    "DICOM": lambda: dicom(RGB, "RGB"),
}
GREY_FORMS = {
    "PNG": lambda: saved(GREY, "PNG"),
    "alpha": lambda: saved(Image.fromarray(GREY).convert("LA"), "PNG"),
    "16-bit PNG": lambda: saved(GREY * np.uint16(257), "PNG"),
    "16-bit TIFF": lambda: saved(GREY * np.uint16(257), "TIFF"),
    "float TIFF": lambda: saved(GREY / np.float32(255), "TIFF"),
    "16-bit npz": lambda: npz(scan=GREY * np.uint16(257)),
    "float npz": lambda: npz(scan=GREY.astype(float)),
    "DICOM": lambda: dicom(GREY),
    "compressed DICOM": lambda: dicom(GREY, compress=True),
    "12-bit DICOM": lambda: dicom((GREY / 255 * 4095).round().astype(np.uint16), bits=12),
    "MONOCHROME1": lambda: dicom(255 - GREY, "MONOCHROME1"),
    "windowed MONOCHROME1": lambda: dicom(
        1255 - GREY.astype(np.uint16), "MONOCHROME1", WindowCenter=1128, WindowWidth=256
    ),
}


@pytest.mark.parametrize("form", COLOUR_FORMS)
def test_each_form_of_a_colour_picture_gives_its_pixels(decoded, form):
    np.testing.assert_array_equal(decoded(COLOUR_FORMS[form]()), RGB)


@pytest.mark.parametrize("form", GREY_FORMS)
def test_each_form_of_a_grey_picture_gives_its_pixels(decoded, form):
    np.testing.assert_array_equal(decoded(GREY_FORMS[form]()), np.dstack([GREY] * 3))


def test_jpeg_is_set_upright_and_its_cmyk_is_not_inverted(decoded):
    content = turned("JPEG")
    np.testing.assert_array_equal(decoded(content), np.rot90(Image.open(io.BytesIO(content)), -1))
    cmyk = saved(Image.new("RGB", (8, 8), (200, 100, 0)).convert("CMYK"), "JPEG", quality=100)
    assert decoded(cmyk)[0, 0].tolist() == [200, 100, 0]


def test_what_is_transparent_is_black(decoded):
    assert not decoded(saved(np.dstack([RGB, 0 * GREY]), "PNG")).any()


def test_dicom_is_rescaled_then_windowed_by_the_standards_formula(decoded):
    stored = np.arange(0, 2400, 10, dtype=np.int16).reshape(12, 20)
    content = dicom(
        stored, RescaleSlope=2, RescaleIntercept=-1024, WindowCenter=[40, 0], WindowWidth=[400, 9]
    )
    # PS3.3 C.11.2.1.2.1, with the first of the windows.
    expected = (((2 * stored - 1024 - 39.5) / 399 + 0.5).clip(0, 1) * 255).round()
    np.testing.assert_array_equal(decoded(content)[..., 0], expected)


def test_deep_pixels_follow_the_jobs_rule(decoded):
    content = saved(np.array([[1000, 2000, 4095]], dtype=np.uint16), "PNG")
    assert decoded(content)[0, :, 0].tolist() == [4, 8, 16]
    assert decoded(content, intensity=[0, 4095])[0, :, 0].tolist() == [62, 125, 255]
    assert decoded(content, intensity="image")[0, :, 0].tolist() == [0, 82, 255]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: saved(RGB, "PNG")[:-30], "damaged or cut short"),
        (lambda: dicom(GREY)[:-50], "damaged or cut short"),
        (lambda: b"", "not a readable image"),
        (lambda: saved(GREY, "TIFF", save_all=True, append_images=[Image.fromarray(GREY)]), "several frames"),
        (lambda: dicom(np.stack([GREY, GREY])), "several frames"),
        (lambda: npz(scan=GREY, mask=GREY), r"data.decoding.array .* \['scan', 'mask'\]"),
        (lambda: npz(scan=GREY * 9.0), "range is unknown"),
        (lambda: npz(scan=GREY * np.nan), "not finite"),
        (lambda: npz(scan=GREY.astype(object)), "never loaded"),
    ],
)
def test_a_file_that_leaves_a_doubt_is_refused_by_name(decoded, content, message):
    with pytest.raises(UserError, match=rf"scan\.jpg: .*{message}"):
        decoded(content())
