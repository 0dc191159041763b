"""The faces that int8 is calibrated on, and those of other subjects that it is checked on.

They are packaged faces instead of a run's own, so that a model is quantised identically for every input and worker.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import ImageOps

from faceworth.imaging.degradations import DEGRADATIONS, PORTRAIT_SIDE, degrade_portrait
from faceworth.imaging.sample_faces import SampleFace, build_pyramids, load_sample_faces
from faceworth.models.handlers import get_comparator_handler
from faceworth.schemas.job import ModelSpec

_CALIBRATION_SUBJECT_COUNT = 3  # Of the eight packaged faces. The check needs the others for non-mated pairs.
_CALIBRATION_VARIANTS_PER_SUBJECT = 16
_CHECK_VARIANTS_PER_SUBJECT = 24
_LANDMARK_JITTER = 2.0  # Standard deviation, in pixels of the portrait
_UNDEGRADED_INTERVAL = 4  # Every fourth variant has full contrast, so that the calibration sees large activations.
_MAX_SEVERITY = 4
_MIRROR_PROBABILITY = 0.5
# A face's points are two corners of its box, the eyes, the nose and the corners of the mouth. Mirroring swaps sides.
_MIRRORED_X_INDICES = [1, 0, 3, 2, 4, 6, 5]
_MIRRORED_Y_INDICES = [0, 1, 3, 2, 4, 6, 5]


def crop_calibration_faces(spec: ModelSpec, side: int) -> np.ndarray:
    """Return the crops from which the quantiser takes the ranges of a comparator's activations."""
    samples = load_sample_faces()[:_CALIBRATION_SUBJECT_COUNT]
    return _crop_variants(spec, side, samples, _CALIBRATION_VARIANTS_PER_SUBJECT)


def crop_check_faces(spec: ModelSpec, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the crops on which int8 is compared with float32, and the subject index of each."""
    samples = load_sample_faces()[_CALIBRATION_SUBJECT_COUNT:]
    crops = _crop_variants(spec, side, samples, _CHECK_VARIANTS_PER_SUBJECT)
    subject_indices = np.arange(len(samples)).repeat(_CHECK_VARIANTS_PER_SUBJECT)
    return crops, subject_indices


def _crop_variants(spec: ModelSpec, side: int, samples: Sequence[SampleFace], variant_count: int) -> np.ndarray:
    variants: list[SampleFace] = []
    for sample in samples:
        variants.extend(_generate_variants(sample, variant_count))
    pyramids, faces = build_pyramids(variants)
    return get_comparator_handler(spec.kind).crop_faces(pyramids, faces, side)


def _generate_variants(sample: SampleFace, count: int) -> Iterator[SampleFace]:
    """Yield mirrored, misaligned and degraded copies."""
    random = np.random.default_rng(0)
    original_points = sample.face.reshape(-1, 2)
    for index in range(count):
        points = original_points + random.normal(0, _LANDMARK_JITTER, original_points.shape)
        if index % _UNDEGRADED_INTERVAL == 0:
            portrait = ImageOps.autocontrast(sample.portrait, cutoff=index // _UNDEGRADED_INTERVAL)
        else:
            degradation = random.choice(list(DEGRADATIONS))
            severity = int(random.integers(1, _MAX_SEVERITY + 1))
            portrait = degrade_portrait(sample.portrait, degradation, severity)
        if random.random() < _MIRROR_PROBABILITY:
            portrait = ImageOps.mirror(portrait)
            points = np.column_stack([PORTRAIT_SIDE - points[_MIRRORED_X_INDICES, 0], points[_MIRRORED_Y_INDICES, 1]])
        yield SampleFace(portrait, points.ravel())
