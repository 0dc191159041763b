"""Checking a comparator's assumed input convention on a few of the run's own mated images."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.models.cache import Arrays, load_cached_arrays
from faceworth.models.handlers import get_comparator_handler
from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.readers.images import is_aligned_by_convention, read_images
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.fingerprints import compute_digest
from faceworth.schemas.job import Job, ModelSpec, Partition
from faceworth.schemas.options import parse_name_value_pairs
from faceworth.schemas.preprocessing import Preprocessing
from faceworth.storage.work_directory import WorkFile, open_work_directory

type _Row = dict[str, Any]  # _SAMPLE_COLUMNS and `may_be_aligned`

# These detect almost every wrong convention, and more would only delay the job.
MAX_SUBJECTS = 20
MAX_IMAGES = 60

_MAX_PARTITIONS = 4  # Each is read whole.
_SAMPLE_COLUMNS = ["key", "subject_key", "uri", "box", "landmarks", "error", "subject"]


def validate_conventions(job: Job, partitions: Sequence[Partition]) -> None:
    """Raise FaceworthError if another convention clearly suits a comparator that has no --preprocess.

    The result is cached under all that determines it, so another run's images never change it.
    """
    specs = _list_comparators_to_check(job)
    if not specs:
        return
    rows = _select_mated_rows(job, partitions)
    if not rows:
        return
    sample_key = [job.detector.cache_key, _compute_image_keys(rows)]
    for spec in specs:
        compute_result = partial(_check_convention, job.detector, spec, rows)
        result = load_cached_arrays("convention-check", [spec.cache_key, sample_key], compute_result)
        if result:
            raise FaceworthError(
                f"{spec.file_name} separates {result['subject_count']} of these subjects better with another input "
                f"convention: mated scores exceed non-mated ones by {result['alternative_margin']:.3f} instead of "
                f"{result['margin']:.3f}. Pass --preprocess {spec.name}={result['alternative']}, or the convention "
                "that the model's authors state"
            )


def crop_mated_faces(detector: ModelSpec, rows: Sequence[_Row]) -> tuple[np.ndarray, np.ndarray]:
    """Return the aligned crops of `rows` and their subjects' keys, for the subjects that have two faces or more."""
    from faceworth.imaging.crops import decode_aligned_crop
    from faceworth.inference.engine import detect_faces
    from faceworth.inference.search import create_image_task

    tasks = [create_image_task(row["uri"], row["box"], row["landmarks"], row["may_be_aligned"]) for row in rows]
    faces = detect_faces(fetch_staged_weights(detector), tasks, read_images)
    has_face = ~np.isnan(faces[:, 0])
    row_indices = np.flatnonzero(has_face).tolist()
    images = read_images([rows[index]["uri"] for index in row_indices])
    crops = []
    crop_subject_keys = []
    for index, data in zip(row_indices, images, strict=True):
        if isinstance(data, bytes):
            crops.append(decode_aligned_crop(data, faces[index]))
            crop_subject_keys.append(rows[index]["subject_key"])
    subject_keys = np.array(crop_subject_keys, np.uint64)
    _, subject_indices, face_counts = np.unique(subject_keys, return_inverse=True, return_counts=True)
    is_mated = face_counts[subject_indices] > 1
    return np.array(crops)[is_mated], subject_keys[is_mated]


def _list_comparators_to_check(job: Job) -> list[ModelSpec]:
    """Return the comparators whose convention is neither stated by the user nor known."""
    stated_conventions = parse_name_value_pairs(job.options.preprocess, "--preprocess")
    specs = []
    for spec in job.comparators:
        if spec.name not in stated_conventions and get_comparator_handler(spec.kind).has_uncertain_convention(spec):
            specs.append(spec)
    return specs


def _select_mated_rows(job: Job, partitions: Sequence[Partition]) -> list[_Row]:
    """Return two or more samples of each of a few subjects. Keys are hashes, so their order is a random one."""
    work_directory = open_work_directory(job)
    tables = []
    for partition in partitions[:_MAX_PARTITIONS]:
        tables.append(work_directory.read_table(WorkFile.SAMPLES, partition.name, _SAMPLE_COLUMNS))
    samples = pa.concat_tables(tables)
    is_usable = pc.and_(samples["error"].is_null(), samples["subject"].is_valid())
    samples = samples.filter(is_usable).sort_by([("subject_key", "ascending"), ("key", "ascending")])

    _, first_rows, image_counts = np.unique(samples["subject_key"], return_index=True, return_counts=True)
    subject_indices = np.flatnonzero(image_counts > 1)[:MAX_SUBJECTS]
    rows = []
    for subject_index in subject_indices:
        row_count = min(image_counts[subject_index], MAX_IMAGES // len(subject_indices))
        rows.extend(samples.slice(first_rows[subject_index], row_count).to_pylist())
    for row in rows:
        row["may_be_aligned"] = job.options.aligned != "no" and is_aligned_by_convention(row["uri"])
    return rows


def _compute_image_keys(rows: Sequence[_Row]) -> list[list[Any]]:
    """Return, for the cache key, all that determines each row's crop and subject."""
    images = read_images([row["uri"] for row in rows])
    keys = []
    for row, data in zip(rows, images, strict=True):
        digest = compute_digest(data) if isinstance(data, bytes) else None
        keys.append([digest, row["subject_key"], row["box"], row["landmarks"], row["may_be_aligned"]])
    return keys


def _check_convention(detector: ModelSpec, spec: ModelSpec, rows: Sequence[_Row]) -> Arrays:
    """Return the measurements of a clearly better convention, or an empty dictionary if there is none."""
    from faceworth.inference import convention_check

    network = convention_check.load_unscaled_network(fetch_staged_weights(spec))
    if network is None:
        return {}

    def load_sample(indices: np.ndarray) -> convention_check.EmbeddedSample:
        crops, crop_subject_keys = crop_mated_faces(detector, [rows[index] for index in indices])
        return convention_check.embed_sample(network, crops, crop_subject_keys)

    subject_keys = np.array([row["subject_key"] for row in rows], np.uint64)
    assumed_convention = spec.preprocessing or Preprocessing()
    comparison = convention_check.find_better_convention(assumed_convention, subject_keys, load_sample)
    if comparison is None:
        return {}
    return {
        "subject_count": np.array(len(comparison.margins)),
        "margin": np.array(comparison.margins.mean()),
        "alternative": np.array(str(comparison.alternative)),
        "alternative_margin": np.array(comparison.alternative_margins.mean()),
    }
