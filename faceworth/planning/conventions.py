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

type _Row = dict[str, Any]

# With these, a wrong convention is all but always caught; more would only delay the job.
MAX_SUBJECTS = 20
MAX_IMAGES = 60
_MAX_PARTITIONS = 4  # Each is read whole.


def validate_conventions(job: Job, partitions: Sequence[Partition]) -> None:
    """Raise FaceworthError if another convention clearly suits a comparator that has no --preprocess.

    The result is cached under all that determines it, so another run's images never change it.
    """
    stated_names = parse_name_value_pairs(job.options.preprocess, "--preprocess")
    specs = [
        spec
        for spec in job.comparators
        if spec.name not in stated_names and get_comparator_handler(spec.kind).has_uncertain_convention(spec)
    ]
    rows = _select_mated_rows(job, partitions) if specs else []
    if not rows:
        return
    sample_key = [job.detector.cache_key, _describe_images(rows)]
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


def _select_mated_rows(job: Job, partitions: Sequence[Partition]) -> list[_Row]:
    """Return two or more samples of each of a few subjects. Keys are hashes, so their order is a random one."""
    columns = ["key", "subject_key", "uri", "box", "landmarks", "error", "subject"]
    work_directory = open_work_directory(job)
    samples = pa.concat_tables(
        work_directory.read_table(WorkFile.SAMPLES, partition.name, columns)
        for partition in partitions[:_MAX_PARTITIONS]
    )
    samples = samples.filter(pc.and_(samples["error"].is_null(), samples["subject"].is_valid()))
    samples = samples.sort_by([("subject_key", "ascending"), ("key", "ascending")])
    _, starts, counts = np.unique(samples["subject_key"], return_index=True, return_counts=True)
    spans = list(zip(starts[counts > 1], counts[counts > 1], strict=True))[:MAX_SUBJECTS]
    rows = []
    for start, count in spans:
        rows += samples.slice(start, min(count, MAX_IMAGES // len(spans))).to_pylist()
    for row in rows:
        row["may_be_aligned"] = job.options.aligned != "no" and bool(is_aligned_by_convention(row["uri"]))
    return rows


def _describe_images(rows: Sequence[_Row]) -> list[list[Any]]:
    """Return all that determines each row's crop and subject."""
    files = read_images([row["uri"] for row in rows])
    digests = [compute_digest(data) if isinstance(data, bytes) else None for data in files]
    return [
        [digest, row["subject_key"], row["box"], row["landmarks"], row["may_be_aligned"]]
        for digest, row in zip(digests, rows, strict=True)
    ]


def _check_convention(detector: ModelSpec, spec: ModelSpec, rows: Sequence[_Row]) -> Arrays:
    """Return the figures of a clearly better convention, or nothing."""
    from faceworth.inference import convention_check

    network = convention_check.load_unscaled_network(fetch_staged_weights(spec))
    if network is None:
        return {}

    def load_sample(indices: np.ndarray) -> convention_check.EmbeddedSample:
        crops, subjects = crop_mated_faces(detector, [rows[index] for index in indices])
        return convention_check.embed_sample(network, crops, subjects)

    subjects = np.array([row["subject_key"] for row in rows], np.uint64)
    comparison = convention_check.find_better_convention(spec.preprocessing or Preprocessing(), subjects, load_sample)
    if comparison is None:
        return {}
    return {
        "subject_count": np.array(len(comparison.margins)),
        "margin": np.array(comparison.margins.mean()),
        "alternative": np.array(str(comparison.alternative)),
        "alternative_margin": np.array(comparison.alternative_margins.mean()),
    }


def crop_mated_faces(detector: ModelSpec, rows: Sequence[_Row]) -> tuple[np.ndarray, np.ndarray]:
    """Return the aligned crops of `rows` and their subjects' keys, for the subjects that have two faces or more."""
    from faceworth.imaging.crops import decode_aligned_crop
    from faceworth.inference.engine import detect_faces
    from faceworth.inference.search import create_image_task

    tasks = [create_image_task(row["uri"], row["box"], row["landmarks"], row["may_be_aligned"]) for row in rows]
    faces = detect_faces(fetch_staged_weights(detector), tasks, read_images)
    face_indices = np.flatnonzero(~np.isnan(faces[:, 0])).tolist()
    files = zip(face_indices, read_images([rows[index]["uri"] for index in face_indices]), strict=True)
    crops = {index: decode_aligned_crop(data, faces[index]) for index, data in files if isinstance(data, bytes)}
    subjects = np.array([rows[index]["subject_key"] for index in crops], np.uint64)
    _, subject_indices, face_counts = np.unique(subjects, return_inverse=True, return_counts=True)
    is_mated = face_counts[subject_indices] > 1
    return np.array(list(crops.values()))[is_mated], subjects[is_mated]
