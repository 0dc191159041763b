"""Finding the probes that are copies of a reference, whose scores would describe the copying and not the image."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.inference.hardware import get_cpu_count
from faceworth.schemas.job import Job
from faceworth.scoring.gallery import score_mated_pairs
from faceworth.storage import filesystem
from faceworth.storage.prefetch import prefetch

IDENTICAL_SCORE = 0.9999
_MIN_IDENTIFYING_DIMENSION = 32  # With fewer, two photos can have the same embedding.
_MIN_SCORE_WITHOUT_PIXELS = 0.98
# The pixels are compared above these mean scores. The lower one is for a much smaller face in the same pose.
_MIN_SCORE, _MIN_REDUCED_SCORE = 0.85, 0.6
_MIN_EYE_DISTANCE, _MAX_REDUCED_EYE_DISTANCE, _MIN_REDUCTION, _MAX_POSE_DIFFERENCE = 8, 20, 1.5, 12


def find_copies(
    job: Job,
    images: pa.Table,
    embeddings: np.ndarray,
    is_probe: np.ndarray,
    references: pa.Table,
    reference_embeddings: np.ndarray,
) -> np.ndarray:
    """Return a mask of the probes with a reference's bytes, or that show the same photo as a mated reference.

    Args:
        images: The subject_key, uri, digest, face and portrait measures of each row of `embeddings`.
        embeddings: All comparators' embeddings, concatenated as in `reference_embeddings`.
    """
    is_copy = is_probe & np.asarray(pc.is_in(images["digest"], references["digest"], skip_nulls=True))
    if job.options.allow_copies:
        return is_copy
    keys, reference_keys = (table["subject_key"].to_numpy() for table in (images, references))
    rows, reference_rows, scores = score_mated_pairs(
        embeddings,
        keys,
        reference_embeddings,
        reference_keys,
        is_probe & ~is_copy,
        _MIN_REDUCED_SCORE * len(job.comparators),
    )
    scores /= len(job.comparators)
    if not job.has_images:
        is_copy[rows[(scores > IDENTICAL_SCORE) & (embeddings.shape[1] >= _MIN_IDENTIFYING_DIMENSION)]] = True
        return is_copy

    def get_pair_values(name: str) -> np.ndarray:
        return np.abs([images[name].to_numpy()[rows], references[name].to_numpy()[reference_rows]])

    smaller, larger = np.sort(get_pair_values("eye_distance"), axis=0)
    has_other_pose = np.any(
        [np.ptp(get_pair_values(name), axis=0) > _MAX_POSE_DIFFERENCE for name in ("yaw", "pitch")], 0
    )
    is_reduced = (smaller < _MAX_REDUCED_EYE_DISTANCE) & (larger > _MIN_REDUCTION * smaller) & ~has_other_pose
    is_candidate = (scores > np.where(is_reduced, _MIN_REDUCED_SCORE, _MIN_SCORE)) & ~(larger < _MIN_EYE_DISTANCE)

    def compare_pair(index: int) -> bool:
        from faceworth.imaging.near_copies import is_near_copy  # A run without candidates imports no image library.
        from faceworth.training.crops import find_crop

        crops = find_crop(images.slice(rows[index], 1)), find_crop(references.slice(reference_rows[index], 1))
        if crops[0] is None or crops[1] is None:  # The image of a calibration's reference may no longer exist.
            return scores[index] > _MIN_SCORE_WITHOUT_PIXELS
        return is_near_copy(crops[0], crops[1], smaller[index])

    candidates = np.flatnonzero(is_candidate)
    thread_count = max(get_cpu_count(), filesystem.get_io_concurrency(job.inputs[0].path))
    is_same_photo = np.array(list(prefetch(compare_pair, candidates.tolist(), thread_count)), bool)
    is_copy[rows[candidates[is_same_photo]]] = True
    return is_copy
