"""Degradations of a 256 x 256 portrait whose face fills the middle half, for the demo and for `--augment`.

Labels store only a variant's recipe, so any change here changes the pixels of runs that are already stored.
"""

import io
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

PORTRAIT_SIDE = 256
SEVERITIES = (1, 2, 3, 4, 5)  # Those of the demo. At 6 and 7, a face is barely recognisable.
_NORMAL_QUANTILES = np.array([NormalDist().inv_cdf((index + 0.5) / 256) for index in range(256)])


def _blur_image(image: Image.Image, radius: float, _seed: int) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(radius))


def _add_noise(image: Image.Image, standard_deviation: float, seed: int) -> Image.Image:
    """Gaussian noise from a table of quantiles. NumPy keeps raw bits stable between releases, but not `normal`."""
    pixels, noise_values = np.asarray(image), np.rint(standard_deviation * _NORMAL_QUANTILES).astype(np.int16)
    indices = np.random.PCG64(seed).random_raw(pixels.size // 8).astype("<u8").view(np.uint8).reshape(pixels.shape)
    return Image.fromarray((pixels + noise_values.take(indices)).clip(0, 255).astype(np.uint8))


def _darken_image(image: Image.Image, gain: float, seed: int) -> Image.Image:
    """Sensor noise does not fall with the light."""
    table = (np.float32(gain) * np.arange(256, dtype=np.float32)).astype(int)  # Pillow's releases round differently.
    return _add_noise(image.point(table.tolist() * 3), 1.5, seed)


def _compress_image(image: Image.Image, quality_and_reduction: tuple[int, int], _seed: int) -> Image.Image:
    quality, reduction = quality_and_reduction
    image.reduce(reduction).save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file).resize(image.size)


def _reduce_resolution(image: Image.Image, side: int, _seed: int) -> Image.Image:
    return image.resize((side, side)).resize(image.size)


def _occlude_face(image: Image.Image, top: int, seed: int) -> Image.Image:
    image, colour = image.copy(), (0x8AA8C0 + seed).to_bytes(9)[-3:]
    ImageDraw.Draw(image).rectangle((76, top, 180, 200), tuple(colour))
    return image


# The function, and its parameter at each severity
DEGRADATIONS: dict[str, tuple[Callable[[Image.Image, Any, int], Image.Image], tuple[Any, ...]]] = {
    "blur": (_blur_image, (1, 2, 3, 4.5, 6, 7.5, 9)),
    "noise": (_add_noise, (8, 16, 28, 42, 60, 90, 130)),
    "exposure": (_darken_image, (0.6, 0.35, 0.2, 0.13, 0.08, 0.05, 0.03)),
    "compression": (_compress_image, ((40, 1), (20, 1), (10, 1), (6, 1), (3, 1), (5, 2), (4, 3))),
    "resolution": (_reduce_resolution, (128, 80, 56, 40, 30, 24, 18)),
    "occlusion": (_occlude_face, (182, 172, 160, 148, 136, 124, 110)),
}


def degrade_portrait(portrait: Image.Image, degradation: str, severity: int, seed: int = 0) -> Image.Image:
    function, parameters = DEGRADATIONS[degradation]
    return function(portrait, parameters[severity - 1], seed)
