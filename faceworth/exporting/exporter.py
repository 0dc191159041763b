"""The interface of an export format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from faceworth.exporting.job import ExportJob, Shard
from faceworth.exporting.shard_writer import ShardWriter
from faceworth.exporting.subjects import SubjectScan
from faceworth.exporting.summary import ExportSummary
from faceworth.storage.label_parts import LabelPart


@dataclass(frozen=True)
class Exporter(ABC):
    """One format of crops. Each method may run on another worker, more than once, and must write the same bytes."""

    job: ExportJob

    def select_rows(self, labels: pa.Table) -> pa.Table:
        """Return the rows of one label file that are exported."""
        return self.job.selection.select_quality_rows(labels)

    def list_shard_splits(self) -> list[str | None]:
        """Return the splits that have their own shards. None stands for all splits together."""
        return [None]

    def scan_subjects(self, part: LabelPart, rows: pa.Table) -> SubjectScan:
        """Return what `prepare_shards` needs to know of `part`, whose selected rows are `rows`."""
        return SubjectScan()

    def prepare_shards(self, scan: SubjectScan) -> None:
        """Write to the work directory what the shards need to know of all label files. By default that is nothing."""
        return

    @abstractmethod
    def write_shard(self, shard: Shard, rows: pa.Table, writer: ShardWriter) -> pa.Table:
        """Write the crops of `rows`, and return a table for `write_index` with one row for each."""

    @abstractmethod
    def write_index(self, shard_tables: Iterable[pa.Table]) -> ExportSummary:
        """Write the files that describe all shards, from the results of `write_shard` in order."""
