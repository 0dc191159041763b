"""A probe's degraded variants. Each is computed again from its source's file, its face and its specification."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from faceworth.imaging.alignment import (
    ALIGNED_SIDE,
    compute_alignment_transforms,
    compute_extent,
    compute_face_window,
    compute_window_transforms,
)
from faceworth.imaging.crops import Source, select_source
from faceworth.imaging.decode import EncodedImage, UprightImage
from faceworth.imaging.degradations import DEGRADATIONS, PORTRAIT_SIDE, degrade_portrait
from faceworth.imaging.pyramid import compute_pyramid_bytes, write_pyramid
from faceworth.schemas.fingerprints import compute_content_hash

_SEVERITIES = (2, 3, 4, 5, 5, 6, 6, 7, 7)  # Real sets have enough mild degradations.


class DegradationSpec(NamedTuple):
    """The degradation that produces one variant. The fields are named as the columns that store them."""

    degradation: str
    severity: int
    sample_id: str  # The variant's, which seeds its noise


def draw_degradation_spec(dataset: str, sample_id: str, seed: int) -> DegradationSpec:
    """Return a pseudo-random degradation and severity for the variant `sample_id`."""
    hash_value = compute_content_hash(dataset, sample_id, seed)
    quotient, degradation_index = divmod(hash_value, len(DEGRADATIONS))
    degradation = list(DEGRADATIONS)[degradation_index]
    severity = _SEVERITIES[quotient % len(_SEVERITIES)]
    return DegradationSpec(degradation, severity, sample_id)


@dataclass(frozen=True, kw_only=True)
class VariantSource(Source):
    """A degraded portrait of PORTRAIT_SIDE pixels, which shows the square `window` of the image."""

    window: tuple[float, ...]
    spec: DegradationSpec

    def compute_bytes(self, image: UprightImage) -> int:
        """Return the size of the portrait's pyramid."""
        return compute_pyramid_bytes(PORTRAIT_SIDE, PORTRAIT_SIDE)

    def write_pyramid(self, image: UprightImage, pixels: np.ndarray, offset: int) -> list[tuple[int, ...]]:
        """Write the degraded portrait into `pixels` at `offset`, and return the levels. Raises ImageDecodeError."""
        transforms = compute_window_transforms(np.array([self.window]), PORTRAIT_SIDE)
        portrait = Source(self.reduction, self.region).resample(image, transforms, PORTRAIT_SIDE)
        seed = compute_content_hash(self.spec.sample_id)
        variant = degrade_portrait(Image.fromarray(portrait), self.spec.degradation, self.spec.severity, seed)
        return write_pyramid(np.asarray(variant), pixels, offset, 1, (0, 0))


def select_variant_source(image: UprightImage, face: np.ndarray, spec: DegradationSpec) -> tuple[Source, np.ndarray]:
    """Return the source of a variant's crops, and `face` in its coordinates."""
    radius = compute_extent(face)  # The face fills the middle half of the portrait.
    window = compute_face_window(face, radius)
    step = 2 * radius / PORTRAIT_SIDE
    source = select_source(image, window, step)
    variant_source = VariantSource(source.reduction, source.region, window=tuple(window.tolist()), spec=spec)
    points = (face.reshape(-1, 2) - window[:2]) / step
    return variant_source, points.ravel().astype(np.float32)


def decode_variant_crop(data: bytes, face: np.ndarray, spec: DegradationSpec) -> np.ndarray:
    """Return ArcFace's crop of a variant. Raises ImageDecodeError."""
    image = EncodedImage(data)
    source, variant_face = select_variant_source(image, face, spec)
    transforms = compute_alignment_transforms(variant_face[None], ALIGNED_SIDE)
    return source.resample(image, transforms, ALIGNED_SIDE)
