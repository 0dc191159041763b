"""Which pixels of an image its crops are resampled from.

The choice depends only on the file and its stored face, so a comparator that is added later, `FaceDataset` and the
exports all get the crop that was labelled.
"""

import math
from dataclasses import dataclass

import numpy as np

from faceworth.imaging.alignment import (
    ALIGNED_SIDE,
    FACENET_BOX_SCALE,
    FACENET_SIDE,
    compute_alignment_transforms,
    compute_facenet_transforms,
    compute_window_transforms,
)
from faceworth.imaging.decode import EncodedImage, Region, floor_to_power_of_two
from faceworth.imaging.pyramid import LEVEL_COUNT, Pyramids, compute_pyramid_bytes, write_pyramid

MAX_SOURCE_SIDE = 2560  # With its halvings, a source is then under 26 MiB.
_FULL_DETAIL_BOX_WIDTH = FACENET_SIDE / FACENET_BOX_SCALE


@dataclass(frozen=True)
class Source:
    """A region of an image (default: all of it) at 1 / `reduction` of its size."""

    reduction: int
    region: Region | None = None

    def compute_bytes(self, image: EncodedImage) -> int:
        """Return the size of the pyramid."""
        left, top, right, bottom = self.region or (0, 0, *image.size)
        return compute_pyramid_bytes(*(math.ceil(side / self.reduction) for side in (right - left, bottom - top)))

    def write_pyramid(self, image: EncodedImage, pixels: np.ndarray, offset: int) -> list[tuple[int, ...]]:
        """Decode into `pixels` at `offset` and return the levels. Raises ImageDecodeError."""
        origin = self.region[:2] if self.region else (0, 0)
        return write_pyramid(image.decode(self.reduction, self.region), pixels, offset, self.reduction, origin)

    def resample(self, image: EncodedImage, transforms: np.ndarray, side: int) -> np.ndarray:
        """Return the square of the one transform in `transforms`. Raises ImageDecodeError."""
        pixels = np.empty(self.compute_bytes(image), np.uint8)
        levels = np.array([self.write_pyramid(image, pixels, 0)], np.int32)
        return Pyramids(pixels, levels).resample(transforms, side)[0]


def select_source(image: EncodedImage, window: np.ndarray, max_reduction: float) -> Source:
    """Return the preview if its reduction is at most `max_reduction`, or else `window` at a finer level."""
    reduction = floor_to_power_of_two(max_reduction)
    if reduction >= image.preview_reduction:
        return Source(image.preview_reduction)
    while True:
        step = reduction << (LEVEL_COUNT - 1)  # Then every level has the pixels of the whole image's pyramid.
        starts = np.clip(window[:2] // step - 1, 0, (np.array(image.size) - 1) // step) * step
        stops = np.minimum(np.maximum((window[2:] // step + 2) * step, starts + step), image.size)
        if (stops - starts).max() <= MAX_SOURCE_SIDE * reduction:
            left, top, right, bottom = map(int, (*starts, *stops))
            return Source(reduction, (left, top, right, bottom))
        reduction *= 2


def select_crop_source(image: EncodedImage, face: np.ndarray) -> Source:
    """Return the source of all crops of `face`."""
    if face[2] - face[0] >= get_min_preview_box_width(image):
        return Source(image.preview_reduction)
    corners = np.array([[0, 0, 1, 1], [0, 1, 0, 1], [1, 1, 1, 1]]) * [[ALIGNED_SIDE], [ALIGNED_SIDE], [1]]
    builders = compute_alignment_transforms, compute_facenet_transforms
    points = np.hstack([build(face[None], ALIGNED_SIDE)[0] @ corners for build in builders])
    window = np.concatenate([points.min(axis=1), points.max(axis=1)])
    return select_source(image, window, max(face[2] - face[0], 1) / _FULL_DETAIL_BOX_WIDTH)


def get_min_preview_box_width(image: EncodedImage) -> float:
    """Return the width of the narrowest face whose crops come from the preview."""
    return _FULL_DETAIL_BOX_WIDTH * image.preview_reduction if image.preview_reduction > 1 else -math.inf


def decode_aligned_crop(data: bytes, face: np.ndarray | None) -> np.ndarray:
    """Return ArcFace's crop of `face`, or without one the whole image at that size. Raises ImageDecodeError."""
    image = EncodedImage(data)
    if face is None:
        source = Source(image.preview_reduction)
        transforms = compute_window_transforms(np.array([[0, 0, *image.size]]), ALIGNED_SIDE)
    else:
        source, transforms = select_crop_source(image, face), compute_alignment_transforms(face[None], ALIGNED_SIDE)
    return source.resample(image, transforms, ALIGNED_SIDE)
