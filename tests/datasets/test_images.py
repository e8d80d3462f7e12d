import io

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from psenet.datasets.images import decode_image, read_header, read_image
from psenet.errors import DataError

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 40, 3), dtype=np.uint8)


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def test_reads_rgb_from_a_chinese_path(tmp_path):
    path = tmp_path / "街 景.PNG"
    path.write_bytes(encoded(Image.fromarray(PIXELS)))
    np.testing.assert_array_equal(read_image(path), PIXELS)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA"])
def test_every_png_mode_becomes_rgb(mode):
    image = Image.fromarray(PIXELS).convert(mode)
    np.testing.assert_array_equal(decode_image(encoded(image), "a.png"), image.convert("RGB"))


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"progressive": True}])
def test_a_jpeg_has_opencvs_own_pixels_as_rgb(mode, options):
    data = encoded(Image.fromarray(PIXELS).convert(mode), "JPEG", **options)
    wanted = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    np.testing.assert_array_equal(decode_image(data, "a.jpg"), wanted)


def test_sixteen_bits_are_scaled_not_clipped():
    data = cv2.imencode(".png", PIXELS[..., ::-1].astype(np.uint16) * 257)[1].tobytes()
    image = decode_image(data, "a.png")
    assert image.dtype == np.uint8
    np.testing.assert_array_equal(image, PIXELS)


def test_black_text_on_a_transparent_ground_stays_visible():
    image = Image.fromarray(np.array([[(0, 0, 0, 255), (0, 0, 0, 0)]], np.uint8))
    assert decode_image(encoded(image), "a.png").tolist() == [[[0, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_applies_only_when_asked(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encoded(Image.fromarray(PIXELS), "JPEG", exif=exif, subsampling=0)
    stored = Image.open(io.BytesIO(data))
    np.testing.assert_allclose(decode_image(data, "a.jpg"), np.array(stored, int), atol=3)
    shown = ImageOps.exif_transpose(stored)
    np.testing.assert_allclose(decode_image(data, "a.jpg", upright=True), np.array(shown, int), atol=3)


@pytest.mark.parametrize(
    "data",
    [b"", b"<html>404</html>", encoded(Image.fromarray(PIXELS))[:200]],
    ids=["empty", "html", "truncated"],
)
def test_undecodable_bytes_are_refused_by_name(data):
    with pytest.raises(DataError, match=r"photo\.jpg: cannot decode"):
        decode_image(data, "photo.jpg")


def test_a_missing_file_is_refused_by_name(tmp_path):
    with pytest.raises(DataError, match=r"gone\.jpg: cannot read"):
        read_image(tmp_path / "gone.jpg")


@pytest.mark.filterwarnings("error")
def test_a_large_image_within_the_limit_raises_no_warning(tmp_path):
    Image.new("1", (10_000, 10_000)).save(tmp_path / "large.png")
    assert read_header(tmp_path / "large.png", "large.png") == (10_000, 10_000, 1)
