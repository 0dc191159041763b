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
# The columns of a level's row: its first byte, its size, and the scale and the origin of its pixels in the full image
LEVEL_FIELDS = range(6)
OFFSET, WIDTH, HEIGHT, REDUCTION, LEFT, TOP = LEVEL_FIELDS
_MIN_HALVED_SIDE = 96  # No face crop shrinks a smaller level by enough to need another.
_MIN_SCALE = 0.6  # Shrinking a level to less than this aliases, so the next level is used.

# (pixels, one level of each image, transforms into those levels, side) -> uint8 RGB squares (images, side, side, 3)
type Resampler = Callable[[Array, Array, Array, int], Array]


def get_level_sizes(width: int, height: int) -> list[tuple[int, int]]:
    """Return the width and height of each level of a pyramid."""
    sizes = [(width, height)]
    while len(sizes) < LEVEL_COUNT and max(width, height) > _MIN_HALVED_SIDE and min(width, height) > 1:
        width = round(width / 2)
        height = round(height / 2)
        sizes.append((width, height))
    return sizes


def compute_pyramid_bytes(width: int, height: int) -> int:
    """Return the size of all levels of an RGB image of `width` x `height` pixels."""
    return sum(3 * level_width * level_height for level_width, level_height in get_level_sizes(width, height))


def write_pyramid(
    image: np.ndarray, pixels: np.ndarray, offset: int, reduction: int, origin: tuple[int, int]
) -> list[tuple[int, ...]]:
    """Write `image` and its halvings into `pixels` at `offset`, and return LEVEL_COUNT rows of LEVEL_FIELDS.

    `image` shows the full image from `origin` on, at 1 / `reduction` of its size.
    """
    levels: list[tuple[int, ...]] = []
    previous_level = None
    for width, height in get_level_sizes(image.shape[1], image.shape[0]):
        level = _get_level_pixels(pixels, offset, width, height)
        if previous_level is None:
            level[:] = image
        else:
            cv2.resize(previous_level, None, dst=level, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        levels.append((offset, width, height, reduction, *origin))
        previous_level = level
        offset += level.size
        reduction *= 2
    while len(levels) < LEVEL_COUNT:
        levels.append(levels[-1])
    return levels


def resample_with_opencv(pixels: np.ndarray, levels: np.ndarray, transforms: np.ndarray, side: int) -> np.ndarray:
    """Resample on a CPU, bilinearly and with black outside the image. It is a Resampler."""
    squares = np.empty((len(levels), side, side, 3), np.uint8)
    for square, level, transform in zip(squares, levels.tolist(), transforms, strict=True):
        level_pixels = _get_level_pixels(pixels, level[OFFSET], level[WIDTH], level[HEIGHT])
        cv2.warpAffine(level_pixels, transform, (side, side), square, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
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
        levels = self._select_levels(transforms)
        reductions = xp.astype(levels[:, REDUCTION, None, None], transforms.dtype)
        # A level's first pixel is centred on the first `reduction` pixels after its origin.
        shifts = transforms[:, :, 2:] - levels[:, LEFT:, None] - (reductions - 1) / 2
        level_transforms = xp.concat([transforms[:, :, :2], shifts], axis=2) / reductions
        return self.resampler(self.pixels, levels, level_transforms, side)

    def _select_levels(self, transforms: Array) -> Array:
        """Return each image's finest level that its transform shrinks to no less than _MIN_SCALE."""
        xp = array_namespace(transforms)
        axis_steps = xp.hypot(transforms[:, 0, :2], transforms[:, 1, :2])  # In pixels of the full image
        steps = xp.min(axis_steps, axis=1, keepdims=True)
        is_too_fine = self.levels[:, :-1, REDUCTION] <= _MIN_SCALE * steps
        level_indices = xp.sum(is_too_fine, axis=1)
        return xp.take_along_axis(self.levels, level_indices[:, None, None], axis=1)[:, 0]


def _get_level_pixels(pixels: np.ndarray, offset: int, width: int, height: int) -> np.ndarray:
    return pixels[offset : offset + 3 * width * height].reshape(height, width, 3)
