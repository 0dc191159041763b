"""Determining what remains to be computed, from the listed samples and the embedding store."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace

import pyarrow as pa

from faceworth import __version__, filesystem
from faceworth.filesystem import parquet_files
from faceworth.filesystem.prefetch import prefetch
from faceworth.inference.config import get_published_config, get_table_names, select_inference_config
from faceworth.models.weights_staging import fetch_staged_weights
from faceworth.planning.pending_blocks import find_pending_blocks, list_block_names
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.fingerprints import compute_digest, compute_fingerprint
from faceworth.schemas.job import InferenceConfig, Job, Partition, PartitionKind
from faceworth.schemas.run import FORMAT_VERSION
from faceworth.schemas.stages import InputCounts, Plan
from faceworth.storage.calibration_run import verify_retained_files
from faceworth.storage.embedding_store import EmbeddingStore
from faceworth.storage.given_embeddings import get_given_table_names
from faceworth.storage.labels import find_run, list_label_files, list_part_files, read_run


def create_plan(
    job: Job, partitions: Sequence[Partition], counts: InputCounts, extra_schema: pa.Schema, samples_digest: str
) -> Plan:
    """Return the plan for the sorted `partitions`. Nothing is written to the output directory."""
    if job.has_images:
        config = _select_config(job, partitions, counts.image_count)
        table_names = get_table_names(config, job)
        store = EmbeddingStore(job.output_directory, table_names)
        pending_blocks = tuple(find_pending_blocks(job, partitions, store, PartitionKind.IMAGES))
    else:
        config = InferenceConfig("cpu", "float32")
        table_names = get_given_table_names(job)
        pending_blocks = ()
    fingerprint = _compute_run_fingerprint(job, partitions, table_names, samples_digest)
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


def _compute_run_fingerprint(
    job: Job, partitions: Sequence[Partition], table_names: dict[str, str], samples_digest: str
) -> str:
    """Return a fingerprint of everything that determines the output of `job`."""
    options = replace(job.options, allow_removal=False)
    calibration_fingerprint = None
    if job.calibration_directory:
        calibration_fingerprint = read_run(job.calibration_directory).fingerprint
    corrections_digest = None
    if job.corrections_path:
        corrections_digest = compute_digest(filesystem.read_bytes(job.corrections_path))
    return compute_fingerprint(
        __version__,
        FORMAT_VERSION,
        samples_digest,
        list_block_names(partitions),
        list(table_names.values()),
        json.dumps(asdict(options), sort_keys=True),
        [model.sha256 for model in job.on_top],
        calibration_fingerprint,
        corrections_digest,
    )


def _is_published(job: Job, fingerprint: str, partition_count: int) -> bool:
    """Return whether the published run has `fingerprint`, and none of its results is missing or corrupt."""
    directory = job.output_directory
    run = find_run(directory)
    if run is None or run.fingerprint != fingerprint:
        return False
    try:
        label_paths = list_label_files(directory)
        verify_retained_files(directory, run)
    except FaceworthError:
        return False
    if job.writes_report and not filesystem.is_file(f"{directory}/report.html"):
        return False
    writes_scores = job.has_labels and job.label_options.write_scores
    if writes_scores and len(list_part_files(f"{directory}/scores", run.id)) != partition_count:
        return False
    return all(prefetch(parquet_files.is_intact, label_paths, filesystem.get_io_concurrency(directory)))


def _select_config(job: Job, partitions: Sequence[Partition], image_count: int) -> InferenceConfig:
    """Keep the published run's configuration if nothing remains to embed in it, without inspecting the hardware."""
    run = find_run(job.output_directory)
    config = get_published_config(job.options, run) if run else None
    if config:
        store = EmbeddingStore(job.output_directory, get_table_names(config, job))
        block_names = set(list_block_names(partitions))
        if all(block_names <= store.list_blocks(table) for table in store.table_names):
            return config
    return select_inference_config(job.options, list(map(fetch_staged_weights, job.comparators)), image_count)
