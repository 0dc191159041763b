"""Measuring whether images are aligned as ArcFace's crops are, with the detector that needs no download."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from faceworth.imaging.alignment import ALIGNED_SIDE, TEMPLATE, compute_alignment_transforms
from faceworth.models.cache import Arrays, load_cached_arrays
from faceworth.models.detectors import MtcnnDetector
from faceworth.schemas.fingerprints import compute_digest

_BORDER = 24  # Pixels. The detector misses a face that fills its canvas.


def measure_misalignments(crops: Sequence[np.ndarray]) -> np.ndarray:
    """Return how far aligning each crop would move its landmarks, in pixels. Crops without a face are omitted."""
    images = np.stack(crops)
    key = [compute_digest(images.tobytes())]  # With the result cached, a rerun imports no torch.
    return load_cached_arrays("alignment", key, partial(_compute_distances, images))["distances"]


def _compute_distances(images: np.ndarray) -> Arrays:
    canvases = np.pad(images, [(0, 0), (_BORDER, _BORDER), (_BORDER, _BORDER), (0, 0)])
    confidences, candidates = MtcnnDetector("cpu", np.asarray).detect_faces(canvases)
    has_face = confidences[:, 0] > 0
    faces = candidates[has_face, 0] - _BORDER
    homogeneous_template = np.column_stack([TEMPLATE, np.ones(len(TEMPLATE))])
    moved_points = compute_alignment_transforms(faces, ALIGNED_SIDE) @ homogeneous_template.T
    point_distances = np.linalg.norm(moved_points - TEMPLATE.T, axis=1)
    return {"distances": point_distances.mean(axis=1)}
