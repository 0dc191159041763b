"""Stopping a rerun that has lost much of its input, before it deletes those images' labels and embeddings.

The *allowance* is the number of further images that may be lost, for example by failing to decode, before it stops.
"""

import shlex
from collections.abc import Iterable, Iterator

import numpy as np

from faceworth.schemas.errors import FaceworthError, StorageError
from faceworth.schemas.job import Job, Partition
from faceworth.scoring.groups import compute_keys
from faceworth.storage.corrections import restore_listed_keys
from faceworth.storage.embedding_store import read_stored_keys
from faceworth.storage.labels import find_run, find_variants, iter_labels, read_run
from faceworth.storage.partitions import read_published_partitions

_MAX_REMOVED_FRACTION = 0.1  # Cleaning a data set usually removes less, and a missing mount or shard more.


def estimate_allowance(job: Job, partitions: Iterable[Partition]) -> int | None:
    """Return a lower bound on the result of `validate_removals`, or None if only that can decide.

    It reads no rows: an image can only have been lost from a block that has changed.
    """
    if job.options.allow_removal:
        return None
    try:
        run = read_run(job.output_directory)
        earlier_partitions = read_published_partitions(job.output_directory, run)
    except (FaceworthError, ValueError):  # Format 1 has no checksums, so its JSON may be invalid.
        return None
    block_names = {block.name for partition in partitions for block in partition.blocks}
    changed_row_count = 0
    for partition in earlier_partitions:
        for block in partition.blocks:
            if block.name not in block_names:
                changed_row_count += block.row_count
    min_usable_count = run.counts["status"]["ok"] - run.variant_count
    allowance = _compute_allowance(min_usable_count, changed_row_count)
    return allowance if allowance >= 0 else None


def validate_removals(job: Job, current_keys: Iterable[np.ndarray]) -> int | None:
    """Return how many more images may be lost, or None if there is no limit.

    Args:
        current_keys: The keys of the images that are still present and readable. It is read only if needed.

    Raises:
        FaceworthError: If more than a tenth of the earlier run's usable images are not among them.
    """
    if job.options.allow_removal:
        return None
    earlier_keys = _read_earlier_keys(job)
    if len(earlier_keys) == 0:
        return None
    missing_count = _count_missing_keys(earlier_keys, current_keys)
    allowance = _compute_allowance(len(earlier_keys), missing_count)
    if allowance < 0:
        raise FaceworthError(
            f"{missing_count:,} of the {len(earlier_keys):,} usable images of the run in {job.output_directory} are "
            f"missing or unreadable, so that run is unchanged. {_suggest_name(job)}To delete their labels and "
            "embeddings, pass --allow-removal"
        )
    return allowance


def list_removed_datasets(job: Job) -> list[str]:
    """Return the sorted data sets of the published run that `job` does not have."""
    current_datasets = {source.dataset for source in job.inputs}
    return sorted(_read_earlier_datasets(job) - current_datasets)


def _compute_allowance(usable_count: int, removed_count: int) -> int:
    return int(_MAX_REMOVED_FRACTION * usable_count) - removed_count


def _count_missing_keys(sorted_keys: np.ndarray, current_keys: Iterable[np.ndarray]) -> int:
    """Return how many of `sorted_keys` are in none of the arrays `current_keys`."""
    is_missing = np.ones(len(sorted_keys), bool)
    for keys in current_keys:
        indices = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
        is_found = sorted_keys[indices] == keys
        is_missing[indices[is_found]] = False
    return int(np.count_nonzero(is_missing))


def _read_earlier_datasets(job: Job) -> set[str]:
    run = find_run(job.output_directory)
    if run is None:
        return set()
    return {source.dataset for source in run.sources}


def _read_earlier_keys(job: Job) -> np.ndarray:
    """Return the sorted keys of the published labels or, without any, of the faces that an unfinished run stored."""
    try:
        key_arrays = list(_read_published_keys(job.output_directory))
    except StorageError:
        raise
    except FaceworthError:
        key_arrays = []
        if job.has_images:
            key_arrays = list(read_stored_keys(job.output_directory))
    if not key_arrays:
        return np.zeros(0, np.uint64)
    return np.unique(restore_listed_keys(job, np.concatenate(key_arrays)))


def _read_published_keys(output_directory: str) -> Iterator[np.ndarray]:
    """Yield the keys of the published rows that have no error and are not variants."""
    columns = ["dataset", "sample_id", "error", *read_run(output_directory).variant_columns]
    for labels in iter_labels(output_directory, columns=columns):
        is_usable = np.asarray(labels["error"].is_null()) & ~find_variants(labels)
        usable_rows = labels.filter(is_usable)
        yield compute_keys(usable_rows["dataset"], usable_rows["sample_id"])


def _suggest_name(job: Job) -> str:
    """Return the remedy for an input whose name has changed since the published run, or an empty string."""
    removed_datasets = list_removed_datasets(job)
    if not removed_datasets:
        return ""
    earlier_datasets = _read_earlier_datasets(job)
    for argument, source in zip(job.options.inputs, job.inputs, strict=False):
        if source.dataset not in earlier_datasets:
            path = argument.removeprefix(f"{source.dataset}=")
            named_argument = shlex.quote(f"{removed_datasets[0]}={path}")
            return f"If an input was renamed, keep its name: {named_argument}. "
    return ""
