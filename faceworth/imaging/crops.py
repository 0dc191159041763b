"""Selecting the pixels of an image that its crops are resampled from.

The selection depends only on the file and its stored face, so a comparator that is added later, `FaceDataset` and the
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
from faceworth.imaging.decode import EncodedImage, Region, UprightImage, floor_to_power_of_two
from faceworth.imaging.pyramid import LEVEL_COUNT, Pyramids, compute_pyramid_bytes, write_pyramid

MAX_SOURCE_SIDE = 2560  # With its halvings, a source is then under 26 MiB.
_FULL_DETAIL_BOX_WIDTH = FACENET_SIDE / FACENET_BOX_SCALE  # No crop enlarges a face whose box is this wide.
# The corners of an aligned crop, as columns of homogeneous coordinates
_CROP_CORNERS = np.array([[0, 0, ALIGNED_SIDE, ALIGNED_SIDE], [0, ALIGNED_SIDE, 0, ALIGNED_SIDE], [1, 1, 1, 1]])


@dataclass(frozen=True)
class Source:
    """A region of an image (default: all of it) at 1 / `reduction` of its size."""

    reduction: int
    region: Region | None = None

    def compute_bytes(self, image: UprightImage) -> int:
        """Return the size of the pyramid."""
        left, top, right, bottom = self.region or (0, 0, *image.size)
        width = math.ceil((right - left) / self.reduction)
        height = math.ceil((bottom - top) / self.reduction)
        return compute_pyramid_bytes(width, height)

    def write_pyramid(self, image: UprightImage, pixels: np.ndarray, offset: int) -> list[tuple[int, ...]]:
        """Decode into `pixels` at `offset` and return the levels. Raises ImageDecodeError."""
        origin = self.region[:2] if self.region else (0, 0)
        return write_pyramid(image.decode(self.reduction, self.region), pixels, offset, self.reduction, origin)

    def create_pyramids(self, image: UprightImage) -> Pyramids:
        """Decode into a new buffer, and return it as a batch of one image. Raises ImageDecodeError."""
        pixels = np.empty(self.compute_bytes(image), np.uint8)
        levels = self.write_pyramid(image, pixels, 0)
        return Pyramids(pixels, np.array([levels], np.int32))

    def resample(self, image: UprightImage, transforms: np.ndarray, side: int) -> np.ndarray:
        """Return the square of the one transform in `transforms`. Raises ImageDecodeError."""
        return self.create_pyramids(image).resample(transforms, side)[0]


def select_source(image: UprightImage, window: np.ndarray, max_reduction: float) -> Source:
    """Return the preview if its reduction is at most `max_reduction`, or else `window` at a finer level."""
    reduction = floor_to_power_of_two(max_reduction)
    if reduction >= image.preview_reduction:
        return Source(image.preview_reduction)
    while True:
        left, top, right, bottom = _expand_to_grid(window, image.size, reduction)
        if max(right - left, bottom - top) <= MAX_SOURCE_SIDE * reduction:
            return Source(reduction, (left, top, right, bottom))
        reduction *= 2


def select_crop_source(image: UprightImage, face: np.ndarray) -> Source:
    """Return the source of all crops of `face`."""
    box_width = face[2] - face[0]
    if box_width >= get_min_preview_box_width(image):
        return Source(image.preview_reduction)
    aligned_corners = compute_alignment_transforms(face[None], ALIGNED_SIDE)[0] @ _CROP_CORNERS
    facenet_corners = compute_facenet_transforms(face[None], ALIGNED_SIDE)[0] @ _CROP_CORNERS
    corners = np.hstack([aligned_corners, facenet_corners])
    window = np.concatenate([corners.min(axis=1), corners.max(axis=1)])
    return select_source(image, window, max(box_width, 1) / _FULL_DETAIL_BOX_WIDTH)


def get_min_preview_box_width(image: UprightImage) -> float:
    """Return the width of the narrowest face whose crops come from the preview."""
    if image.preview_reduction == 1:
        return -math.inf
    return _FULL_DETAIL_BOX_WIDTH * image.preview_reduction


def decode_aligned_crop(data: bytes, face: np.ndarray | None) -> np.ndarray:
    """Return ArcFace's crop of `face`, or without one the whole image at that size. Raises ImageDecodeError."""
    image = EncodedImage(data)
    if face is None:
        source = Source(image.preview_reduction)
        transforms = compute_window_transforms(np.array([[0, 0, *image.size]]), ALIGNED_SIDE)
    else:
        source = select_crop_source(image, face)
        transforms = compute_alignment_transforms(face[None], ALIGNED_SIDE)
    return source.resample(image, transforms, ALIGNED_SIDE)


def _expand_to_grid(window: np.ndarray, image_size: tuple[int, int], reduction: int) -> Region:
    """Return a non-empty region of the image that contains `window` and a margin.

    It starts on a pixel of the coarsest level, so that every level has the pixels of the whole image's pyramid.
    """
    cell_side = reduction << (LEVEL_COUNT - 1)
    last_cells = (np.array(image_size) - 1) // cell_side
    starts = np.clip(window[:2] // cell_side - 1, 0, last_cells) * cell_side
    stops = np.maximum((window[2:] // cell_side + 2) * cell_side, starts + cell_side)
    stops = np.minimum(stops, image_size)
    return int(starts[0]), int(starts[1]), int(stops[0]), int(stops[1])
