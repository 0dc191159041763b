"""Degradations of a 256 x 256 portrait whose face fills the middle half, for the demo and for `--augment`.

Labels store only the name and the severity of a variant's degradation, so any change here changes the pixels of runs
that are already stored.
"""

import io
from collections.abc import Callable
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

PORTRAIT_SIDE = 256
SEVERITIES = (1, 2, 3, 4, 5)  # Those of the demo. At 6 and 7, a face is barely recognisable.
_NORMAL_QUANTILES = np.array([NormalDist().inv_cdf((index + 0.5) / 256) for index in range(256)])
_SENSOR_NOISE = 1.5  # A standard deviation, in grey levels
# The occluding rectangle covers the lower face, and grows upwards with the severity.
_OCCLUDER_LEFT = 76
_OCCLUDER_RIGHT = 180
_OCCLUDER_BOTTOM = 200
_OCCLUDER_COLOUR = 0x8AA8C0  # For the seed 0: the blue of a surgical mask


class Degradation(NamedTuple):
    """A function of a portrait, a parameter and a seed, and its parameter at each severity."""

    function: Callable[[Image.Image, Any, int], Image.Image]
    parameters: tuple[Any, ...]


def _blur_image(image: Image.Image, radius: float, _seed: int) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(radius))


def _add_noise(image: Image.Image, standard_deviation: float, seed: int) -> Image.Image:
    """Add Gaussian noise from a table of quantiles. NumPy keeps raw bits stable between releases, but not `normal`."""
    pixels = np.asarray(image)
    noise_values = np.rint(standard_deviation * _NORMAL_QUANTILES).astype(np.int16)
    random_words = np.random.PCG64(seed).random_raw(pixels.size // 8)
    random_bytes = random_words.astype("<u8").view(np.uint8).reshape(pixels.shape)
    noisy_pixels = pixels + noise_values.take(random_bytes)
    return Image.fromarray(noisy_pixels.clip(0, 255).astype(np.uint8))


def _darken_image(image: Image.Image, gain: float, seed: int) -> Image.Image:
    """Multiply by `gain`, and add sensor noise, which does not decrease with the light."""
    table = (np.float32(gain) * np.arange(256, dtype=np.float32)).astype(int)  # Pillow's releases round differently.
    darkened = image.point(table.tolist() * 3)
    return _add_noise(darkened, _SENSOR_NOISE, seed)


def _compress_image(image: Image.Image, quality_and_reduction: tuple[int, int], _seed: int) -> Image.Image:
    quality, reduction = quality_and_reduction
    file = io.BytesIO()
    image.reduce(reduction).save(file, "JPEG", quality=quality)
    return Image.open(file).resize(image.size)


def _reduce_resolution(image: Image.Image, side: int, _seed: int) -> Image.Image:
    return image.resize((side, side)).resize(image.size)


def _occlude_face(image: Image.Image, top: int, seed: int) -> Image.Image:
    packed_colour = (_OCCLUDER_COLOUR + seed) % (1 << 24)
    colour = tuple(packed_colour.to_bytes(3))
    occluded = image.copy()
    ImageDraw.Draw(occluded).rectangle((_OCCLUDER_LEFT, top, _OCCLUDER_RIGHT, _OCCLUDER_BOTTOM), colour)
    return occluded


DEGRADATIONS = {
    "blur": Degradation(_blur_image, (1, 2, 3, 4.5, 6, 7.5, 9)),
    "noise": Degradation(_add_noise, (8, 16, 28, 42, 60, 90, 130)),
    "exposure": Degradation(_darken_image, (0.6, 0.35, 0.2, 0.13, 0.08, 0.05, 0.03)),
    "compression": Degradation(_compress_image, ((40, 1), (20, 1), (10, 1), (6, 1), (3, 1), (5, 2), (4, 3))),
    "resolution": Degradation(_reduce_resolution, (128, 80, 56, 40, 30, 24, 18)),
    "occlusion": Degradation(_occlude_face, (182, 172, 160, 148, 136, 124, 110)),
}


def degrade_portrait(portrait: Image.Image, degradation: str, severity: int, seed: int = 0) -> Image.Image:
    """Return a copy of `portrait` with one of DEGRADATIONS, at a `severity` from 1 to 7."""
    function, parameters = DEGRADATIONS[degradation]
    return function(portrait, parameters[severity - 1], seed)
