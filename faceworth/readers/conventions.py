"""Checking a comparator's assumed input convention on a few of the run's own mated images."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.inference import weights
from faceworth.inference.cache import Arrays, load_cached_arrays
from faceworth.inference.weights_staging import fetch_staged_weights
from faceworth.readers.images import is_aligned_by_convention, read_images
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job, ModelSpec, Partition
from faceworth.schemas.options import parse_name_value_pairs
from faceworth.storage.work_directory import WorkFile, open_work_directory

_MIN_SUBJECTS, _MAX_SUBJECTS, _MAX_IMAGES, _MAX_PARTITIONS = 4, 20, 60, 4
_MIN_CONFIRMING_SUBJECTS = 15


class _UnconfirmedError(Exception):
    """These images neither confirm nor contradict the convention, so the result is not cached."""


def validate_conventions(job: Job, partitions: Sequence[Partition]) -> None:
    """Raise FaceworthError if another convention clearly suits a comparator that has no --preprocess."""
    stated_names = parse_name_value_pairs(job.options.preprocess, "--preprocess")
    get_crops = cache(partial(_crop_mated_faces, job, partitions))

    def check_convention(spec: ModelSpec) -> Arrays:
        from faceworth.inference.convention_check import compare_conventions

        crops, subjects = get_crops()
        if (subject_count := len(np.unique(subjects))) < _MIN_SUBJECTS:
            raise _UnconfirmedError
        result = compare_conventions(fetch_staged_weights(spec), crops, subjects)
        if result.is_clearly_better:
            raise FaceworthError(
                f"{spec.file_name} separates {subject_count} of these subjects better with another input convention: "
                f"mated scores exceed non-mated ones by {result.best_margin:.3f} instead of {result.margin:.3f}. "
                f"Pass --preprocess {spec.name}={result.best}, or the convention that the model's authors state"
            )
        if subject_count < _MIN_CONFIRMING_SUBJECTS or not result.is_conclusive:
            raise _UnconfirmedError
        return {}

    for spec in job.comparators:
        if spec.kind == "onnx" and spec.name not in stated_names and spec.sha256 != weights.DEFAULTS["arcface"].sha256:
            with suppress(_UnconfirmedError):
                load_cached_arrays("convention-check", spec.cache_key, partial(check_convention, spec))


def _crop_mated_faces(job: Job, partitions: Sequence[Partition]) -> tuple[np.ndarray, np.ndarray]:
    """Return aligned crops and their subjects' keys, with at least two crops for each subject."""
    from faceworth.imaging.crops import decode_aligned_crop
    from faceworth.inference.engine import detect_faces
    from faceworth.inference.search import create_image_task

    columns = ["key", "subject_key", "uri", "box", "landmarks", "error", "subject"]
    tables = (
        open_work_directory(job).read_table(WorkFile.SAMPLES, p.name, columns) for p in partitions[:_MAX_PARTITIONS]
    )
    samples = pa.concat_tables(tables)
    samples = samples.filter(pc.and_(samples["error"].is_null(), samples["subject"].is_valid())).sort_by(
        [("subject_key", "ascending"), ("key", "ascending")]
    )
    _, starts, counts = np.unique(samples["subject_key"], return_index=True, return_counts=True)
    spans = list(zip(starts[counts > 1], counts[counts > 1], strict=True))[:_MAX_SUBJECTS]
    rows = [
        row for start, count in spans for row in samples.slice(start, min(count, _MAX_IMAGES // len(spans))).to_pylist()
    ]
    may_be_aligned = [job.options.aligned != "no" and bool(is_aligned_by_convention(row["uri"])) for row in rows]
    tasks = [
        create_image_task(r["uri"], r["box"], r["landmarks"], a) for r, a in zip(rows, may_be_aligned, strict=True)
    ]
    faces = detect_faces(fetch_staged_weights(job.detector), tasks, read_images)

    keys = np.array([row["subject_key"] for row in rows], np.uint64)
    found_keys, found_counts = np.unique(keys[has_face := ~np.isnan(faces[:, 0])], return_counts=True)
    indices = np.flatnonzero(has_face & np.isin(keys, found_keys[found_counts > 1]))
    files = zip(indices, read_images([rows[index]["uri"] for index in indices]), strict=True)
    crops = {index: decode_aligned_crop(data, faces[index]) for index, data in files if isinstance(data, bytes)}
    return np.array(list(crops.values())), keys[list(crops)]
