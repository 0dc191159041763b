"""Converting Pillow images of any mode, depth and EXIF orientation to upright 8-bit RGB."""

from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image

UPRIGHT_ORIENTATION = 1
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # These exchange the width and the height.
# For each EXIF orientation. Pillow's `exif_transpose` also rewrites the metadata, which fails on an invalid entry.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_BIT_DEPTHS = (8, 10, 12, 14)  # Sensors store these in 16 bits without declaring it.
_MAX_16_BIT_VALUE = 65535


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, or UPRIGHT_ORIENTATION if it has no valid one."""
    with suppress(Exception):  # Invalid metadata does not make the pixels unreadable.
        return int(image.getexif().get(ExifTags.Base.Orientation, UPRIGHT_ORIENTATION))
    return UPRIGHT_ORIENTATION


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Return the upright form of an image whose EXIF orientation is `orientation`."""
    if orientation not in _TRANSPOSITIONS:
        return image
    return image.transpose(_TRANSPOSITIONS[orientation])


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` in 8-bit RGB, ignoring its transparency. An image in that mode is loaded and not copied."""
    if image.mode.startswith(("I", "F")):  # convert() would clip these modes instead of scaling them.
        values = np.nan_to_num(np.asarray(image, np.float32))
        if image.mode == "F" and values.max() <= 1:
            values = values * 255
        image = scale_to_bytes(values)
    image.load()
    if image.mode == "RGB":
        return image
    if "transparency" in image.info:  # convert() warns about a palette with transparency.
        image = image.copy()
        del image.info["transparency"]
    return image.convert("RGB")


def scale_to_bytes(values: np.ndarray) -> Image.Image:
    """Return `values` as an 8-bit image, assuming the smallest usual bit depth that contains them all."""
    scaled = values * np.float32(255 / _infer_white_level(values.max()))
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))


def _infer_white_level(max_value: float) -> int:
    for depth in _BIT_DEPTHS:
        if max_value < 2**depth:
            return 2**depth - 1
    return _MAX_16_BIT_VALUE
