"""Summarising the listed samples on many workers, so that planning reads none of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from faceworth.readers.sample_summaries import KeyRangeShard, KeyRangeSummary, merge_key_range, summarize_partition
from faceworth.schemas.job import Job, Partition
from faceworth.transforms.fan_out import DataclassTransform


@dataclass(eq=False)
class SummarizeSamples(DataclassTransform):
    """Partitions -> (their PartitionSummaries, a KeyRangeSummary for each range of keys)."""

    job: Job

    def expand(self, partitions: beam.PCollection[Partition]) -> Any:  # Beam accepts no tuple as a hint.
        summarize = beam.FlatMap(emit_partition_summary, self.job).with_outputs("shards", main="summaries")
        outputs = partitions | "SummarizePartitions" >> summarize
        outputs.shards.element_type = beam.typehints.KV[int, KeyRangeShard]
        key_ranges = outputs.shards | beam.GroupByKey() | "MergeKeyRanges" >> beam.Map(merge_shards, self.job)
        return outputs.summaries, key_ranges


def emit_partition_summary(partition: Partition, job: Job) -> Iterator[Any]:
    """Yield the summary of `partition`, and to the output `shards` each (range index, KeyRangeShard)."""
    summary, shards = summarize_partition(job, partition)
    yield summary
    for keyed_shard in shards.items():
        yield beam.TaggedOutput("shards", keyed_shard)


def merge_shards(group: tuple[int, Iterable[KeyRangeShard]], job: Job) -> KeyRangeSummary:
    """Return the summary of one range of keys, given its index and shards."""
    return merge_key_range(job, *group)
