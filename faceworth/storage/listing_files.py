"""The files that parallel listing tasks write, and how they are divided into partitions without being read.

A partition ends at the smallest key in a window of rows. No listing file is longer than that window, so a window
covers the start of a file, its end, or all of it. Only a running minimum from either end can then be the smallest key,
and a file has about 20 of them.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from faceworth import filesystem
from faceworth.filesystem.prefetch import prefetch
from faceworth.schemas.job import Job
from faceworth.storage import partitions
from faceworth.storage.work_directory import WorkFile, open_work_directory


@dataclass(frozen=True)
class ListingFile:
    """Consecutive samples of one input split, and the rows at which a partition can end."""

    name: str
    row_count: int
    boundary_rows: np.ndarray
    boundary_keys: np.ndarray


@dataclass(frozen=True)
class PartitionTask:
    """A partition's samples: `row_count` rows from `offset` on, in the concatenation of some listing files."""

    name: str
    file_names: tuple[str, ...]
    offset: int
    row_count: int


def write_listing_files(job: Job, prefix: str, tables: Iterable[pa.Table]) -> Iterator[ListingFile]:
    """Write the samples of `tables` to files whose names begin with `prefix`."""
    min_rows, max_rows = partitions.PARTITION_ROWS
    window_size = max_rows - min_rows
    for index, samples in enumerate(partitions.split_content_defined(tables, window_size - 1, window_size)):
        name = f"{prefix}-{index}"
        open_work_directory(job).write_table(WorkFile.LISTING, samples, name)
        keys = samples["key"].to_numpy()
        is_prefix_minimum = keys == np.minimum.accumulate(keys)
        is_suffix_minimum = keys == np.minimum.accumulate(keys[::-1])[::-1]
        rows = np.flatnonzero(is_prefix_minimum | is_suffix_minimum)
        yield ListingFile(name, len(samples), rows, keys[rows])


def plan_partitions(split_index: int, files: Sequence[ListingFile]) -> Iterator[PartitionTask]:
    """Yield the partitions that `split_into_partitions` would make of the rows of `files`."""
    if not files:
        return
    offsets = list(accumulate((file.row_count for file in files), initial=0))
    for index, (start, stop) in enumerate(pairwise(_find_bounds(files, offsets))):
        first_file = bisect_right(offsets, start) - 1
        stop_file = bisect_left(offsets, stop)
        file_names = tuple(file.name for file in files[first_file:stop_file])
        name = partitions.format_partition_name(split_index, index)
        yield PartitionTask(name, file_names, start - offsets[first_file], stop - start)


def read_partition_samples(job: Job, task: PartitionTask) -> pa.Table:
    """Return the samples of `task`."""
    work_directory = open_work_directory(job)
    thread_count = filesystem.get_io_concurrency(job.work_directory)
    tables = prefetch(lambda name: work_directory.read_table(WorkFile.LISTING, name), task.file_names, thread_count)
    return pa.concat_tables(tables).slice(task.offset, task.row_count)


def _find_bounds(files: Sequence[ListingFile], offsets: list[int]) -> list[int]:
    """Return the first row of each partition, followed by the row count."""
    min_rows, max_rows = partitions.PARTITION_ROWS
    rows = np.concatenate([offset + file.boundary_rows for offset, file in zip(offsets[:-1], files, strict=True)])
    keys = np.concatenate([file.boundary_keys for file in files])
    row_count = offsets[-1]
    bounds = [0]
    while row_count - bounds[-1] > max_rows:
        start, stop = np.searchsorted(rows, [bounds[-1] + min_rows, bounds[-1] + max_rows])
        last_row = rows[start + keys[start:stop].argmin()]
        bounds.append(int(last_row) + 1)
    return [*bounds, row_count]
