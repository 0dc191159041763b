"""Stopping a rerun that has lost much of its input, before it deletes those images' labels and embeddings."""

import shlex
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.schemas.errors import FaceworthError, StorageError
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.job import Job, Partition
from faceworth.storage.embedding_store import read_stored_keys
from faceworth.storage.labels import find_run, find_variants, iter_labels, read_run
from faceworth.storage.partitions import read_published_partitions

_MAX_REMOVED_FRACTION = 0.1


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
    earlier_blocks = (block for partition in earlier_partitions for block in partition.blocks)
    changed_count = sum(block.row_count for block in earlier_blocks if block.name not in block_names)
    min_usable_count = run.counts["status"]["ok"] - run.variant_count
    allowance = int(_MAX_REMOVED_FRACTION * min_usable_count) - changed_count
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
    is_missing = np.ones(len(earlier_keys), bool)
    for keys in current_keys:
        indices = np.searchsorted(earlier_keys, keys) % len(earlier_keys)
        is_missing[indices[earlier_keys[indices] == keys]] = False
    allowance = int(_MAX_REMOVED_FRACTION * len(earlier_keys)) - np.count_nonzero(is_missing)
    if allowance >= 0:
        return int(allowance)
    raise FaceworthError(
        f"{is_missing.sum():,} of the {len(earlier_keys):,} usable images of the run in {job.output_directory} are "
        f"missing or unreadable, so that run is unchanged. {_suggest_name(job)}To delete their labels and "
        "embeddings, pass --allow-removal"
    )


def list_removed_datasets(job: Job) -> list[str]:
    """Return the data sets of the published run that `job` does not have."""
    earlier_inputs = getattr(find_run(job.output_directory), "inputs", [])
    return sorted({source["dataset"] for source in earlier_inputs} - {source.dataset for source in job.inputs})


def _read_earlier_keys(job: Job) -> np.ndarray:
    """Return the sorted keys of the published labels or, without any, of the faces that an unfinished run stored."""
    try:
        columns = ["dataset", "sample_id", "error", *read_run(job.output_directory).variant_columns]
        keys = list(_hash_usable_rows(iter_labels(job.output_directory, columns=columns)))
    except StorageError:
        raise
    except FaceworthError:
        keys = list(read_stored_keys(job.output_directory)) if job.has_images else []
    return np.unique(np.concatenate([np.zeros(0, np.uint64), *keys]))


def _hash_usable_rows(tables: Iterable[pa.Table]) -> Iterator[np.ndarray]:
    for labels in tables:
        usable = labels.filter(np.asarray(labels["error"].is_null()) & ~find_variants(labels))
        for dataset in usable["dataset"].unique().to_pylist():
            yield hash_keys(dataset, usable["sample_id"].filter(pc.equal(usable["dataset"], dataset)).to_pylist())


def _suggest_name(job: Job) -> str:
    earlier_names = [source["dataset"] for source in getattr(find_run(job.output_directory), "inputs", [])]
    arguments = zip(job.options.inputs, job.inputs, strict=False)
    new_inputs = [text.removeprefix(f"{s.dataset}=") for text, s in arguments if s.dataset not in earlier_names]
    removed_names = list_removed_datasets(job)
    if new_inputs and removed_names:
        return f"If an input was renamed, keep its name: {shlex.quote(f'{removed_names[0]}={new_inputs[0]}')}. "
    return ""
