"""Dividing samples into partitions and blocks, at boundaries that stay stable when samples are added or removed."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from faceworth.schemas.columns import EMBEDDING_PREFIX
from faceworth.schemas.fingerprints import compute_fingerprint
from faceworth.schemas.job import Job, Partition, PartitionKind
from faceworth.schemas.run import Run
from faceworth.storage.work_directory import WorkFile, open_retained_files, open_work_directory

PARTITION_ROWS = (8192, 16384)  # Minimum and maximum
BLOCK_ROWS = (128, 384)
DIMENSION_PREFIX = "dimension:"  # Of the column with the length of a comparator's given embeddings


def split_content_defined(tables: Iterable[pa.Table], min_rows: int, max_rows: int) -> Iterator[pa.Table]:
    """Yield runs of `min_rows` to `max_rows` rows, each ending at the smallest `key` in that window.

    The result depends only on the sequence of rows, not on how `tables` divides them.
    """
    buffer: list[pa.Table] = []
    buffered_row_count = 0
    for table in tables:
        buffer.append(table)
        buffered_row_count += len(table)
        while buffered_row_count > max_rows:
            rows = pa.concat_tables(buffer)
            window_keys = rows["key"][min_rows:max_rows].to_numpy()
            stop = min_rows + int(window_keys.argmin()) + 1
            yield rows[:stop]
            buffer = [rows[stop:]]
            buffered_row_count -= stop
    if buffered_row_count > 0:
        yield pa.concat_tables(buffer)


def split_into_partitions(split_index: int, tables: Iterable[pa.Table]) -> Iterator[tuple[str, pa.Table]]:
    """Yield the name and samples of each partition of one input split. The names sort in input order."""
    for index, samples in enumerate(split_content_defined(tables, *PARTITION_ROWS)):
        yield format_partition_name(split_index, index), samples


def format_partition_name(split_index: int, index: int) -> str:
    """Return the name of a split's partition number `index`."""
    return f"{split_index:05d}-{index:05d}"


def split_into_blocks(partition_name: str, samples: pa.Table) -> Partition:
    """Return the partition with its blocks, each named by the identities and change tokens of its images."""
    columns = ["key", "uri", "change_token", "box", "landmarks"]
    blocks = split_content_defined([samples], *BLOCK_ROWS)
    block_sizes = [(fingerprint_columns(block, columns), len(block)) for block in blocks]
    return Partition.from_block_sizes(partition_name, block_sizes)


def fingerprint_columns(table: pa.Table, columns: list[str]) -> str:
    """Return a fingerprint of the values of these `columns`."""
    values = [table[name].to_pylist() for name in columns]
    return compute_fingerprint(*values)


def write_samples(job: Job, partition_name: str, samples: pa.Table) -> Partition:
    """Write `samples` to the work directory, with only the lengths of given embeddings.

    Returns:
        The partition, without its blocks.
    """
    for name in samples.column_names:
        if name.startswith(EMBEDDING_PREFIX):
            dimensions = pc.list_value_length(samples[name])
            dimension_name = DIMENSION_PREFIX + name.removeprefix(EMBEDDING_PREFIX)
            samples = samples.drop_columns(name).append_column(dimension_name, dimensions)
    # The file's digest must not depend on how the rows were divided into chunks.
    open_work_directory(job).write_table(WorkFile.SAMPLES, samples.combine_chunks(), partition_name)
    return Partition(partition_name, len(samples))


def read_published_partitions(output_directory: str, run: Run) -> list[Partition]:
    """Return the partitions of `run`, without those of its variants. Raises FaceworthError."""
    partitions = open_retained_files(output_directory, run, "a rerun").read_partitions()
    return [partition for partition in partitions if partition.kind is PartitionKind.IMAGES]
