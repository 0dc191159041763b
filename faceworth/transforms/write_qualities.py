"""The stage that writes and publishes the output of `faceworth score`."""

from collections.abc import Iterator
from typing import Any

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
    """Write a row of qualities for each image, and publish them. Input: one StoredRun. Output: one Run."""

    def expand(self, runs: beam.PCollection[StoredRun]) -> beam.PCollection[Run]:
        """Write each partition in its own task."""
        return runs | PublishRows(WriteQualitiesFn())


class WriteQualitiesFn(TaskFn):
    """Partition -> the LabelCounts of its rows."""

    stage = Stage.LABELS

    def process(self, partition: Partition, run: StoredRun) -> Iterator[LabelCounts]:
        """Write one partition's qualities to the staging directory, and yield their counts."""
        with self.track_task(run, partition.row_count):
            schema = create_qualities_schema(run.job.comparators, run.job.quality_models)
            table = stage_rows(run, partition, "qualities", schema, _read_columns(run, partition))
            counts = count_values({"status": table["status"]})
            metrics.count_statuses({"ok": counts.row_counts["status", "ok"]})
        yield counts


def _read_columns(run: StoredRun, partition: Partition) -> dict[str, Any]:
    """Return the columns of a partition's samples, of its faces, and of each model's stored qualities."""
    store = open_embedding_store(run.plan)
    samples = open_work_directory(run.job).read_table(WorkFile.SAMPLES, partition.name)
    faces = store.read_partition_faces(partition)
    columns = {name: samples[name] for name in samples.column_names}
    columns |= {name: faces[name] for name in faces.column_names}  # A detected box replaces a given one.
    if run.job.comparators:
        _, qualities = store.read_partition_embeddings(partition, run.dimensions)
        columns |= label_columns.name_quality_columns(run.job.comparators, qualities)
    for name in run.job.quality_model_names:
        columns[name] = store.read_partition_scores(name, partition)
    return columns
