"""Importing manifests of embeddings into the embedding store."""

from collections.abc import Iterator
from dataclasses import dataclass

import apache_beam as beam

from faceworth import filesystem
from faceworth.readers.listing import SampleLister
from faceworth.schemas.job import InputSplit, Job, Partition, PathRange
from faceworth.storage.given_embeddings import import_partition
from faceworth.storage.partitions import split_into_partitions
from faceworth.storage.progress import Stage
from faceworth.transforms import metrics
from faceworth.transforms.fan_out import DataclassTransform, DistributeTasks, TaskFn


@dataclass(eq=False)
class ImportEmbeddings(DataclassTransform):
    """InputSplits -> their Partitions, once the samples and embeddings are stored. Each manifest is read once."""

    job: Job

    def expand(self, splits: beam.PCollection[InputSplit]) -> beam.PCollection[Partition]:
        """Import each split in a task of its own."""
        return splits | DistributeTasks() | "StoreEmbeddings" >> beam.ParDo(ImportEmbeddingsFn(self.job))


class ImportEmbeddingsFn(TaskFn):
    """InputSplit -> its Partitions."""

    stage = Stage.LISTING

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def process(self, split: InputSplit) -> Iterator[Partition]:
        """Store the samples and embeddings of `split`, and yield its partitions."""
        with metrics.measure_latency(self.stage):
            change_token = filesystem.get_change_token(split.path)
            lister = self.load_shared(lambda: SampleLister(self._job))
            tables = lister.list_samples(split, PathRange())
            for name, samples in split_into_partitions(split.index, tables):
                yield import_partition(self._job, name, samples, split.path, change_token)
                self.report_progress(self._job, len(samples))
