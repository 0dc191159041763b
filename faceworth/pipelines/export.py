"""The graph of `faceworth export`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsList

from faceworth.exporting.job import ExportJob
from faceworth.exporting.steps import LabelScan, finish_export, plan_shards, scan_part, write_shard
from faceworth.storage.label_parts import LabelPart
from faceworth.transforms.fan_out import DataclassTransform, DistributeTasks


@dataclass(eq=False)
class ExportCrops(DataclassTransform):
    """Write an export, with one task for each label file and then one for each shard.

    Input: the pipeline. Output: None, once. `read_summary` then returns the result.
    """

    job: ExportJob
    parts: Sequence[LabelPart]

    def expand(self, source: Any) -> beam.PCollection[None]:
        """Build the graph. Only descriptors and the ids of subjects pass between its steps."""
        job = self.job
        written_shards = (
            source
            | "ListLabelFiles" >> beam.Create(self.parts)
            | "ScanLabels" >> beam.Map(scan_part, job)
            | "MergeScans" >> beam.CombineGlobally(MergeScansFn()).without_defaults()
            | "PlanShards" >> beam.FlatMap(plan_shards, job)
            | DistributeTasks()
            | "WriteShards" >> beam.Map(write_shard, job)
        )
        jobs = source | "CreateJob" >> beam.Create([job])
        return jobs | "WriteIndex" >> beam.Map(finish_export, AsList(written_shards))


class MergeScansFn(beam.CombineFn):
    """Merges scans in place, because a copy for each label file would repeat all subjects."""

    def create_accumulator(self) -> LabelScan:
        """Return the scan of no file."""
        return LabelScan()

    def add_input(self, accumulator: LabelScan, scan: LabelScan) -> LabelScan:
        """Add `scan` to `accumulator`, and return that."""
        accumulator.update(scan)
        return accumulator

    def merge_accumulators(self, accumulators: Iterable[LabelScan]) -> LabelScan:
        """Return the scan of all files of `accumulators`."""
        merged_scan = LabelScan()
        for scan in accumulators:
            merged_scan.update(scan)
        return merged_scan

    def extract_output(self, accumulator: LabelScan) -> LabelScan:
        """Return `accumulator`."""
        return accumulator
