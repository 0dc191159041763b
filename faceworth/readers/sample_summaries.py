"""Summarising the listed samples for their validation, in tasks of which none reads all samples.

Each partition is summarised alone. What must be compared across partitions, the ids and the subjects, is divided into
ranges of keys, and each range is merged alone.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from faceworth.readers.directory_digests import has_only_directories, sum_file_hashes
from faceworth.schemas.columns import EXTRA_PREFIX
from faceworth.schemas.job import Job, Partition
from faceworth.schemas.skipped_files import SkippedFiles
from faceworth.storage import filesystem
from faceworth.storage.partitions import DIMENSION_PREFIX
from faceworth.storage.prefetch import prefetch
from faceworth.storage.table_spans import TableSpan, write_table_spans
from faceworth.storage.work_directory import WorkFile, open_work_directory

MISSING_FILE = "no such file"
_SUBJECT_COLUMNS = ["subject_key", "dataset", "subject"]
# A usable image is one that is not yet known to be unreadable or to have no embedding.
_SUBJECT_AGGREGATES = {
    "is_reference": "any",
    "is_candidate": "any",
    "image_count": "sum",
    "usable_count": "sum",
    "usable_reference_count": "sum",
    "first_partition": "min",
    "last_partition": "max",
}
_KEY_RANGE_BITS = 4  # A range of WebFace42M then has 21 MB of keys, and a small job only 16 more tasks.
_MAX_UNMERGED_TABLES = 32  # If subjects are spread over all partitions, their tables add up to a row for each image.
_EXAMPLE_COUNT = 3


@dataclass(frozen=True)
class UnusableSamples:
    """The samples of a partition that the listing already shows to be unusable, and one with the commonest cause."""

    count: int = 0
    cause: str = ""
    sample_id: str = ""
    uri: str | None = None


@dataclass(frozen=True)
class KeyRangeShard:
    """One partition's share of a range of keys."""

    partition_name: str
    keys: TableSpan
    subjects: TableSpan


@dataclass(frozen=True)
class PartitionSummary:
    partition: Partition
    dataset: str
    digest: str  # Of its rows
    file_hash_sum: int  # Only if the inputs are directories
    examples: str  # Its first subjects, each with an image
    extra_fields: list[pa.Field]
    matched_entries: np.ndarray  # Indices into the reference list
    reference_count: int
    subjectless_count: int
    unusable: UnusableSamples
    dimensions: dict[str, list[int]]  # The distinct lengths of each comparator's given embeddings


@dataclass(frozen=True)
class KeyRangeSummary:
    range_index: int
    subjects: TableSpan  # Sorted by key
    duplicate_sample: tuple[str, str] | None  # The data set and id of a sample that occurs twice


@dataclass(frozen=True)
class ListedSamples:
    """All that validation knows of a job's samples."""

    partitions: list[PartitionSummary]  # In input order
    subjects: pa.Table  # _SUBJECT_COLUMNS and _SUBJECT_AGGREGATES, by key, with indices into `partitions`
    duplicate_samples: list[tuple[str, str]]
    skipped: dict[str, SkippedFiles]  # By data set


def summarize_partition(job: Job, partition: Partition) -> tuple[PartitionSummary, dict[int, KeyRangeShard]]:
    """Return the summary of a partition's samples, and its shard of each range of keys."""
    data = filesystem.read_bytes(open_work_directory(job).get_table_path(WorkFile.SAMPLES, partition.name))
    samples = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    causes = _find_failure_causes(samples)
    summary = PartitionSummary(
        partition=partition,
        dataset=samples["dataset"][0].as_py(),
        digest=hashlib.sha256(data).hexdigest(),
        file_hash_sum=sum_file_hashes(samples) if has_only_directories(job) else 0,
        examples=_format_examples(samples),
        extra_fields=[field for field in samples.schema if field.name.startswith(EXTRA_PREFIX)],
        matched_entries=pc.unique(samples["reference_list_index"]).to_numpy(),
        reference_count=pc.sum(samples["is_reference"]).as_py(),
        subjectless_count=pc.sum(pc.and_(samples["subject"].is_null(), samples["error"].is_null())).as_py(),
        unusable=_summarize_failures(samples, causes),
        dimensions={
            name.removeprefix(DIMENSION_PREFIX): pc.unique(samples[name]).drop_null().to_pylist()
            for name in _list_dimension_columns(samples)
        },
    )
    subjects = _count_subjects(samples, causes.is_null(), partition.name)
    return summary, _write_shards(job, partition.name, samples.select(["key"]), subjects)


def merge_key_range(job: Job, range_index: int, shards: Iterable[KeyRangeShard]) -> KeyRangeSummary:
    """Merge the subjects of one range of keys, and search it for a duplicate id."""
    shards = sorted(shards, key=lambda shard: shard.partition_name)
    thread_count = filesystem.get_io_concurrency(job.work_directory)
    tables: list[pa.Table] = []
    for table in prefetch(lambda shard: shard.subjects.read_table(), shards, thread_count):
        tables.append(table)
        if len(tables) > _MAX_UNMERGED_TABLES:
            tables = [_group_by_subject(pa.concat_tables(tables))]
    subjects = _group_by_subject(pa.concat_tables(tables)).sort_by("subject_key")
    (span,) = write_table_spans(f"{job.work_directory}/key_ranges/subjects-{range_index}", [subjects])
    return KeyRangeSummary(range_index, span, _find_duplicate_sample(job, shards))


def collect_summaries(
    partitions: Iterable[PartitionSummary],
    key_ranges: Iterable[KeyRangeSummary],
    skipped_files: Iterable[tuple[str, SkippedFiles]],
) -> ListedSamples:
    """Put the results of all tasks, which come in any order, together."""
    key_ranges = sorted(key_ranges, key=lambda key_range: key_range.range_index)
    partitions = sorted(partitions, key=lambda summary: summary.partition.name)
    skipped: dict[str, SkippedFiles] = defaultdict(SkippedFiles)
    for dataset, files in skipped_files:
        skipped[dataset] += files
    return ListedSamples(
        partitions=partitions,
        subjects=_read_subjects(key_ranges, [summary.partition.name for summary in partitions]),
        duplicate_samples=[key_range.duplicate_sample for key_range in key_ranges if key_range.duplicate_sample],
        skipped=skipped,
    )


def _list_dimension_columns(samples: pa.Table) -> list[str]:
    return [name for name in samples.column_names if name.startswith(DIMENSION_PREFIX)]


def _find_failure_causes(samples: pa.Table) -> pa.ChunkedArray:
    """Return why each sample is unusable, or null."""
    dimensions = [samples[name] for name in _list_dimension_columns(samples)]
    if dimensions:
        return pc.if_else(pc.coalesce(*dimensions).is_null(), "no embedding was given", None)
    missing = pc.if_else(pc.equal(samples["change_token"], ""), MISSING_FILE, None)
    empty = pc.if_else(pc.starts_with(samples["change_token"], "0:"), "the file is empty", None)
    return pc.coalesce(samples["error"], missing, empty)


def _summarize_failures(samples: pa.Table, causes: pa.ChunkedArray) -> UnusableSamples:
    cause_counts = pc.value_counts(causes.drop_null()).to_pylist()
    if not cause_counts:
        return UnusableSamples()
    cause = max(cause_counts, key=lambda item: item["counts"])["values"]
    row = pc.index(causes, cause).as_py()
    count = len(causes) - causes.null_count
    return UnusableSamples(count, cause, samples["sample_id"][row].as_py(), samples["uri"][row].as_py())


def _format_examples(samples: pa.Table) -> str:
    firsts = samples.group_by("subject", use_threads=False).aggregate([("sample_id", "first")]).drop_null()
    return ", ".join("{subject!r} ({sample_id_first})".format(**row) for row in firsts[:_EXAMPLE_COUNT].to_pylist())


def _count_subjects(samples: pa.Table, is_usable: pa.ChunkedArray, partition_name: str) -> pa.Table:
    columns = {name: samples[name] for name in (*_SUBJECT_COLUMNS, "is_reference", "is_candidate")}
    columns |= {
        "image_count": pa.repeat(1, len(samples)),
        "usable_count": is_usable.cast(pa.int64()),
        "usable_reference_count": pc.and_(is_usable, samples["is_reference"]).cast(pa.int64()),
    }
    subjects = _group_by_subject(pa.table(columns))
    partition_names = pa.repeat(partition_name, len(subjects))
    return subjects.append_column("first_partition", partition_names).append_column("last_partition", partition_names)


def _read_subjects(key_ranges: Sequence[KeyRangeSummary], partition_names: list[str]) -> pa.Table:
    """Return the subjects of all ranges, with the indices of their partitions in place of the names."""
    if not key_ranges:
        return pa.table({})
    subjects = pa.concat_tables(key_range.subjects.read_table() for key_range in key_ranges).combine_chunks()
    for name in ("first_partition", "last_partition"):
        indices = pc.index_in(subjects[name], pa.array(partition_names))
        subjects = subjects.set_column(subjects.column_names.index(name), name, indices)
    return subjects


def _group_by_subject(rows: pa.Table) -> pa.Table:
    aggregates = [(name, function) for name, function in _SUBJECT_AGGREGATES.items() if name in rows.column_names]
    groups = rows.group_by(_SUBJECT_COLUMNS, use_threads=False).aggregate(aggregates)
    return groups.rename_columns({f"{name}_{function}": name for name, function in aggregates})


def _write_shards(job: Job, partition_name: str, keys: pa.Table, subjects: pa.Table) -> dict[int, KeyRangeShard]:
    tables = [*_split_by_key_range(keys, "key"), *_split_by_key_range(subjects, "subject_key")]
    spans = write_table_spans(f"{job.work_directory}/key_ranges/{partition_name}", tables)
    range_count = 1 << _KEY_RANGE_BITS
    return {
        index: KeyRangeShard(partition_name, spans[index], spans[range_count + index]) for index in range(range_count)
    }


def _split_by_key_range(table: pa.Table, key_column: str) -> list[pa.Table]:
    range_indices = table[key_column].to_numpy() >> (64 - _KEY_RANGE_BITS)
    return [table.take(np.flatnonzero(range_indices == index)) for index in range(1 << _KEY_RANGE_BITS)]


def _find_duplicate_sample(job: Job, shards: Sequence[KeyRangeShard]) -> tuple[str, str] | None:
    thread_count = filesystem.get_io_concurrency(job.work_directory)
    keys_by_shard = list(prefetch(lambda shard: shard.keys.read_table()["key"].to_numpy(), shards, thread_count))
    sorted_keys = np.sort(np.concatenate(keys_by_shard))
    duplicate_keys = sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]
    if len(duplicate_keys) == 0:
        return None
    shard = next(shard for shard, keys in zip(shards, keys_by_shard, strict=True) if duplicate_keys[0] in keys)
    samples = open_work_directory(job).read_table(WorkFile.SAMPLES, shard.partition_name)
    row = samples.filter(samples["key"].to_numpy() == duplicate_keys[0]).to_pylist()[0]
    return row["dataset"], row["sample_id"]
