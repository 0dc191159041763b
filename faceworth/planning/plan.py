"""Determining what remains to be computed, from the listed samples and the embedding store."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import pyarrow as pa

from faceworth import __version__, filesystem
from faceworth.filesystem import parquet_files
from faceworth.filesystem.prefetch import prefetch
from faceworth.inference.config import get_published_config, get_table_names, select_inference_config
from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.planning.removal_check import list_removed_datasets
from faceworth.schemas.errors import CorruptFileError, FaceworthError
from faceworth.schemas.fingerprints import compute_digest, compute_fingerprint, hash_keys
from faceworth.schemas.job import FACE_TABLE, Block, InferenceConfig, Job, Partition
from faceworth.schemas.run import FORMAT_VERSION
from faceworth.schemas.stages import InputCounts, Plan
from faceworth.storage.calibration_run import verify_retained_files
from faceworth.storage.embedding_store import EmbeddingStore
from faceworth.storage.given_embeddings import get_given_table_names
from faceworth.storage.labels import find_run, list_label_files, list_part_files, read_run
from faceworth.storage.work_directory import WorkFile, open_work_directory


def create_plan(
    job: Job, partitions: Sequence[Partition], counts: InputCounts, extra_schema: pa.Schema, samples_digest: str
) -> Plan:
    """Return the plan for the sorted `partitions`. Nothing is written to the output directory."""
    if job.has_images:
        config = _select_config(job, partitions, counts.image_count)
        table_names = get_table_names(config, job)
        pending_blocks = tuple(find_pending_blocks(job, partitions, EmbeddingStore(job.output_directory, table_names)))
    else:
        config = InferenceConfig("cpu", "float32")
        table_names = get_given_table_names(job)
        pending_blocks = ()
    fingerprint = compute_fingerprint(
        __version__,
        FORMAT_VERSION,
        samples_digest,
        [block.name for partition in partitions for block in partition.blocks],
        list(table_names.values()),
        json.dumps(asdict(replace(job.options, allow_removal=False)), sort_keys=True),
        [model.sha256 for model in job.on_top],
        job.calibration_directory and read_run(job.calibration_directory).fingerprint,
        job.corrections_path and compute_digest(filesystem.read_bytes(job.corrections_path)),
    )
    return Plan(
        job=job,
        config=config,
        table_names=table_names,
        extra_schema=extra_schema,
        counts=counts,
        pending_image_count=sum(block.row_count for block in pending_blocks),
        fingerprint=fingerprint,
        partitions=tuple(partitions),
        pending_blocks=pending_blocks,
        is_up_to_date=not pending_blocks and _is_published(job, fingerprint, len(partitions)),
    )


def _is_published(job: Job, fingerprint: str, partition_count: int) -> bool:
    """Return whether the published run has `fingerprint`, and none of its results is missing or corrupt."""
    directory = job.output_directory
    if not (run := find_run(directory)) or run.fingerprint != fingerprint:
        return False
    try:
        label_paths = list_label_files(directory)
        verify_retained_files(directory, run)
    except FaceworthError:
        return False
    writes_scores = job.has_labels and job.label_options.write_scores
    return (
        all(prefetch(parquet_files.is_intact, label_paths, filesystem.get_io_concurrency(directory)))
        and (not writes_scores or len(list_part_files(f"{directory}/scores", run.id)) == partition_count)
        and (not job.writes_report or filesystem.is_file(f"{directory}/report.html"))
    )


def _select_config(job: Job, partitions: Sequence[Partition], image_count: int) -> InferenceConfig:
    """Keep the published run's configuration if nothing remains to embed in it, without inspecting the hardware."""
    run = find_run(job.output_directory)
    config = get_published_config(job.options, run) if run else None
    if config:
        store = EmbeddingStore(job.output_directory, get_table_names(config, job))
        block_names = {block.name for partition in partitions for block in partition.blocks}
        if all(block_names <= store.list_blocks(table) for table in store.table_names):
            return config
    return select_inference_config(job.options, list(map(fetch_staged_weights, job.comparators)), image_count)


def find_pending_blocks(
    job: Job, partitions: Sequence[Partition], store: EmbeddingStore, prefix: str = ""
) -> Iterator[Block]:
    """Yield the blocks that lack a shard, each with the stale blocks of this `prefix` that overlap it."""
    stored_blocks = {table: store.list_blocks(table) for table in store.table_names}
    complete_blocks = set.intersection(*stored_blocks.values())
    current_blocks = {block.name for partition in partitions for block in partition.blocks}
    stale_blocks = sorted(
        name for name in stored_blocks[FACE_TABLE] - current_blocks if name[: name.find("-") + 1] == prefix
    )
    keys_by_block = list(prefetch(partial(_read_keys, store), stale_blocks, store.io_concurrency))
    removed_datasets = list_removed_datasets(job)
    stale_keys = np.concatenate([np.zeros(0, np.uint64), *keys_by_block])
    order = np.argsort(stale_keys)
    stale_keys = stale_keys[order]
    block_indices = np.repeat(np.arange(len(stale_blocks)), list(map(len, keys_by_block)))[order]

    for partition in partitions:
        blocks = [block for block in partition.blocks if block.name not in complete_blocks]
        if not (blocks and stale_blocks):
            yield from blocks
            continue
        samples = open_work_directory(job).read_table(WorkFile.SAMPLES, partition.name, ["key", "sample_id"])
        # A data set may have been renamed.
        keys = [samples["key"], *(hash_keys(name, samples["sample_id"].to_pylist()) for name in removed_datasets)]
        spans = np.dstack([np.searchsorted(stale_keys, np.column_stack(keys), side) for side in ("left", "right")])
        for block in blocks:
            block_spans = spans[block.offset : block.offset + block.row_count].reshape(-1, 2)
            names = {stale_blocks[index] for start, stop in block_spans for index in block_indices[start:stop]}
            yield replace(block, reusable_blocks=tuple(sorted(names)))


def _read_keys(store: EmbeddingStore, block_name: str) -> np.ndarray:
    try:
        return store.read_faces(block_name, ["key"])["key"].to_numpy()
    except CorruptFileError:
        return np.zeros(0, np.uint64)
