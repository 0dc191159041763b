import bz2
import io
import math
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from faceworth.imaging.decode import EncodedImage, ImageDecodeError
from tests.helpers import encode_image


def create_noise_image(random, width, height):
    return Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))


def test_large_jpeg_has_a_small_preview():
    image = EncodedImage(encode_image(Image.new("RGB", (4000, 3000)), "JPEG"))
    assert image.estimate_peak_bytes(image.preview_reduction) < 4 << 20
    assert image.size == (4000, 3000)
    assert image.decode(image.preview_reduction).shape == (750, 1000, 3)


@pytest.mark.parametrize("seed", range(40))
def test_jpeg_fast_path_and_regions_equal_pillow(seed):
    random = np.random.default_rng(seed)
    width, height = random.integers(1, 150, 2).tolist()
    reduction = 1 << random.integers(5).item()
    source = create_noise_image(random, width, height).convert(random.choice(["RGB", "L"]))
    data = encode_image(source, "JPEG", subsampling=random.integers(3).item(), progressive=random.random() < 0.3)
    expected = EncodedImage(data).decode(reduction, (0, 0, width, height))  # A region is always decoded by Pillow.
    assert expected.shape == (math.ceil(height / reduction), math.ceil(width / reduction), 3)
    np.testing.assert_array_equal(EncodedImage(data).decode(reduction), expected)
    left = width // 2 // reduction
    top = height // 3 // reduction
    region = (left * reduction, top * reduction, width, height)
    np.testing.assert_array_equal(EncodedImage(data).decode(reduction, region), expected[top:, left:])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format_name", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_size_and_pixels_are_upright(tmp_path, format_name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode_image(create_noise_image(np.random.default_rng(0), 30, 20), format_name, exif=exif)
    (tmp_path / "image").write_bytes(data)
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "image"))
    image = EncodedImage(data)
    assert image.size == expected.size == ((30, 20) if orientation < 5 else (20, 30))
    np.testing.assert_array_equal(image.decode(1), expected)


def test_pillows_pixel_limit_is_neither_changed_nor_applied(monkeypatch):
    script = "from PIL import Image; limit = Image.MAX_IMAGE_PIXELS; import faceworth.imaging.decode; "
    subprocess.run([sys.executable, "-c", script + "assert Image.MAX_IMAGE_PIXELS == limit"], check=True)
    files = [encode_image(Image.new("RGB", (40, 30)), name) for name in ("PNG", "TIFF", "JPEG", "WEBP")]
    files.append(encode_image(Image.new("CMYK", (40, 30)), "JPEG"))  # One that Pillow has to decode
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert [EncodedImage(data).decode(2).shape for data in files] == [(15, 20, 3)] * 5
    assert Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "PPM", "GIF"])
def test_corrupt_file_decodes_at_its_size_or_raises(format_name):
    random = np.random.default_rng(0)
    error_count = 0
    intact = encode_image(create_noise_image(random, 24, 24), format_name)
    for _ in range(60):
        data = bytearray(intact[: random.integers(len(intact) // 2, 2 * len(intact))])
        data[random.integers(200)] = random.integers(256)
        try:
            image = EncodedImage(bytes(data))
            assert image.decode(1).shape == (*image.size[::-1], 3)
        except ImageDecodeError:
            error_count += 1
    assert 0 < error_count < 60


def test_heic_is_decoded_upright():
    """The fixture has red, green, blue and black quadrants, and the EXIF orientation 6."""
    image = EncodedImage((Path(__file__).parents[1] / "fixtures/rotated.heic").read_bytes())
    assert image.size == (64, 96)
    expected = [[[0, 0, 255], [255, 0, 0]], [[0, 0, 0], [0, 255, 0]]]
    np.testing.assert_allclose(image.decode(1)[24::48, 16::32], expected, atol=8)


@pytest.mark.parametrize("depth", [10, 12, 14, 16])
@pytest.mark.parametrize(("suffix", "channels"), [(".png", ()), (".png", (3,)), (".tif", ()), (".tif", (3,))])
def test_values_of_any_depth_in_16_bits_fill_the_8_bit_range(depth, suffix, channels):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, *channels), np.uint16)
    opencv_pixels = pixels[..., ::-1] if channels else pixels
    _, data = cv2.imencode(suffix, opencv_pixels << (depth - 8))
    expected = np.broadcast_to(np.atleast_3d(pixels), (20, 30, 3))
    np.testing.assert_allclose(EncodedImage(data.tobytes()).decode(1), expected, atol=1)


def test_intact_pixels_are_decoded_despite_invalid_metadata_or_a_missing_end_marker():
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8))
    data = encode_image(photo, "JPEG")
    expected = np.asarray(Image.open(io.BytesIO(data)))
    # Orientation 6, and a latitude that is text
    main_directory = struct.pack("<HHHIIHHIII", 2, 0x0112, 3, 1, 6, 0x8825, 4, 1, 38, 0)
    gps_directory = struct.pack("<HHHIII", 1, 2, 2, 8, 56, 0)
    entries = main_directory + gps_directory
    rotated = encode_image(photo, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + entries + b"12.3456\0")
    np.testing.assert_array_equal(EncodedImage(rotated).decode(1), np.rot90(expected, -1))
    for variant in (data[:-2], encode_image(photo, "JPEG", exif=b"Exif\0\0<not TIFF>", dpi=(72, 72))):
        np.testing.assert_array_equal(EncodedImage(variant).decode(1), expected)
    with pytest.raises(ImageDecodeError):
        EncodedImage(data[:-200]).decode(1)


def create_png_chunk(chunk_type, payload):
    return struct.pack(">I4s", len(payload), chunk_type) + payload + struct.pack(">I", zlib.crc32(chunk_type + payload))


LARGE_STREAM = zlib.compress(bytes(1_300_000))
INVALID_PNG_CHUNKS = {
    "large ICC profile": create_png_chunk(b"iCCP", b"name\0\0" + LARGE_STREAM),
    "large comment": create_png_chunk(b"zTXt", b"Comment\0\0" + LARGE_STREAM),
    "large XMP": create_png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LARGE_STREAM),
    "truncated resolution": create_png_chunk(b"pHYs", b"\0"),
    "wrong checksum": create_png_chunk(b"tEXt", b"a\0b")[:-4] + bytes(4),
}


@pytest.mark.parametrize("name", INVALID_PNG_CHUNKS)
@pytest.mark.parametrize("next_chunk_type", [b"IDAT", b"IEND"])
def test_png_with_invalid_metadata_keeps_its_pixels_and_orientation(name, next_chunk_type):
    source = create_noise_image(np.random.default_rng(0), 30, 20)
    exif = Image.Exif()
    exif[0x0112] = 3
    data = encode_image(source, exif=exif)
    offset = data.index(next_chunk_type) - 4
    data = data[:offset] + INVALID_PNG_CHUNKS[name] + data[offset:]
    for file_data in (data, bz2.compress(data)):
        np.testing.assert_array_equal(EncodedImage(file_data).decode(1), np.asarray(source)[::-1, ::-1])
