"""Decoding an image file to upright RGB pixels, reduced by a power of two."""

import bz2
import io
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import import_module
from typing import IO, Protocol

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile

from faceworth.imaging.png_metadata import remove_invalid_png_metadata
from faceworth.imaging.rgb_conversion import (
    TRANSPOSED_ORIENTATIONS,
    UPRIGHT_ORIENTATION,
    apply_orientation,
    convert_to_rgb,
    read_orientation,
    scale_to_bytes,
)
from faceworth.schemas.limits import MAX_IMAGE_BYTES, MAX_PIXELS

type Region = tuple[int, int, int, int]  # Left, top, right, bottom, in pixels of the full upright image
type _ImageFactory = Callable[[IO[bytes], str], ImageFile.ImageFile]

# Each accepted format, and the name of its Pillow plugin
_PLUGIN_NAMES = {
    "JPEG": "Jpeg",
    "PNG": "Png",
    "PPM": "Ppm",
    "WEBP": "WebP",
    "BMP": "Bmp",
    "TIFF": "Tiff",
    "JPEG2000": "Jpeg2K",
    "GIF": "Gif",
    "AVIF": "Avif",
}
_HEIC_BRANDS = [b"ftyp" + brand for brand in (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")]
_SIGNATURE_BYTES = 16  # Pillow identifies a format by this many.
_STREAMED_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "TIFF")  # Their decoders keep no second copy of the pixels.
_BYTES_PER_PIXEL = 4  # In Pillow's memory
_PEAK_COPY_COUNT = 3  # Of the pixels, while an image is converted and rotated
_MIN_PREVIEW_SIDE = 512  # Twice the detector's canvas, so that the crops of most faces come from the preview too
_MAX_JPEG_REDUCTION = 8  # libjpeg's limit
_MAX_SMALL_PIXELS = 1 << 20  # Up to this size, an image needs so little memory that its header is not examined.
_HIGH_BYTE_LIMIT = 64  # Values of 14 bits or fewer have high bytes below this.
_JPEG_START_MARKER = b"\xff\xd8"
_JPEG_SCAN_MARKER = b"\xff\xda"
_JPEG_END_MARKER = b"\xff\xd9"
_XMP_ORIENTATION = b"tiff:Orientation"
_PNG_ORIENTATION_MARKERS = (b"eXIf", b"Raw profile", _XMP_ORIENTATION)
_BZIP2_HEADER_BYTES = 1 << 23  # A larger file is decompressed only after its header has been validated.
_TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"
_pixel_limit_lock = threading.Lock()

for _plugin_name in _PLUGIN_NAMES.values():
    import_module(f"PIL.{_plugin_name}ImagePlugin")


class ImageDecodeError(Exception):
    """The bytes are not a decodable image."""


class UprightImage(Protocol):
    """An image whose pixels can be read at a reduced size.

    Attributes:
        size: The width and the height, after the EXIF rotation.
        preview_reduction: The reduction of the preview, which is the version that is searched for a face first.
    """

    size: tuple[int, int]
    preview_reduction: int

    def decode(self, reduction: int, region: Region | None = None) -> np.ndarray:
        """Return the RGB pixels of `region` (default: all) at 1 / `reduction` of their size. Call it once.

        The region's left and top must be multiples of `reduction`.
        """


class EncodedImage:
    """An UprightImage in a file whose header has been parsed. Raises ImageDecodeError."""

    def __init__(self, data: bytes) -> None:
        self._data = remove_invalid_png_metadata(_restore_end_marker(data))
        with convert_decode_errors():
            size = _get_size_of_untagged_jpeg(self._data)
            if size:
                self.size = size
                self._orientation = UPRIGHT_ORIENTATION
                self._is_plain_jpeg = True
            else:
                self._parse_header_with_pillow()
        self.preview_reduction = compute_preview_reduction(self.size)

    def estimate_peak_bytes(self, reduction: int) -> int:
        """Return the memory that the file and `decode(reduction)` need together."""
        pixel_count = math.prod(self.size)
        copy_count = _PEAK_COPY_COUNT
        if pixel_count > _MAX_SMALL_PIXELS:
            image = self._image
            if image.format in ("JPEG", "MPO") and not image.info.get("progressive"):
                pixel_count //= min(reduction, _MAX_JPEG_REDUCTION) ** 2
            if self._orientation == UPRIGHT_ORIENTATION and image.mode == "RGB" and image.format in _STREAMED_FORMATS:
                copy_count = 1
        return len(self._data) + pixel_count * _BYTES_PER_PIXEL * copy_count

    def decode(self, reduction: int, region: Region | None = None) -> np.ndarray:
        """Return the RGB pixels of `region` (default: all) at 1 / `reduction` of their size. Call it once."""
        with convert_decode_errors():
            if region is None:
                pixels = self._decode_plain_jpeg(reduction)
                if pixels is not None:
                    return pixels
            draft_reduction = self._request_draft(reduction)
            rgb = self._decode_upright_rgb()
            if region or reduction > draft_reduction:
                edges = region or (0, 0, *self.size)
                left, top, right, bottom = (math.ceil(edge / draft_reduction) for edge in edges)
                rgb = rgb.reduce(reduction // draft_reduction, (left, top, right, bottom))
            return np.asarray(rgb)

    @cached_property
    def _image(self) -> ImageFile.ImageFile:
        return _open_image(self._open_stream())

    def _parse_header_with_pillow(self) -> None:
        self._orientation = self._read_orientation()
        image = self._image
        self.size = image.size
        if self._orientation in TRANSPOSED_ORIENTATIONS and image.format != "TIFF":  # Pillow rotates a TIFF itself.
            self.size = (image.height, image.width)
        is_upright = self._orientation == UPRIGHT_ORIENTATION
        self._is_plain_jpeg = image.format == "JPEG" and image.mode in ("RGB", "L") and is_upright

    def _read_orientation(self) -> int:
        image = self._image
        if image.format == "PNG" and "exif" not in image.info:
            # Pillow decodes a PNG to look for metadata after the pixels, so do that only if there is some, on a copy.
            if not any(marker in self._data for marker in _PNG_ORIENTATION_MARKERS):
                return UPRIGHT_ORIENTATION
            image = _open_image(self._open_stream())
        return read_orientation(image)

    def _decode_plain_jpeg(self, reduction: int) -> np.ndarray | None:
        """Return Pillow's pixels in half of its time, or None for a file that needs Pillow."""
        if not self._is_plain_jpeg or reduction > min(_MAX_JPEG_REDUCTION, *self.size):
            return None
        width, height = (math.ceil(side / reduction) for side in self.size)
        try:
            pixels = simplejpeg.decode_jpeg(self._data, min_width=width, min_height=height)
        except ValueError:  # Raised for any irregularity, including those that Pillow tolerates
            return None
        return pixels if pixels.shape[:2] == (height, width) else None

    def _request_draft(self, reduction: int) -> int:
        """Ask the decoder to reduce by up to `reduction`, and return the reduction that it will apply."""
        width, height = self._image.size
        draft = self._image.draft(None, (max(width // reduction, 1), max(height // reduction, 1)))
        if not draft:
            return 1
        _, (_, _, draft_width, _) = draft
        return round(width / draft_width)

    def _decode_upright_rgb(self) -> Image.Image:
        image = self._image
        if image.format == "TIFF":  # Allocated here, or Pillow would apply its own pixel limit.
            tags = image.getexif()
            stored_size = (tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength])
            image.im = Image.new(image.mode, stored_size, None).im
        has_16_bit_colour = image.mode.startswith("RGB") and ";16" in str(image.tile[:1]) and image.format != "BMP"
        rgb = convert_to_rgb(image)
        if has_16_bit_colour and np.asarray(rgb).max() < _HIGH_BYTE_LIMIT:  # Pillow has dropped the low bytes.
            rgb = self._decode_with_opencv()
        if image.format == "TIFF":  # Pillow rotates a TIFF itself.
            return rgb
        return apply_orientation(rgb, self._orientation)

    def _decode_with_opencv(self) -> Image.Image:
        data = np.frombuffer(self._open_stream().read(), np.uint8)
        flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
        return scale_to_bytes(cv2.imdecode(data, flags))

    def _open_stream(self) -> IO[bytes]:
        if not self._data:
            raise ImageDecodeError("the file is empty")
        if self._data.startswith(b"BZh"):
            return io.BytesIO(remove_invalid_png_metadata(_decompress_bzip2(self._data)))
        return io.BytesIO(self._data)


def floor_to_power_of_two(value: float) -> int:
    """Return the largest power of two up to `value`, and at least 1."""
    exponent = int(value).bit_length() - 1
    return 1 << max(exponent, 0)


def compute_preview_reduction(size: tuple[int, int]) -> int:
    """Return the largest power of two that reduces the longer side of `size` to no less than 512 pixels."""
    return floor_to_power_of_two(max(size) / _MIN_PREVIEW_SIDE)


def validate_pixel_count(size: tuple[int, int]) -> None:
    """Raise ImageDecodeError if an image of `size` has more than MAX_PIXELS."""
    if math.prod(size) > MAX_PIXELS:
        raise ImageDecodeError(_TOO_LARGE)


@contextmanager
def convert_decode_errors() -> Iterator[None]:
    """Return a context that converts a decoder's exceptions to ImageDecodeError."""
    try:
        yield
    except (MemoryError, ImageDecodeError):
        raise
    except Exception as error:  # Pillow's decoders raise many types on corrupt input.
        raise ImageDecodeError(str(error) or type(error).__name__) from None


def _decompress_bzip2(data: bytes) -> bytes:
    with bz2.open(io.BytesIO(data)) as stream:
        head = stream.read(_BZIP2_HEADER_BYTES)
        if len(head) < _BZIP2_HEADER_BYTES:
            return head
        stream.seek(0)
        _open_image(stream)  # Rejects a decompression bomb from its header.
        stream.seek(0)
        return stream.read(MAX_IMAGE_BYTES)


def _open_image(stream: IO[bytes]) -> ImageFile.ImageFile:
    """Open like `Image.open`, with MAX_PIXELS instead of Pillow's global limit, which belongs to the host program."""
    signature = stream.read(_SIGNATURE_BYTES)
    stream.seek(0)
    image = _parse_header(_find_factory(signature), stream)
    validate_pixel_count(image.size)
    return image


def _find_factory(signature: bytes) -> _ImageFactory:
    """Return Pillow's class for the format whose files begin with `signature`."""
    if signature[4:12] in _HEIC_BRANDS:
        from pi_heif.as_plugin import HeifImageFile  # Not registered with Pillow, which belongs to the host program

        return HeifImageFile
    for format_name in _PLUGIN_NAMES:
        factory, accepts = Image.OPEN[format_name]
        if accepts and accepts(signature) is True:  # A plugin without its codec returns a message.
            return factory
    raise ImageDecodeError("not an image in a known format")


def _parse_header(factory: _ImageFactory, stream: IO[bytes]) -> ImageFile.ImageFile:
    """Call `factory`, and repeat that with a higher global pixel limit if the header exceeds it.

    Pillow 13 has no limit for a single call.
    """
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
    if not data.startswith(_JPEG_START_MARKER) or data.rfind(_JPEG_END_MARKER) >= data.rfind(_JPEG_SCAN_MARKER):
        return data
    restored = data.removesuffix(b"\xff") + _JPEG_END_MARKER
    with suppress(ValueError, KeyError):
        height, width, _, _ = simplejpeg.decode_jpeg_header(restored)
        if width * height <= MAX_PIXELS:
            simplejpeg.decode_jpeg(restored, "GRAY", min_width=1, min_height=1)  # Raises if scan data is missing
            return restored
    return data


def _get_size_of_untagged_jpeg(data: bytes) -> tuple[int, int] | None:
    """Return the size of a small JPEG without an orientation, ten times faster than Pillow parses its header."""
    if data.startswith(_JPEG_START_MARKER) and b"Exif" not in data and _XMP_ORIENTATION not in data:
        with suppress(ValueError, KeyError):
            height, width, color_space, _ = simplejpeg.decode_jpeg_header(data)
            if color_space in ("YCbCr", "Gray") and 0 < width * height <= _MAX_SMALL_PIXELS:
                return width, height
    return None
