"""Summarising the listed samples on many workers, so that planning reads none of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from faceworth.planning.sample_summaries import (
    KEY_RANGE_COUNT,
    KeyRangeSummary,
    PartitionSummary,
    merge_key_range,
    summarize_partition,
)
from faceworth.schemas.job import Job, Partition
from faceworth.transforms.fan_out import DataclassTransform


@dataclass(eq=False)
class SummarizeSamples(DataclassTransform):
    """Partitions -> (their PartitionSummaries, a KeyRangeSummary for each range of keys)."""

    job: Job

    def expand(self, partitions: beam.PCollection[Partition]) -> Any:  # Beam accepts no tuple as a hint.
        """Summarise each partition, and then each range of keys across the partitions."""
        summaries = partitions | "SummarizePartitions" >> beam.Map(summarize_partition, self.job)
        key_ranges = (
            summaries
            | "ListKeyRanges" >> beam.FlatMap(list_key_ranges)
            | beam.GroupByKey()
            | "MergeKeyRanges" >> beam.Map(merge_partitions, self.job)
        )
        return summaries, key_ranges


def list_key_ranges(summary: PartitionSummary) -> Iterator[tuple[int, str]]:
    """Yield the index of each range of keys, with the name of the summary's partition."""
    for range_index in range(KEY_RANGE_COUNT):
        yield range_index, summary.partition.name


def merge_partitions(group: tuple[int, Iterable[str]], job: Job) -> KeyRangeSummary:
    """Return the summary of one range of keys, given its index and the names of all partitions."""
    range_index, partition_names = group
    return merge_key_range(job, range_index, partition_names)
