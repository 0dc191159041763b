"""Listing inputs of images, in parallel also within one directory tree."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import apache_beam as beam
import pyarrow as pa

from faceworth.readers.images import get_change_tokens
from faceworth.readers.listing import SampleLister, get_path_ranges
from faceworth.schemas.job import InputSplit, Job, Partition, PathRange
from faceworth.storage import filesystem
from faceworth.storage.directories import find_spelling
from faceworth.storage.partitions import split_into_blocks, split_into_partitions, write_samples
from faceworth.storage.prefetch import prefetch
from faceworth.storage.progress import Stage
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms import metrics
from faceworth.transforms.fan_out import DataclassTransform, DistributeTasks, TaskFn


@dataclass(frozen=True)
class ListingTask:
    split: InputSplit
    range_index: int
    path_range: PathRange


@dataclass(eq=False)
class ListImages(DataclassTransform):
    """InputSplits -> their Partitions, once the samples are written to the work directory.

    A split's listings are joined before they are partitioned, so the result is independent of the parallelism.
    """

    job: Job

    def expand(self, splits: beam.PCollection[InputSplit]) -> beam.PCollection[Partition]:
        return (
            splits
            | "CreateTasks" >> beam.FlatMap(create_listing_tasks)
            | DistributeTasks()
            | "WriteListings" >> beam.ParDo(WriteListingsFn(self.job))
            | beam.GroupByKey()
            | "WritePartitions" >> beam.FlatMap(write_partitions, self.job)
            | "DistributePartitions" >> DistributeTasks()
            | "AssignBlocks" >> beam.Map(assign_blocks, self.job)
        )


def create_listing_tasks(split: InputSplit) -> Iterator[ListingTask]:
    for index, path_range in enumerate(get_path_ranges(split)):
        yield ListingTask(split, index, path_range)


class WriteListingsFn(TaskFn):
    """ListingTask -> (split index, name) of each listing file that it writes. The names sort in input order."""

    stage = Stage.LISTING

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def process(self, task: ListingTask) -> Iterator[tuple[int, str]]:
        with metrics.measure_latency(self.stage):
            tables = self.load_shared(lambda: SampleLister(self._job)).list_samples(task.split, task.path_range)
            for name, samples in split_into_partitions(task.range_index, tables):
                open_work_directory(self._job).write_table(WorkFile.LISTING, samples, f"{task.split.index}-{name}")
                self.report_progress(self._job, len(samples))
                yield task.split.index, f"{task.split.index}-{name}"


def write_partitions(listings: tuple[int, Iterable[str]], job: Job) -> Iterator[Partition]:
    """Join the listing files of one split, and write them as partitions without blocks."""
    (split_index, names), work_directory = listings, open_work_directory(job)
    thread_count = filesystem.get_io_concurrency(job.work_directory)
    tables = prefetch(lambda name: work_directory.read_table(WorkFile.LISTING, name), sorted(names), thread_count)
    for name, samples in split_into_partitions(split_index, tables):
        yield write_samples(job, name, samples)


def assign_blocks(partition: Partition, job: Job) -> Partition:
    samples = open_work_directory(job).read_table(WorkFile.SAMPLES, partition.name)
    if samples["change_token"].null_count:  # A manifest's images are looked up here, on many workers.
        rows = samples.select(["uri", "error"]).to_pydict()
        uris = list(
            prefetch(
                find_spelling, [uri or "" for uri in rows["uri"]], filesystem.get_io_concurrency(rows["uri"][0] or "")
            )
        )
        tokens = [
            f"0:{error}" if error else token
            for token, error in zip(get_change_tokens(uris), rows["error"], strict=True)
        ]
        for name, values in (("uri", uris), ("change_token", tokens)):
            samples = samples.set_column(samples.column_names.index(name), name, pa.array(values))
        write_samples(job, partition.name, samples)
    return split_into_blocks(partition.name, samples)
