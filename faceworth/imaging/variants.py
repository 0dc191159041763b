"""A probe's degraded variants. Each is computed again from its source's file, its face and its recipe."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from faceworth.imaging.alignment import ALIGNED_SIDE, compute_alignment_transforms, compute_window_transforms
from faceworth.imaging.crops import Source, select_source
from faceworth.imaging.decode import EncodedImage
from faceworth.imaging.degradations import DEGRADATIONS, PORTRAIT_SIDE, degrade_portrait
from faceworth.imaging.pyramid import compute_pyramid_bytes, write_pyramid
from faceworth.schemas.fingerprints import compute_content_hash

_SEVERITIES = (2, 3, 4, 5, 5, 6, 6, 7, 7)  # Real sets have enough mild degradations.


class Recipe(NamedTuple):
    degradation: str
    severity: int
    sample_id: str  # The variant's, which seeds its noise


def draw_recipe(dataset: str, sample_id: str, seed: int) -> Recipe:
    severity_index, index = divmod(compute_content_hash(dataset, sample_id, seed), len(DEGRADATIONS))
    return Recipe(list(DEGRADATIONS)[index], _SEVERITIES[severity_index % len(_SEVERITIES)], sample_id)


@dataclass(frozen=True)
class VariantSource(Source):
    """A degraded portrait of PORTRAIT_SIDE pixels, which shows the square `window` of the image."""

    window: tuple[float, ...] = ()
    recipe: Recipe = Recipe("", 0, "")

    def compute_bytes(self, image: EncodedImage) -> int:
        return compute_pyramid_bytes(PORTRAIT_SIDE, PORTRAIT_SIDE)

    def write_pyramid(self, image: EncodedImage, pixels: np.ndarray, offset: int) -> list[tuple[int, ...]]:
        transforms = compute_window_transforms(np.array([self.window]), PORTRAIT_SIDE)
        portrait = Image.fromarray(Source(self.reduction, self.region).resample(image, transforms, PORTRAIT_SIDE))
        degradation, severity, sample_id = self.recipe
        variant = degrade_portrait(portrait, degradation, severity, compute_content_hash(sample_id))
        return write_pyramid(np.asarray(variant), pixels, offset, 1, (0, 0))


def select_variant_source(image: EncodedImage, face: np.ndarray, recipe: Recipe) -> tuple[Source, np.ndarray]:
    """Return the source of a variant's crops, and `face` in its coordinates."""
    centre, radius = (face[:2] + face[2:4]) / 2, max(face[2] - face[0], face[3] - face[1], 1)
    window, step = np.concatenate([centre - radius, centre + radius]), 2 * radius / PORTRAIT_SIDE
    source = select_source(image, window, step)
    variant_face = ((face.reshape(-1, 2) - window[:2]) / step).ravel().astype(np.float32)
    return VariantSource(source.reduction, source.region, tuple(window.tolist()), recipe), variant_face


def decode_variant_crop(data: bytes, face: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Return ArcFace's crop of a variant. Raises ImageDecodeError."""
    source, variant_face = select_variant_source(image := EncodedImage(data), face, recipe)
    return source.resample(image, compute_alignment_transforms(variant_face[None], ALIGNED_SIDE), ALIGNED_SIDE)
