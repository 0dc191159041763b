"""Converting between the Arrow columns of a block and the embedding engine's tasks and results.

It works on whole columns where it can, because Python code for each image holds the GIL against the threads that
drive the GPUs.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.filesystem import parse_file_size
from faceworth.imaging.variants import DegradationSpec
from faceworth.inference.engine import EmbeddedImages
from faceworth.inference.search import ImageTask, create_image_task
from faceworth.readers.images import is_aligned_by_convention
from faceworth.schemas.columns import MEASURES, STORED_FACE_SCHEMA, cast_to_schema
from faceworth.schemas.fingerprints import compute_content_hash
from faceworth.schemas.job import Job

SAMPLE_COLUMNS = ("key", "uri", "change_token", "error", "box", "landmarks")
DEGRADATION_COLUMNS = DegradationSpec._fields  # Only the samples of variants have these.
_POSE_MEASURES = ("yaw", "pitch", "roll")
_ADDED_MEASURES = ("occlusion", "expression")  # A stored face of format 1 gets them, and keeps its other columns.


def create_tasks(samples: pa.Table, stored_faces: pa.Table, job: Job) -> list[ImageTask]:
    """Return a task for each sample. A stored face takes precedence over one that the manifest gives."""
    uris = samples["uri"].to_pylist()
    boxes = pc.coalesce(stored_faces["box"], samples["box"]).to_pylist()
    landmark_lists = pc.coalesce(stored_faces["landmarks"], samples["landmarks"]).to_pylist()
    change_tokens = samples["change_token"].to_pylist()
    degradations = _list_degradations(samples)
    allows_aligned = job.options.aligned != "no"
    tasks = []
    for uri, box, landmarks, change_token, degradation in zip(
        uris, boxes, landmark_lists, change_tokens, degradations, strict=True
    ):
        may_be_aligned = allows_aligned and bool(is_aligned_by_convention(uri))
        file_size = parse_file_size(change_token)
        tasks.append(create_image_task(uri, box, landmarks, may_be_aligned, file_size, degradation))
    return tasks


def hash_contents(samples: pa.Table, digests: Sequence[int | None]) -> pa.Array:
    """Return a hash of everything that determines each sample's results, or null where its digest is None."""
    uris = samples["uri"].to_pylist()
    boxes = samples["box"].to_pylist()
    landmark_lists = samples["landmarks"].to_pylist()
    degradations = _list_degradations(samples)
    hashes: list[int | None] = []
    for digest, uri, box, landmarks, degradation in zip(
        digests, uris, boxes, landmark_lists, degradations, strict=True
    ):
        if digest is None:
            hashes.append(None)
            continue
        values = [digest, bool(is_aligned_by_convention(uri)), box, landmarks]
        if degradation is not None:
            values.extend(degradation)
        hashes.append(compute_content_hash(*values))
    return pa.array(hashes, pa.uint64())


def format_faces(samples: pa.Table, embedded: EmbeddedImages) -> pa.Table:
    """Return the engine's results for `samples` as rows of STORED_FACE_SCHEMA, without their keys."""
    results = embedded.results
    has_face = results.is_complete
    is_unreadable = np.zeros(len(samples), bool)
    is_unreadable[list(embedded.errors)] = True
    is_aligned = has_face & (results.face_counts == 0)
    columns = {
        "digest": pa.array(embedded.digests, pa.uint64()),
        "content": hash_contents(samples, embedded.digests),
        "status": np.select([is_unreadable, has_face], ["unreadable", "ok"], "no_face"),
        "error": _format_errors(samples, embedded),
        "face_count": pa.array(results.face_counts, mask=is_aligned | is_unreadable),
        "box": _format_points(results.faces[:, :4], has_face),
        "landmarks": _format_points(results.faces[:, 4:], has_face),
    }
    has_pose = has_face & ~is_aligned  # An aligned crop's landmarks are the template's, which says nothing of pose.
    for name, values in zip(MEASURES, results.measures.T, strict=True):
        is_valid = has_pose if name in _POSE_MEASURES else has_face
        columns[name] = pa.array(values, mask=~is_valid)
    if _has_degradations(samples):  # A variant keeps its source's coordinates.
        landmarks = np.array(samples["landmarks"].to_pylist())
        eye_offsets = landmarks[:, :2] - landmarks[:, 2:4]
        columns["box"] = samples["box"]
        columns["landmarks"] = samples["landmarks"]
        columns["eye_distance"] = np.linalg.norm(eye_offsets, axis=1).astype(np.float32)
    return cast_to_schema(pa.table(columns), STORED_FACE_SCHEMA)


def merge_faces(stored_faces: pa.Table, new_faces: pa.Table) -> pa.Table:
    """Return the rows of `new_faces`, except that a stored face keeps every value that it has."""
    is_new = np.asarray(stored_faces["status"].is_null())
    columns = {}
    for name in new_faces.column_names:
        if name in _ADDED_MEASURES:
            columns[name] = pc.coalesce(stored_faces[name], new_faces[name])
        else:
            columns[name] = pc.if_else(is_new, new_faces[name], stored_faces[name])
    return pa.table(columns)


def _has_degradations(samples: pa.Table) -> bool:
    return "degradation" in samples.column_names


def _list_degradations(samples: pa.Table) -> list[DegradationSpec | None]:
    if not _has_degradations(samples):
        return [None] * len(samples)
    return [DegradationSpec(**row) for row in samples.select(DEGRADATION_COLUMNS).to_pylist()]


def _format_errors(samples: pa.Table, embedded: EmbeddedImages) -> pa.Array:
    """Return why each sample has no face, or null if it has one."""
    errors = np.full(len(samples), "no face was found", object)
    errors[np.asarray(samples["box"].is_valid())] = "no detected face overlaps the given box"
    for row, message in embedded.errors.items():
        errors[row] = message
    return pa.array(errors, pa.string(), mask=embedded.results.is_complete)


def _format_points(points: np.ndarray, is_valid: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(points.ravel(), points.shape[1], mask=pa.array(~is_valid))
