"""The faces that int8 is calibrated on, and those of other subjects that it is checked on.

They are packaged faces instead of a run's own, so that a model is quantised identically for every input and worker.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import ImageOps

from faceworth.imaging.degradations import DEGRADATIONS, PORTRAIT_SIDE, degrade_portrait
from faceworth.imaging.sample_faces import SampleFace, build_pyramids, load_sample_faces
from faceworth.models.comparators import crop_faces
from faceworth.schemas.job import ModelSpec

_CALIBRATION_SUBJECT_COUNT = 3
_LANDMARK_JITTER = 2.0  # Standard deviation, in pixels of the portrait


def crop_calibration_faces(spec: ModelSpec, side: int) -> np.ndarray:
    return _crop_variants(spec, side, load_sample_faces()[:_CALIBRATION_SUBJECT_COUNT], 16)


def crop_check_faces(spec: ModelSpec, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the crops, and the subject index of each."""
    samples, variant_count = load_sample_faces()[_CALIBRATION_SUBJECT_COUNT:], 24
    return _crop_variants(spec, side, samples, variant_count), np.arange(len(samples)).repeat(variant_count)


def _crop_variants(spec: ModelSpec, side: int, samples: Sequence[SampleFace], variant_count: int) -> np.ndarray:
    variants = [variant for sample in samples for variant in _generate_variants(sample, variant_count)]
    return crop_faces(spec, *build_pyramids(variants), side)


def _generate_variants(sample: SampleFace, count: int) -> Iterator[SampleFace]:
    """Yield mirrored, misaligned and degraded copies. Every fourth is left undegraded, at full contrast."""
    random = np.random.default_rng(0)
    for index in range(count):
        portrait, points = sample.portrait, sample.face.reshape(-1, 2) + random.normal(0, _LANDMARK_JITTER, (7, 2))
        if index % 4:
            portrait = degrade_portrait(portrait, random.choice(list(DEGRADATIONS)), int(random.integers(1, 5)))
        else:
            portrait = ImageOps.autocontrast(portrait, cutoff=index // 4)
        if random.random() < 0.5:
            portrait = ImageOps.mirror(portrait)
            xs, ys = PORTRAIT_SIDE - points[[1, 0, 3, 2, 4, 6, 5], 0], points[[0, 1, 3, 2, 4, 6, 5], 1]
            points = np.column_stack([xs, ys])
        yield SampleFace(portrait, points.ravel())
