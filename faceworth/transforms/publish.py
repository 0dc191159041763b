"""The last step of `label` and of `score`: staging each partition's rows, and publishing the run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import apache_beam as beam
import pyarrow as pa
import pyarrow.compute as pc
from apache_beam.pvalue import AsIter, AsSingleton

from faceworth import filesystem
from faceworth.filesystem import parquet_files
from faceworth.schemas.columns import append_extra_fields, cast_to_schema
from faceworth.schemas.job import Job, Partition
from faceworth.schemas.run import Run
from faceworth.schemas.stages import LabelCounts, StageResult
from faceworth.scoring import label_columns
from faceworth.storage import publishing
from faceworth.storage.embedding_store import open_embedding_store
from faceworth.storage.labels import find_run, format_part_file_name
from faceworth.storage.ownership import assert_owner
from faceworth.storage.progress import Stage
from faceworth.storage.run_reader import RunReader
from faceworth.storage.run_record import create_run_record
from faceworth.storage.work_directory import open_work_directory
from faceworth.transforms import metrics
from faceworth.transforms.fan_out import DataclassTransform, MapTasks, MergeFn, TaskFn, list_partitions
from faceworth.transforms.report_scan import ReportScan, ScanLabels, create_evaluator


@dataclass(eq=False)
class PublishRows(DataclassTransform):
    """A stage result -> its Run. `write_fn` calls `stage_rows` for a Partition, and yields its LabelCounts."""

    write_fn: TaskFn

    def expand(self, runs: beam.PCollection) -> beam.PCollection[Run]:
        """Write the partitions, scan them for the report, and publish."""
        counts = (
            runs
            | "WritePartitions" >> MapTasks(list_partitions, self.write_fn)
            | "MergeCounts" >> beam.CombineGlobally(MergeFn(LabelCounts)).as_singleton_view()
        )
        readers = runs | "OpenStagedRun" >> beam.Map(_open_staged_run, counts)
        scans = readers | ScanLabels()
        # There is no reader if the output is up to date.
        return runs | "Publish" >> beam.ParDo(PublishFn(), AsSingleton(readers, default_value=None), AsIter(scans))


def stage_rows(
    run: StageResult, partition: Partition, directory_name: str, schema: pa.Schema, columns: Mapping[str, Any]
) -> pa.Table:
    """Write and return those of `columns` that `schema` or the manifest has. `digest` becomes `image_digest`."""
    columns = {**columns, "image_digest": label_columns.format_digests(columns["digest"])}
    table = pa.table({name: label_columns.replace_nan_with_null(column) for name, column in columns.items()})
    table = cast_to_schema(table, pa.schema([*schema, *run.plan.extra_schema]))
    table = table.rename_columns(append_extra_fields(schema, run.plan.extra_schema).names)
    file_name = format_part_file_name(partition.name, run.job.id)
    parquet_files.write_table(f"{publishing.get_staging_directory(run.job)}/{directory_name}/{file_name}", table)
    return table


def count_values(columns: Mapping[str, pa.ChunkedArray]) -> LabelCounts:
    """Return how often each value occurs in each of `columns`, without the nulls."""
    row_counts: Counter[tuple[str, str]] = Counter()
    for name, column in columns.items():
        for entry in pc.value_counts(column.drop_null()).to_pylist():
            row_counts[name, entry["values"]] = entry["counts"]
    return LabelCounts(row_counts)


def _open_staged_run(run: StageResult, counts: LabelCounts) -> RunReader:
    """Return a reader of the staged rows, with the record that will be published."""
    job = run.job
    open_work_directory(job).write_partitions(run.plan.partitions)
    record = create_run_record(run, counts)
    return RunReader(job.output_directory, record, f"{publishing.get_staging_directory(job)}/{record.rows_directory}")


class PublishFn(TaskFn):
    """The last stage's result -> its Run. Idempotent, because a runner may retry it."""

    stage = Stage.PUBLISHING

    def process(self, run: StageResult, reader: RunReader, scans: Iterable[ReportScan]) -> Iterator[Run]:
        """Publish the run unless an earlier attempt has, and delete the files that it does not need."""
        job = run.job
        with metrics.measure_latency(self.stage):
            record = find_run(job.output_directory)
            if record is None or record.id != job.id:
                self.report_progress(job, 0)
                record = reader.run
                if job.writes_report:
                    _write_report(job, reader, reduce(add, scans))
                publishing.publish_run(job, record)
            publishing.delete_temporary_files(job, record)
            # They are biometric data of images that have changed or were removed from the input.
            stale_shards = open_embedding_store(run.plan).list_stale_shards(run.plan.partitions)
            assert_owner(job.output_directory, job.id)
            filesystem.delete_files(stale_shards)
        yield record


def _write_report(job: Job, reader: RunReader, scan: ReportScan) -> None:
    from faceworth.report.html import Report  # Imports matplotlib

    pa.default_memory_pool().release_unused()  # The evaluation allocates through NumPy, which cannot reuse it.
    evaluation = create_evaluator(reader).evaluate(scan=scan.subjects)
    options = job.label_options
    report = Report(reader, evaluation, scan.labels, slices=options.slices, thumbnails=options.thumbnails)
    path = f"{publishing.get_staging_directory(job)}/report.html"
    filesystem.write_bytes(path, report.render_html().encode(), private=options.thumbnails)
