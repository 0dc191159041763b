"""The forms of an image that a Python caller has in memory: encoded bytes, a Pillow image or an array."""

import threading
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image

from faceworth.imaging.decode import (
    EncodedImage,
    ImageDecodeError,
    Region,
    UprightImage,
    compute_preview_reduction,
    convert_decode_errors,
    validate_pixel_count,
)
from faceworth.imaging.rgb_conversion import apply_orientation, convert_to_rgb, read_orientation
from faceworth.schemas.limits import FILE_TOO_LARGE, MAX_IMAGE_BYTES

type ImageInput = Image.Image | np.ndarray | bytes | bytearray | memoryview
type ImageOpener = Callable[[], UprightImage]  # Called for each decoding, because an UprightImage allows only one

_CHANNEL_COUNTS = (1, 3, 4)  # Grey, RGB and RGBA
# Pillow loads an opened file on first use, which fails if two threads share the image. An image's id selects its
# lock, so that different images load concurrently. The count is prime, because ids are multiples of 16.
_LOAD_LOCKS = [threading.Lock() for _ in range(61)]


class DecodedImage:
    """An UprightImage whose pixels are those of an upright Pillow image in RGB."""

    def __init__(self, rgb: Image.Image) -> None:
        self._rgb = rgb
        self.size = rgb.size
        self.preview_reduction = compute_preview_reduction(rgb.size)

    def decode(self, reduction: int, region: Region | None = None) -> np.ndarray:
        """Return the RGB pixels of `region` (default: all) at 1 / `reduction` of their size."""
        return np.asarray(self._rgb.reduce(reduction, region))


def create_image_opener(image: ImageInput) -> ImageOpener:
    """Return a function that opens `image`. Raises ImageDecodeError, with the cause, if `image` is invalid."""
    if isinstance(image, bytes | bytearray | memoryview):
        if len(image) > MAX_IMAGE_BYTES:
            raise ImageDecodeError(FILE_TOO_LARGE)
        return partial(EncodedImage, bytes(image))
    if isinstance(image, np.ndarray):
        return partial(DecodedImage, _convert_array(image))
    if isinstance(image, Image.Image):
        return partial(DecodedImage, _convert_pillow_image(image))
    raise ImageDecodeError(
        f"its type is {type(image).__name__}; expected a PIL image, a NumPy array or encoded bytes, "
        "such as Path(file).read_bytes()"
    )


def _convert_pillow_image(image: Image.Image) -> Image.Image:
    _validate_size(image.size)
    lock = _LOAD_LOCKS[id(image) % len(_LOAD_LOCKS)]
    with lock, convert_decode_errors():
        rgb = convert_to_rgb(image)
        # Read after the pixels, because loading a TIFF applies its orientation and deletes the tag.
        orientation = read_orientation(image)
    return apply_orientation(rgb, orientation)


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8:
        raise ImageDecodeError(
            f"its dtype is {array.dtype}, whose range is ambiguous; expected uint8 with values from 0 to 255"
        )
    has_channel_axis = array.ndim == 3 and array.shape[2] in _CHANNEL_COUNTS
    if not has_channel_axis and array.ndim != 2:
        raise ImageDecodeError(
            f"its shape is {array.shape}; expected one image with its channels last: "
            "(height, width, 3) for RGB, (height, width, 4) for RGBA or (height, width) for grey"
        )
    height, width = array.shape[:2]
    _validate_size((width, height))
    if has_channel_axis and array.shape[2] == 1:
        array = array[:, :, 0]
    return convert_to_rgb(Image.fromarray(array))


def _validate_size(size: tuple[int, int]) -> None:
    width, height = size
    if width == 0 or height == 0:
        raise ImageDecodeError(f"it is empty: {width} x {height} pixels")
    validate_pixel_count(size)
