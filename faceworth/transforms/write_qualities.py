"""The stage that writes and publishes the output of `faceworth score`."""

from collections.abc import Iterator

import apache_beam as beam

from faceworth.schemas.columns import create_qualities_schema
from faceworth.schemas.job import Partition
from faceworth.schemas.run import Run
from faceworth.schemas.stages import LabelCounts, StoredRun
from faceworth.scoring import label_columns
from faceworth.storage.embedding_store import open_embedding_store
from faceworth.storage.progress import Stage
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms import metrics
from faceworth.transforms.fan_out import TaskFn
from faceworth.transforms.publish import PublishRows, count_values, stage_rows


class WriteQualities(beam.PTransform):
    """StoredRun -> Run."""

    def expand(self, runs: beam.PCollection[StoredRun]) -> beam.PCollection[Run]:
        return runs | PublishRows(WriteQualitiesFn())


class WriteQualitiesFn(TaskFn):
    """Write one partition's qualities to the staging directory, and yield their counts."""

    stage = Stage.LABELS

    def process(self, partition: Partition, run: StoredRun) -> Iterator[LabelCounts]:
        job = run.job
        store = open_embedding_store(run.plan)
        with self.track_task(run, partition.row_count):
            samples = open_work_directory(job).read_table(WorkFile.SAMPLES, partition.name)
            faces = store.read_partition_faces(partition)
            columns = {name: table[name] for table in (samples, faces) for name in table.column_names}
            _, qualities = store.read_partition_embeddings(partition, run.dimensions)
            columns |= label_columns.name_quality_columns(job.comparators, qualities)
            table = stage_rows(run, partition, "qualities", create_qualities_schema(job.comparators), columns)
            counts = count_values({"status": table["status"]})
            metrics.count_statuses({"ok": counts.row_counts["status", "ok"]})
        yield counts
