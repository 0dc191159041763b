"""The corrections that a run has applied, which it retains for its reruns and for the next review."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from faceworth import filesystem
from faceworth.schemas.corrections import STORED_CORRECTION_SCHEMA, Action
from faceworth.schemas.errors import FaceworthError, StorageError
from faceworth.schemas.job import Job
from faceworth.schemas.options import PathLike
from faceworth.schemas.run import Run
from faceworth.scoring.groups import compute_keys
from faceworth.storage.labels import find_run, has_value, read_run
from faceworth.storage.work_directory import CORRECTIONS_FILE, WorkDirectory, WorkFile, open_retained_files


def read_corrections(output_directory: PathLike) -> pa.Table:
    """Return the corrections of a finished run in STORED_CORRECTION_SCHEMA. The table is empty if it has none.

    Raises:
        FaceworthError: If there is no finished run, or its stored corrections are missing or corrupt.
    """
    run = read_run(output_directory)
    if not run.has_corrections:
        return STORED_CORRECTION_SCHEMA.empty_table()
    work_directory = _open_stored_corrections(filesystem.normalize_path(output_directory), run)
    return work_directory.read_table(WorkFile.CORRECTIONS)


def read_earlier_corrections(job: Job) -> pa.Table:
    """Return the corrections of the run that `job` replaces, or an empty table if none can be read."""
    try:
        return read_corrections(job.output_directory)
    except StorageError:
        raise
    except FaceworthError:
        return STORED_CORRECTION_SCHEMA.empty_table()


def restore_listed_keys(job: Job, label_keys: np.ndarray) -> np.ndarray:
    """Return the keys of the published labels as the input lists them. A move to another data set changes a key."""
    corrections = read_earlier_corrections(job)
    moves = corrections.select(["dataset", "sample_id", "subject_dataset", "labelled_sample_id"]).drop_null()
    moved_keys = compute_keys(moves["subject_dataset"], moves["labelled_sample_id"])
    listed_keys = compute_keys(moves["dataset"], moves["sample_id"])
    unmoved_keys = label_keys[~np.isin(label_keys, moved_keys)]
    return np.concatenate([unmoved_keys, listed_keys[np.isin(moved_keys, label_keys)]])


def inherit_corrections(job: Job) -> Job:
    """Return `job` with the corrections of the run that it replaces, unless it has its own.

    Raises:
        FaceworthError: If that run's corrections are missing or corrupt, because they would be lost unnoticed.
    """
    if job.corrections_path:
        return job
    run = find_run(job.output_directory)
    if run is None or not run.has_corrections:
        return job
    work_directory = _open_stored_corrections(job.output_directory, run)
    return replace(job, corrections_path=work_directory.get_table_path(WorkFile.CORRECTIONS))


def count_corrections(corrections: pa.Table) -> dict[str, int]:
    """Return the number of images with each action, and under `absent` the number that have left the input."""
    applied = corrections.filter(corrections["labelled_sample_id"].is_valid())
    counts = {action.value: int(has_value(applied, "action", action).sum()) for action in Action}
    counts["absent"] = len(corrections) - len(applied)
    return counts


def _open_stored_corrections(output_directory: str, run: Run) -> WorkDirectory:
    try:
        return open_retained_files(output_directory, run, "--corrections", [CORRECTIONS_FILE])
    except StorageError:
        raise
    except FaceworthError:
        raise FaceworthError(
            f"the run in {output_directory} has corrections, but their copy in {output_directory}/embeddings is "
            "missing or corrupt; rerun `faceworth label` with --corrections FILE"
        ) from None
