"""Summarising the listed samples for their validation, in tasks of which none reads all samples.

Each partition is summarised alone. What must be compared across partitions, the ids and the subjects, is divided into
ranges of keys, and each range is merged alone.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from faceworth import filesystem
from faceworth.filesystem.prefetch import prefetch
from faceworth.readers.directory_digests import has_only_directories, sum_file_hashes
from faceworth.readers.images import MISSING_FILE
from faceworth.schemas.columns import EXTRA_PREFIX
from faceworth.schemas.job import Job, Partition
from faceworth.schemas.skipped_files import SkippedFiles
from faceworth.storage.partitions import DIMENSION_PREFIX
from faceworth.storage.work_directory import WorkDirectory, WorkFile, open_work_directory

_KEY_BITS = 64
_KEY_RANGE_BITS = 4  # A range of WebFace42M then has 21 MB of keys, and a small job only 16 more tasks.
KEY_RANGE_COUNT = 1 << _KEY_RANGE_BITS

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
_MAX_UNMERGED_TABLES = 32  # If subjects are spread over all partitions, their tables add up to a row for each image.
_EXAMPLE_COUNT = 3  # Subjects that fit into one line of the summary


@dataclass(frozen=True)
class UnusableSamples:
    """The samples of a partition that the listing already shows to be unusable, and one with the commonest cause."""

    count: int = 0
    cause: str = ""
    sample_id: str = ""
    uri: str | None = None


@dataclass(frozen=True)
class PartitionSummary:
    """What validation needs to know about one partition."""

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
    """A range of keys whose merged subjects are a shard of WorkFile.SUBJECTS."""

    range_index: int
    duplicate_sample: tuple[str, str] | None  # The data set and id of a sample that occurs twice


@dataclass(frozen=True)
class ListedSamples:
    """All that validation knows of a job's samples."""

    partitions: list[PartitionSummary]  # In input order
    subjects: pa.Table  # _SUBJECT_COLUMNS and _SUBJECT_AGGREGATES, by key, with indices into `partitions`
    duplicate_samples: list[tuple[str, str]]
    skipped: dict[str, SkippedFiles]  # By data set

    @property
    def image_count(self) -> int:
        """The number of samples."""
        return sum(summary.partition.row_count for summary in self.partitions)


def summarize_partition(partition: Partition, job: Job) -> PartitionSummary:
    """Return the summary of a partition's samples, and write its keys and subjects for `merge_key_range`."""
    work_directory = open_work_directory(job)
    data = filesystem.read_bytes(work_directory.get_table_path(WorkFile.SAMPLES, partition.name))
    samples = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    causes = _find_failure_causes(samples)
    subjects = _count_subjects(samples, causes.is_null(), partition.name)
    _write_key_ranges(work_directory, WorkFile.SAMPLES, partition.name, samples.select(["key"]), "key")
    _write_key_ranges(work_directory, WorkFile.SUBJECTS, partition.name, subjects, "subject_key")
    is_subjectless = pc.and_(samples["subject"].is_null(), samples["error"].is_null())
    return PartitionSummary(
        partition=partition,
        dataset=samples["dataset"][0].as_py(),
        digest=hashlib.sha256(data).hexdigest(),
        file_hash_sum=sum_file_hashes(samples) if has_only_directories(job) else 0,
        examples=_format_examples(samples),
        extra_fields=[field for field in samples.schema if field.name.startswith(EXTRA_PREFIX)],
        matched_entries=pc.unique(samples["reference_list_index"]).to_numpy(),
        reference_count=pc.sum(samples["is_reference"]).as_py(),
        subjectless_count=pc.sum(is_subjectless).as_py(),
        unusable=_summarize_failures(samples, causes),
        dimensions=_list_dimensions(samples),
    )


def merge_key_range(job: Job, range_index: int, partition_names: Iterable[str]) -> KeyRangeSummary:
    """Merge the subjects of one range of keys, and search it for a duplicate id."""
    work_directory = open_work_directory(job)
    partition_names = sorted(partition_names)
    tables: list[pa.Table] = []
    for table in _read_key_range(work_directory, WorkFile.SUBJECTS, partition_names, range_index):
        tables.append(table)
        if len(tables) > _MAX_UNMERGED_TABLES:
            tables = [_group_by_subject(pa.concat_tables(tables))]
    subjects = _group_by_subject(pa.concat_tables(tables)).sort_by("subject_key")
    work_directory.write_table(WorkFile.SUBJECTS, subjects, str(range_index))
    duplicate_sample = _find_duplicate_sample(work_directory, partition_names, range_index)
    return KeyRangeSummary(range_index, duplicate_sample)


def collect_summaries(
    job: Job,
    partitions: Iterable[PartitionSummary],
    key_ranges: Iterable[KeyRangeSummary],
    skipped_files: Iterable[tuple[str, SkippedFiles]],
) -> ListedSamples:
    """Combine the results of all tasks, which come in any order."""
    key_ranges = sorted(key_ranges, key=lambda key_range: key_range.range_index)
    partitions = sorted(partitions, key=lambda summary: summary.partition.name)
    skipped: dict[str, SkippedFiles] = defaultdict(SkippedFiles)
    for dataset, files in skipped_files:
        skipped[dataset] += files
    return ListedSamples(
        partitions=partitions,
        subjects=_read_subjects(job, [summary.partition.name for summary in partitions]),
        duplicate_samples=[key_range.duplicate_sample for key_range in key_ranges if key_range.duplicate_sample],
        skipped=skipped,
    )


def select_subject_names(subjects: pa.Table, dataset: str) -> pa.ChunkedArray:
    """Return the names of the subjects of `dataset`, in the order of the table `subjects`."""
    is_in_dataset = pc.equal(subjects["dataset"], dataset)
    return subjects["subject"].filter(is_in_dataset).drop_null()


def _list_dimensions(samples: pa.Table) -> dict[str, list[int]]:
    """Return the distinct lengths of each comparator's given embeddings."""
    dimensions = {}
    for column_name in _list_dimension_columns(samples):
        comparator_name = column_name.removeprefix(DIMENSION_PREFIX)
        dimensions[comparator_name] = pc.unique(samples[column_name]).drop_null().to_pylist()
    return dimensions


def _list_dimension_columns(samples: pa.Table) -> list[str]:
    return [name for name in samples.column_names if name.startswith(DIMENSION_PREFIX)]


def _find_failure_causes(samples: pa.Table) -> pa.ChunkedArray:
    """Return why each sample is unusable, or null."""
    dimensions = [samples[name] for name in _list_dimension_columns(samples)]
    if dimensions:
        has_no_embedding = pc.coalesce(*dimensions).is_null()
        return pc.if_else(has_no_embedding, "no embedding was given", None)
    is_missing = pc.equal(samples["change_token"], "")
    is_empty = pc.starts_with(samples["change_token"], "0:")  # A change token begins with the file's size.
    missing_causes = pc.if_else(is_missing, MISSING_FILE, None)
    empty_causes = pc.if_else(is_empty, "the file is empty", None)
    return pc.coalesce(samples["error"], missing_causes, empty_causes)


def _summarize_failures(samples: pa.Table, causes: pa.ChunkedArray) -> UnusableSamples:
    cause_counts = pc.value_counts(causes.drop_null()).to_pylist()
    if not cause_counts:
        return UnusableSamples()
    most_common = max(cause_counts, key=lambda item: item["counts"])
    cause = most_common["values"]
    row = pc.index(causes, cause).as_py()
    count = len(causes) - causes.null_count
    return UnusableSamples(count, cause, samples["sample_id"][row].as_py(), samples["uri"][row].as_py())


def _format_examples(samples: pa.Table) -> str:
    """Return the first subjects, each with the id of its first sample."""
    first_samples = samples.group_by("subject", use_threads=False).aggregate([("sample_id", "first")]).drop_null()
    rows = first_samples.slice(0, _EXAMPLE_COUNT).to_pylist()
    return ", ".join(f"{row['subject']!r} ({row['sample_id_first']})" for row in rows)


def _count_subjects(samples: pa.Table, is_usable: pa.ChunkedArray, partition_name: str) -> pa.Table:
    """Return a row of _SUBJECT_COLUMNS and _SUBJECT_AGGREGATES for each subject of one partition."""
    columns = {name: samples[name] for name in (*_SUBJECT_COLUMNS, "is_reference", "is_candidate")}
    columns |= {
        "image_count": pa.repeat(1, len(samples)),
        "usable_count": is_usable.cast(pa.int64()),
        "usable_reference_count": pc.and_(is_usable, samples["is_reference"]).cast(pa.int64()),
    }
    subjects = _group_by_subject(pa.table(columns))
    partition_names = pa.repeat(partition_name, len(subjects))
    subjects = subjects.append_column("first_partition", partition_names)
    return subjects.append_column("last_partition", partition_names)


def _read_subjects(job: Job, partition_names: list[str]) -> pa.Table:
    """Return the subjects of all ranges, with the indices of their partitions in place of the names."""
    if not partition_names:
        return pa.table({})
    work_directory = open_work_directory(job)
    tables = [work_directory.read_table(WorkFile.SUBJECTS, str(index)) for index in range(KEY_RANGE_COUNT)]
    subjects = pa.concat_tables(tables).combine_chunks()
    for name in ("first_partition", "last_partition"):
        indices = pc.index_in(subjects[name], pa.array(partition_names))
        subjects = subjects.set_column(subjects.column_names.index(name), name, indices)
    return subjects


def _group_by_subject(rows: pa.Table) -> pa.Table:
    """Return one row for each subject, with those of _SUBJECT_AGGREGATES that `rows` has."""
    aggregates = [(name, function) for name, function in _SUBJECT_AGGREGATES.items() if name in rows.column_names]
    groups = rows.group_by(_SUBJECT_COLUMNS, use_threads=False).aggregate(aggregates)
    return groups.rename_columns({f"{name}_{function}": name for name, function in aggregates})


def _write_key_ranges(
    work_directory: WorkDirectory, kind: WorkFile, partition_name: str, table: pa.Table, key_column: str
) -> None:
    """Write `table` as one segment for each range, which the highest bits of `key_column` select."""
    range_indices = table[key_column].to_numpy() >> (_KEY_BITS - _KEY_RANGE_BITS)
    segments = {}
    for range_index in range(KEY_RANGE_COUNT):
        row_indices = np.flatnonzero(range_indices == range_index)
        segments[range_index] = table.take(row_indices)
    work_directory.write_segments(kind, partition_name, segments, KEY_RANGE_COUNT)


def _read_key_range(
    work_directory: WorkDirectory, kind: WorkFile, partition_names: list[str], range_index: int
) -> Iterator[pa.Table]:
    read_segment = partial(work_directory.read_segment, kind, index=range_index)
    return prefetch(read_segment, partition_names, work_directory.io_concurrency)


def _find_duplicate_sample(
    work_directory: WorkDirectory, partition_names: list[str], range_index: int
) -> tuple[str, str] | None:
    """Return the data set and id of a sample whose key occurs twice in this range, or None."""
    tables = _read_key_range(work_directory, WorkFile.SAMPLES, partition_names, range_index)
    keys_by_partition = {name: table["key"].to_numpy() for name, table in zip(partition_names, tables, strict=True)}
    sorted_keys = np.sort(np.concatenate(list(keys_by_partition.values())))
    duplicate_indices = np.flatnonzero(sorted_keys[:-1] == sorted_keys[1:])
    if len(duplicate_indices) == 0:
        return None
    duplicate_key = sorted_keys[duplicate_indices[0]]
    partition_name = next(name for name, keys in keys_by_partition.items() if duplicate_key in keys)
    samples = work_directory.read_table(WorkFile.SAMPLES, partition_name)
    is_duplicate = samples["key"].to_numpy() == duplicate_key
    row = samples.filter(is_duplicate).to_pylist()[0]
    return row["dataset"], row["sample_id"]
