"""Listing inputs of images, in parallel also within one directory tree."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
import pyarrow as pa

from faceworth import filesystem
from faceworth.filesystem.directories import resolve_unicode_path
from faceworth.filesystem.prefetch import prefetch
from faceworth.readers.images import get_change_tokens
from faceworth.readers.listing import SampleLister, get_path_ranges
from faceworth.schemas.job import InputSplit, Job, Partition, PathRange
from faceworth.schemas.skipped_files import SkippedFiles
from faceworth.storage.listing_files import (
    ListingFile,
    PartitionTask,
    plan_partitions,
    read_partition_samples,
    write_listing_files,
)
from faceworth.storage.partitions import split_into_blocks, write_samples
from faceworth.storage.progress import Stage
from faceworth.transforms import metrics
from faceworth.transforms.fan_out import DataclassTransform, DistributeTasks, TaskFn


@dataclass(frozen=True)
class ListingTask:
    """A part of an input split that one task lists."""

    split: InputSplit
    range_index: int
    path_range: PathRange


@dataclass(frozen=True)
class Listing:
    """The result of one ListingTask."""

    task: ListingTask
    files: list[ListingFile]
    skipped: SkippedFiles


@dataclass(eq=False)
class ListImages(DataclassTransform):
    """InputSplits -> (their Partitions, pairs of a data set and its SkippedFiles).

    The samples are written to the work directory. A split's partitions are planned from the descriptors of all its
    listing files, so they are independent of the parallelism, and each is written by a task of its own.
    """

    job: Job

    def expand(self, splits: beam.PCollection[InputSplit]) -> Any:  # Beam accepts no tuple of PCollections as a hint.
        """List each part of each split, and then write each partition."""
        listings = (
            splits
            | "CreateTasks" >> beam.FlatMap(create_listing_tasks)
            | DistributeTasks()
            | "WriteListings" >> beam.ParDo(WriteListingsFn(self.job))
        )
        partitions = (
            listings
            | beam.GroupByKey()
            | "PlanPartitions" >> beam.FlatMap(create_partition_tasks)
            | "DistributePartitions" >> DistributeTasks()
            | "WritePartitions" >> beam.Map(run_partition_task, self.job)
        )
        return partitions, listings | "GetSkippedFiles" >> beam.Map(get_skipped_files)


def create_listing_tasks(split: InputSplit) -> Iterator[ListingTask]:
    """Yield a task for each part of `split` that can be listed separately."""
    for index, path_range in enumerate(get_path_ranges(split)):
        yield ListingTask(split, index, path_range)


class WriteListingsFn(TaskFn):
    """ListingTask -> (split index, its Listing), once the listing files are written."""

    stage = Stage.LISTING

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def process(self, task: ListingTask) -> Iterator[tuple[int, Listing]]:
        """List the samples of `task` into files."""
        listing = Listing(task, [], SkippedFiles())
        with metrics.measure_latency(self.stage):
            lister = self.load_shared(lambda: SampleLister(self._job))
            tables = lister.list_samples(task.split, task.path_range, listing.skipped)
            for file in write_listing_files(self._job, f"{task.split.index}-{task.range_index}", tables):
                listing.files.append(file)
                self.report_progress(self._job, file.row_count)
        yield task.split.index, listing


def get_skipped_files(keyed_listing: tuple[int, Listing]) -> tuple[str, SkippedFiles]:
    """Return a listing's data set and the files that it skipped."""
    _, listing = keyed_listing
    return listing.task.split.source.dataset, listing.skipped


def create_partition_tasks(group: tuple[int, Iterable[Listing]]) -> Iterator[PartitionTask]:
    """Yield the partitions of one split, given its index and listings."""
    split_index, listings = group
    ordered_listings = sorted(listings, key=lambda listing: listing.task.range_index)
    yield from plan_partitions(split_index, [file for listing in ordered_listings for file in listing.files])


def run_partition_task(task: PartitionTask, job: Job) -> Partition:
    """Copy a partition's samples from the listing files to its own file."""
    return write_image_partition(job, task.name, read_partition_samples(job, task))


def write_image_partition(job: Job, name: str, samples: pa.Table) -> Partition:
    """Write `samples` to the work directory, and return their partition with its blocks."""
    if samples["change_token"].null_count:  # A manifest's images are looked up here, on many workers.
        samples = _look_up_images(samples)
    write_samples(job, name, samples)
    return split_into_blocks(name, samples)


def _look_up_images(samples: pa.Table) -> pa.Table:
    """Return `samples` with the change tokens of their files, and with their URIs as the file system spells them."""
    listed_uris = samples["uri"].fill_null("").to_pylist()
    uris = list(prefetch(resolve_unicode_path, listed_uris, filesystem.get_io_concurrency(listed_uris[0])))
    tokens = []
    for token, error in zip(get_change_tokens(uris), samples["error"].to_pylist(), strict=True):
        tokens.append(f"0:{error}" if error else token)
    samples = samples.set_column(samples.column_names.index("uri"), "uri", pa.array(uris))
    return samples.set_column(samples.column_names.index("change_token"), "change_token", pa.array(tokens))
