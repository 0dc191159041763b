"""Decoding an image to upright RGB pixels, reduced by a power of two."""

import bz2
import io
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import import_module
from typing import IO

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile

from faceworth.imaging.png_metadata import remove_invalid_png_metadata
from faceworth.schemas.limits import MAX_IMAGE_BYTES, MAX_PIXELS

type Region = tuple[int, int, int, int]  # Left, top, right, bottom, in pixels of the full upright image

_PLUGIN_NAMES = ("Jpeg", "Png", "Ppm", "WebP", "Bmp", "Tiff", "Jpeg2K", "Gif", "Avif")
_FORMATS = ("JPEG", "PNG", "PPM", "WEBP", "BMP", "TIFF", "JPEG2000", "GIF", "AVIF")
_HEIC_BRANDS = [b"ftyp" + brand for brand in (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")]
_STREAMED_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "TIFF")  # Their decoders keep no second copy of the pixels.
_MIN_PREVIEW_SIDE = 512
_MAX_JPEG_REDUCTION = 8
_MAX_SMALL_PIXELS = 1 << 20
_XMP_ORIENTATION = b"tiff:Orientation"
_BZIP2_HEADER_BYTES = 1 << 23
# For each EXIF orientation. Pillow's `exif_transpose` also rewrites the metadata, which fails on an invalid entry.
_TRANSPOSITIONS = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))
_TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"
_pixel_limit_lock = threading.Lock()

for _name in _PLUGIN_NAMES:
    import_module(f"PIL.{_name}ImagePlugin")


class ImageDecodeError(Exception):
    """The bytes are not a decodable image."""


class EncodedImage:
    """An image file whose header has been parsed. Raises ImageDecodeError.

    `size` is the upright width and height. `preview_reduction` is the largest reduction that leaves the longer side at
    least 512 pixels.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data = remove_invalid_png_metadata(_restore_end_marker(data))
        with _convert_decode_errors():
            size = _get_size_of_untagged_jpeg(data)
            if size:
                self.size = size
                self._orientation = 1
                self._is_plain_jpeg = True
            else:
                self._orientation = self._read_orientation()
                image = self._image
                is_transposed = self._orientation in range(5, 9) and image.format != "TIFF"  # Already upright in TIFF
                self.size = (image.height, image.width) if is_transposed else image.size
                self._is_plain_jpeg = image.format == "JPEG" and image.mode in ("RGB", "L") and self._orientation == 1
        self.preview_reduction = floor_to_power_of_two(max(self.size) / _MIN_PREVIEW_SIDE)

    @cached_property
    def _image(self) -> ImageFile.ImageFile:
        return _open_image(self._open_stream())

    def _read_orientation(self) -> int:
        image = self._image
        if image.format == "PNG" and "exif" not in image.info:
            # Pillow decodes a PNG to look for metadata after the pixels, so do that only if there is some, on a copy.
            if not any(marker in self._data for marker in (b"eXIf", b"Raw profile", _XMP_ORIENTATION)):
                return 1
            image = _open_image(self._open_stream())
        with suppress(Exception):  # Invalid metadata does not make the pixels unreadable.
            return int(image.getexif().get(ExifTags.Base.Orientation, 1))
        return 1

    def estimate_peak_bytes(self, reduction: int) -> int:
        """Return the memory that the file and `decode(reduction)` need together."""
        pixel_count = math.prod(self.size)
        is_copied = True
        if pixel_count > _MAX_SMALL_PIXELS:
            image = self._image
            if image.format in ("JPEG", "MPO") and not image.info.get("progressive"):
                pixel_count //= min(reduction, _MAX_JPEG_REDUCTION) ** 2
            is_copied = self._orientation != 1 or image.mode != "RGB" or image.format not in _STREAMED_FORMATS
        return len(self._data) + pixel_count * (12 if is_copied else 4)

    def decode(self, reduction: int, region: Region | None = None) -> np.ndarray:
        """Return the pixels of `region` (default: all) at 1 / `reduction` of their size. Call it once.

        The region's left and top must be multiples of `reduction`.
        """
        with _convert_decode_errors():
            pixels = None if region else self._decode_plain_jpeg(reduction)
            if pixels is not None:
                return pixels
            image = self._image
            width, height = image.size
            draft = image.draft(None, (max(width // reduction, 1), max(height // reduction, 1)))
            draft_reduction = round(width / draft[1][2]) if draft else 1
            if image.format == "TIFF":  # Allocated here, or Pillow would apply its own pixel limit.
                tags = image.getexif()
                stored_size = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
                image.im = Image.new(image.mode, stored_size, None).im
            has_16_bit_colour = image.mode.startswith("RGB") and ";16" in str(image.tile[:1]) and image.format != "BMP"
            rgb = _convert_to_rgb(image)
            if has_16_bit_colour and np.asarray(rgb).max() < 64:  # Pillow has dropped the low bytes.
                flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
                rgb = _scale_to_bytes(cv2.imdecode(np.frombuffer(self._open_stream().read(), np.uint8), flags))
            if self._orientation in _TRANSPOSITIONS and image.format != "TIFF":  # Already upright in TIFF
                rgb = rgb.transpose(_TRANSPOSITIONS[self._orientation])
            left, top, right, bottom = (math.ceil(edge / draft_reduction) for edge in region or (0, 0, *self.size))
            if region or reduction > draft_reduction:
                rgb = rgb.reduce(reduction // draft_reduction, (left, top, right, bottom))
            return np.asarray(rgb)

    def _decode_plain_jpeg(self, reduction: int) -> np.ndarray | None:
        """Return Pillow's pixels in half of its time, or None for a file that needs Pillow."""
        if self._is_plain_jpeg and reduction <= min(_MAX_JPEG_REDUCTION, *self.size):
            width, height = (math.ceil(side / reduction) for side in self.size)
            with suppress(ValueError):  # Raised for any irregularity, including those that Pillow tolerates
                pixels = simplejpeg.decode_jpeg(self._data, min_width=width, min_height=height)
                return pixels if pixels.shape[:2] == (height, width) else None
        return None

    def _open_stream(self) -> IO[bytes]:
        if not self._data:
            raise ImageDecodeError("the file is empty")
        if not self._data.startswith(b"BZh"):
            return io.BytesIO(self._data)
        stream = bz2.open(io.BytesIO(self._data))  # noqa: SIM115
        head = stream.read(_BZIP2_HEADER_BYTES)
        if len(head) < _BZIP2_HEADER_BYTES:
            return io.BytesIO(remove_invalid_png_metadata(head))
        stream.seek(0)
        _open_image(stream)  # Rejects a decompression bomb from its header.
        stream.seek(0)
        return io.BytesIO(remove_invalid_png_metadata(stream.read(MAX_IMAGE_BYTES)))


def floor_to_power_of_two(value: float) -> int:
    """Return the largest power of two up to `value`, and at least 1."""
    return 1 << max(int(value).bit_length() - 1, 0)


def _open_image(stream: IO[bytes]) -> ImageFile.ImageFile:
    """Like `Image.open`, with MAX_PIXELS in place of Pillow's process-wide limit, which belongs to the host program."""
    prefix = stream.read(16)
    stream.seek(0)
    if prefix[4:12] in _HEIC_BRANDS:
        from pi_heif.as_plugin import HeifImageFile  # Not registered with Pillow, which belongs to the host program

        image: ImageFile.ImageFile = HeifImageFile(stream, "")
    else:
        openers = map(Image.OPEN.__getitem__, _FORMATS)
        factory = next((factory for factory, accepts in openers if accepts and accepts(prefix) is True), None)
        if not factory:
            raise ImageDecodeError("not an image in a known format")
        image = _parse_header(factory, stream)
    if math.prod(image.size) > MAX_PIXELS:
        raise ImageDecodeError(_TOO_LARGE)
    return image


def _parse_header(factory: Callable[[IO[bytes], str], ImageFile.ImageFile], stream: IO[bytes]) -> ImageFile.ImageFile:
    """Pillow 13 has no limit for one call, so its global one is raised while a header that exceeds it is parsed."""
    with suppress(Image.DecompressionBombError, Image.DecompressionBombWarning):
        return factory(stream, "")
    stream.seek(0)
    with _pixel_limit_lock:
        host_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS
        try:
            return factory(stream, "")
        except Image.DecompressionBombError:
            raise ImageDecodeError(_TOO_LARGE) from None
        finally:
            Image.MAX_IMAGE_PIXELS = host_limit


def _restore_end_marker(data: bytes) -> bytes:
    """Return a JPEG that lacks only its last marker with that marker. A truncated one is returned as it is."""
    if data.startswith(b"\xff\xd8") and data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda"):
        with suppress(ValueError, KeyError):
            restored = data.removesuffix(b"\xff") + b"\xff\xd9"
            height, width, *_ = simplejpeg.decode_jpeg_header(restored)
            if width * height <= MAX_PIXELS:
                simplejpeg.decode_jpeg(restored, "GRAY", min_width=1, min_height=1)  # Raises if scan data is missing
                return restored
    return data


def _get_size_of_untagged_jpeg(data: bytes) -> tuple[int, int] | None:
    """Return the size of a small JPEG without an orientation, ten times faster than Pillow parses its header."""
    if data.startswith(b"\xff\xd8") and b"Exif" not in data and _XMP_ORIENTATION not in data:
        with suppress(ValueError, KeyError):
            height, width, color_space, _ = simplejpeg.decode_jpeg_header(data)
            if color_space in ("YCbCr", "Gray") and 0 < width * height <= _MAX_SMALL_PIXELS:
                return width, height
    return None


@contextmanager
def _convert_decode_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, ImageDecodeError):
        raise
    except Exception as error:  # Pillow's decoders raise many types on corrupt input.
        raise ImageDecodeError(str(error) or type(error).__name__) from None


def _scale_to_bytes(values: np.ndarray) -> Image.Image:
    """Sensors store 10, 12 or 14 bits in 16 without saying so. The depth is the smallest that contains all values."""
    white = next((2**depth - 1 for depth in (8, 10, 12, 14) if values.max() < 2**depth), 65535)
    return Image.fromarray((values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8))


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # convert() would clip these modes instead of scaling them.
        values = np.nan_to_num(np.asarray(image, np.float32))
        image = _scale_to_bytes(values * 255 if image.mode == "F" and values.max() <= 1 else values)
    image.load()
    image.info.pop("transparency", None)
    return image if image.mode == "RGB" else image.convert("RGB")
