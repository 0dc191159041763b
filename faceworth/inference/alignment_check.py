"""Measuring whether images are aligned as ArcFace's crops are, with the detector that needs no download."""

from collections.abc import Sequence

import numpy as np

from faceworth.imaging.alignment import ALIGNED_SIDE, TEMPLATE, compute_alignment_transforms
from faceworth.models.cache import Arrays, load_cached_arrays
from faceworth.models.detectors import MtcnnDetector
from faceworth.schemas.fingerprints import compute_digest

_BORDER = 24  # The detector misses a face that fills its canvas.


def measure_misalignments(crops: Sequence[np.ndarray]) -> np.ndarray:
    """Return how far aligning each crop would move its landmarks, in pixels. Crops without a face are omitted."""

    def compute_distances() -> Arrays:
        canvases = np.pad(np.stack(crops), [(0, 0), (_BORDER, _BORDER), (_BORDER, _BORDER), (0, 0)])
        confidences, faces = MtcnnDetector("cpu", np.asarray).detect_faces(canvases)
        transforms = compute_alignment_transforms(faces[confidences[:, 0] > 0, 0] - _BORDER, ALIGNED_SIDE)
        points = transforms @ np.column_stack([TEMPLATE, np.ones(5)]).T
        return {"distances": np.linalg.norm(points - TEMPLATE.T, axis=1).mean(axis=1)}

    key = compute_digest(np.stack(crops).tobytes())  # A rerun then imports no torch.
    return load_cached_arrays("alignment", [key], compute_distances)["distances"]
