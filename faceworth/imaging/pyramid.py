"""Images of any size as pyramids in one flat buffer, and resampling them to squares.

Bilinear sampling aliases when it shrinks by much, so each image is stored with its halvings, and a resampling reads the
level nearest to its scale.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from array_api_compat import array_namespace

from faceworth.imaging.arrays import Array

LEVEL_COUNT = 6  # A pyramid with fewer levels repeats its last one.
LEVEL_FIELDS = OFFSET, WIDTH, HEIGHT, REDUCTION, LEFT, TOP = range(6)
_MIN_HALVED_SIDE = 96  # No face crop shrinks a smaller level by enough to need another.
_MIN_SCALE = 0.6  # Below it, the next level is used.

# (pixels, one level of each image, transforms into those levels, side) -> uint8 RGB squares (images, side, side, 3)
type Resampler = Callable[[Array, Array, Array, int], Array]


def get_level_sizes(width: int, height: int) -> list[tuple[int, int]]:
    """Return the width and height of each level of a pyramid."""
    sizes = [(width, height)]
    while len(sizes) < LEVEL_COUNT and max(width, height) > _MIN_HALVED_SIDE and min(width, height) > 1:
        width, height = round(width / 2), round(height / 2)
        sizes.append((width, height))
    return sizes


def compute_pyramid_bytes(width: int, height: int) -> int:
    return sum(3 * level_width * level_height for level_width, level_height in get_level_sizes(width, height))


def write_pyramid(
    image: np.ndarray, pixels: np.ndarray, offset: int, reduction: int, origin: tuple[int, int]
) -> list[tuple[int, ...]]:
    """Write `image` and its halvings into `pixels` at `offset`, and return LEVEL_COUNT rows of LEVEL_FIELDS.

    `image` shows the full image from `origin` on, at 1 / `reduction` of its size.
    """
    levels: list[tuple[int, ...]] = []
    for width, height in get_level_sizes(image.shape[1], image.shape[0]):
        level = pixels[offset : offset + 3 * width * height].reshape(height, width, 3)
        if levels:
            cv2.resize(image, None, level, 0.5, 0.5, cv2.INTER_AREA)
        else:
            level[:] = image
        levels.append((offset, width, height, reduction, *origin))
        image, offset, reduction = level, offset + level.size, 2 * reduction
    return levels + levels[-1:] * (LEVEL_COUNT - len(levels))


def resample_with_opencv(pixels: np.ndarray, levels: np.ndarray, transforms: np.ndarray, side: int) -> np.ndarray:
    """The Resampler of a CPU: bilinear, and black outside the image."""
    squares = np.empty((len(levels), side, side, 3), np.uint8)
    for square, (offset, width, height, *_), transform in zip(squares, levels.tolist(), transforms, strict=True):
        level = pixels[offset : offset + 3 * width * height].reshape(height, width, 3)
        cv2.warpAffine(level, transform, (side, side), square, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    return squares


@dataclass(frozen=True)
class Pyramids:
    """A batch of images. `levels` is int32 (images, LEVEL_COUNT, LEVEL_FIELDS), and indexes the uint8 `pixels`."""

    pixels: Array
    levels: Array
    resampler: Resampler = resample_with_opencv

    def resample(self, transforms: Array, side: int) -> Array:
        """Return uint8 RGB squares. `transforms` (images, 2, 3) map a square's pixel indices to the full image's."""
        xp = array_namespace(transforms)
        steps = xp.min(xp.hypot(transforms[:, 0, :2], transforms[:, 1, :2]), axis=1, keepdims=True)
        level_indices = xp.sum(self.levels[:, :-1, REDUCTION] <= _MIN_SCALE * steps, axis=1)
        levels = xp.take_along_axis(self.levels, level_indices[:, None, None], axis=1)[:, 0]
        reductions = xp.astype(levels[:, REDUCTION, None, None], transforms.dtype)
        shifts = transforms[:, :, 2:] - levels[:, LEFT:, None] - (reductions - 1) / 2
        return self.resampler(self.pixels, levels, xp.concat([transforms[:, :, :2], shifts], axis=2) / reductions, side)
