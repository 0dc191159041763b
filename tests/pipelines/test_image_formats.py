"""An image in any format, mode or orientation gets the label of the original photo."""

import bz2
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import faceworth
from tests.helpers import encode_image, read_rows_by_id


def encode_rotated(image, orientation, format_name):
    stored = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 5: "TRANSPOSE", 6: "ROTATE_90", 8: "ROTATE_270"}[orientation]
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode_image(
        image.transpose(Image.Transpose[stored]),
        format_name,
        exif=exif,
        **{"quality": 97} if format_name == "JPEG" else {},
    )


def paste_images(size, *images):
    canvas = Image.new("RGB", size, "#dddddd")
    for image, corner in images:
        canvas.paste(image, corner)
    return canvas


def create_png_header(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


def enlarge_image(image, factor):
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.LANCZOS)


LOSSLESS = {
    "rgba.png": lambda photo: encode_image(photo.convert("RGBA")),
    "plain.ppm": lambda photo: encode_image(photo, "PPM"),
    "feret.ppm.bz2": lambda photo: bz2.compress(encode_image(photo, "PPM")),
    "lossless.webp": lambda photo: encode_image(photo, "WEBP", lossless=True),
    "scan.tiff": lambda photo: encode_image(photo, "TIFF", compression="tiff_lzw"),
    "cmyk.tif": lambda photo: encode_image(photo.convert("CMYK"), "TIFF"),
    "wavelet.jp2": lambda photo: encode_image(photo, "JPEG2000"),
    "UPPER.PNG": encode_image,
    "really a png.jpg": encode_image,
    "Zoë [copy] (1).png": encode_image,
    "rotated.tif": lambda photo: encode_rotated(photo, 6, "TIFF"),
    **{f"rotated-{n}.png": lambda photo, n=n: encode_rotated(photo, n, "PNG") for n in (2, 3, 5, 6, 8)},
}
GREY = {
    "grey.pgm": lambda photo: encode_image(photo.convert("L"), "PPM"),
    **{
        f"16-bit.{suffix}": lambda photo, k=format_name: encode_image(
            Image.fromarray(np.asarray(photo.convert("L"), np.uint16) * 257), k
        )
        for suffix, format_name in (("png", "PNG"), ("tif", "TIFF"), ("pgm", "PPM"))
    },
}
LOSSY = {
    "palette.png": lambda photo: encode_image(photo.quantize()),
    "cmyk.jpg": lambda photo: encode_image(photo.convert("CMYK"), "JPEG", quality=97),
    "rotated.jpg": lambda photo: encode_rotated(photo, 6, "JPEG"),
    "24-megapixel.jpg": lambda photo: encode_image(
        paste_images((6000, 4000), (photo.resize((4000, 4000)), (1000, 0))), "JPEG"
    ),
    "large rotated.jpg": lambda photo: encode_rotated(
        paste_images((2000, 2600), (photo.resize((2000, 2000)), (0, 0))), 8, "JPEG"
    ),
    "small face.png": lambda photo: encode_image(paste_images((3000, 2000), (photo, (1300, 900)))),
}
UNREADABLE = {
    "empty.jpg": lambda photo: b"",
    "text.jpg": lambda photo: b"<html>Not rows</html>",
    "truncated.jpg": lambda photo: encode_image(photo, "JPEG")[:3000],
    "truncated.png": lambda photo: encode_image(photo)[:30_000],
    "truncated.ppm.bz2": lambda photo: bz2.compress(encode_image(photo, "PPM"))[:500],
    "huge.png": lambda photo: create_png_header(15_000),
    "huger.png.bz2": lambda photo: bz2.compress(create_png_header(60_000) + bytes(1 << 24)),
}
FACELESS = {
    "blank.png": lambda photo: encode_image(Image.new("RGB", (300, 300), "white")),
    "line.png": lambda photo: encode_image(Image.new("RGB", (900, 1))),
    "dot.png": lambda photo: encode_image(Image.new("RGB", (1, 1))),
}


@pytest.fixture(scope="module")
def labels(data_directory, real_models, london, tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    faces = data_directory / "data/london"
    for subject in ("001", "002", "003", "004", "005", "006"):
        (directory / subject).mkdir()
        shutil.copy(faces / f"neutral_front/{subject}_03.jpg", directory / subject / "reference.jpg")
        shutil.copy(faces / f"smiling_front/{subject}_08.jpg", directory / subject / "clean.jpg")
    photo = Image.open(directory / "001/clean.jpg")
    bystander_photo = Image.open(directory / "002/clean.jpg")
    files = {
        name: create_file(photo) for name, create_file in (LOSSLESS | GREY | LOSSY | UNREADABLE | FACELESS).items()
    }
    side = photo.width
    files["bystander.png"] = encode_image(
        paste_images((2 * side, side), (photo, (side // 2, 0)), (bystander_photo.resize((side * 2 // 3,) * 2), (0, 0)))
    )
    files["tight.png"] = encode_image(
        enlarge_image(photo.crop(read_rows_by_id(london)["smiling_front/001_08.jpg"]["box"]), 3)
    )
    files["grey.png"] = encode_image(photo.convert("L"))
    files["copy.jpg"] = (directory / "001/reference.jpg").read_bytes()
    for name, data in (files | dict.fromkeys(["Thumbs.db", "._clean.jpg", "notes.csv"], b"x")).items():
        (directory / "001" / name).write_bytes(data)
    output_directory = directory / ".out"
    faceworth.label(directory, output_directory, references="*/reference.jpg", report=False, **real_models)
    rows = {
        name.removeprefix("001/"): row
        for name, row in read_rows_by_id(output_directory).items()
        if name.startswith("001/")
    }
    assert set(rows) == {*files, "clean.jpg", "reference.jpg"}
    return rows


@pytest.mark.parametrize("name", [*LOSSLESS, *GREY])
def test_identical_pixels_get_the_same_label(labels, name):
    expected = labels["grey.png" if name in GREY else "clean.jpg"]
    assert labels[name]["utility_score_mean"] == pytest.approx(expected["utility_score_mean"], abs=0.01)
    assert labels[name]["box"] == pytest.approx(expected["box"], abs=0.01)


@pytest.mark.parametrize("name", [*LOSSY, "bystander.png", "tight.png"])
def test_similar_pixels_get_a_similar_label(labels, name):
    assert labels[name]["label"] == pytest.approx(labels["clean.jpg"]["label"], abs=6 if name == "tight.png" else 3)
    assert labels[name]["face_count"] == 1 + (name == "bystander.png")


@pytest.mark.parametrize("name", [*UNREADABLE, *FACELESS])
def test_invalid_image_is_one_row_with_a_status(labels, name):
    assert (labels[name]["status"], labels[name]["label"]) == ("no_face" if name in FACELESS else "unreadable", None)
    assert ("megapixels" in labels[name]["error"]) == name.startswith("huge")


def test_copy_of_a_reference_is_not_scored(labels):
    assert (labels["copy.jpg"]["status"], labels["copy.jpg"]["utility_arcface"]) == ("copy_of_reference", None)
