"""Writing the resolved corrections into the samples of a partition."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.planning.corrections.candidates import CandidateWriter
from faceworth.planning.corrections.resolution import resolve_corrections
from faceworth.readers.corrections import read_correction_rows
from faceworth.schemas.columns import merge_columns
from faceworth.schemas.corrections import ACTION_COLUMN, LISTED_DATASET_COLUMN, Action
from faceworth.schemas.job import Job, Partition
from faceworth.scoring.groups import compute_keys
from faceworth.storage.labels import has_value
from faceworth.storage.work_directory import WorkFile, open_work_directory


def apply_corrections(job: Job, partition_index: int, partition: Partition) -> None:
    """Replace the samples of `partition` with the corrected ones. Idempotent, because a runner may retry it.

    An image's `key` stays that of the listed image, under which its embeddings are stored.
    """
    work_directory = open_work_directory(job)
    corrections = work_directory.read_segment(WorkFile.CORRECTED_ROWS, "", partition_index)
    if corrections is None:
        return
    samples = work_directory.read_table(WorkFile.SAMPLES, partition.name)
    if ACTION_COLUMN not in samples.column_names:
        work_directory.write_table(WorkFile.SAMPLES, _correct_samples(job, samples, corrections), partition.name)


def correct_samples_serially(job: Job, partitions: Sequence[Partition]) -> None:
    """Do the work of all tasks of `CorrectSamples` in one thread. `partitions` are sorted."""
    if job.corrections_path is None or not partitions:
        return
    rows = read_correction_rows(job.corrections_path)
    writer = CandidateWriter(job, rows)
    for partition in partitions:
        writer.write_candidates(partition)
    resolve_corrections(job, rows, partitions)
    for partition_index, partition in enumerate(partitions):
        apply_corrections(job, partition_index, partition)


def _correct_samples(job: Job, samples: pa.Table, corrections: pa.Table) -> pa.Table:
    # One row for each sample, which is null if the sample has no correction
    corrections = corrections.take(pc.index_in(pa.array(np.arange(len(samples))), corrections["row_index"]))
    is_moved = has_value(corrections, "action", Action.MOVE)
    is_dropped = has_value(corrections, "action", Action.DROP)
    datasets = pc.coalesce(corrections["labelled_dataset"], samples["dataset"])
    subject_keys = samples["subject_key"].to_numpy().copy()
    subject_keys[is_moved] = compute_keys(datasets.filter(is_moved), corrections["subject"].filter(is_moved))

    # An image that is new to the subjects of a data set follows that data set's rule for references.
    is_new = np.asarray(corrections["subject_dataset"].is_valid()) | (
        is_moved & np.asarray(samples["subject"].is_null())
    )
    selecting_datasets = [source.dataset for source in job.inputs if source.selects_references]
    selects_references = np.asarray(pc.is_in(datasets, pa.array(selecting_datasets, pa.string())))
    is_candidate = np.where(is_new, selects_references, samples["is_candidate"])
    is_reference = np.asarray(samples["is_reference"]) & ~(is_new & selects_references)

    columns = merge_columns(samples)
    columns |= {
        "dataset": datasets,
        "sample_id": pc.coalesce(corrections["labelled_sample_id"], samples["sample_id"]),
        "subject": pc.coalesce(corrections["subject"], samples["subject"]),
        "subject_key": subject_keys,
        "is_candidate": is_candidate & ~is_dropped,
        "is_reference": is_reference & ~is_dropped,
        ACTION_COLUMN: corrections["action"],
        LISTED_DATASET_COLUMN: samples["dataset"],
    }
    return pa.table(columns).combine_chunks()
