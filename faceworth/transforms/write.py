"""The stage that writes the labels and publishes the run."""

from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.schemas.columns import create_labels_schema, merge_columns
from faceworth.schemas.job import Partition
from faceworth.schemas.run import Run
from faceworth.schemas.stages import CalibratedRun, LabelCounts
from faceworth.scoring import label_columns
from faceworth.storage.embedding_store import open_embedding_store
from faceworth.storage.labels import find_variants, has_value
from faceworth.storage.progress import Stage
from faceworth.storage.work_directory import WorkFile
from faceworth.transforms.publish import PublishRows, count_values, stage_rows
from faceworth.transforms.range_tasks import RangeFiles, RangeFn


class WriteLabels(beam.PTransform):
    """Write the labels and the report, publish them with run.json, and delete temporary files and stale embeddings.

    Input: one CalibratedRun. Output: one Run, as `read_run` returns it.

    Raises:
        FaceworthError: On a worker, if a file cannot be written, or if a newer run owns the output directory.
    """

    def expand(self, runs: beam.PCollection[CalibratedRun]) -> beam.PCollection[Run]:
        """Stage each partition's labels, and publish them."""
        return runs | PublishRows(WriteLabelsFn())


class WriteLabelsFn(RangeFn):
    """Partition -> the LabelCounts of its labels."""

    stage = Stage.LABELS

    def process(self, partition: Partition, run: CalibratedRun) -> Iterator[LabelCounts]:
        """Write the labels of `partition` to the staging directory."""
        with self.track_task(run, partition.row_count):
            job = run.job
            on_top_names = [spec.name for spec in job.on_top]
            schema = create_labels_schema(job.comparator_names, on_top_names, job.label_options.augment > 0)
            columns = _compute_columns(partition, run, self.open_files(run))
            labels = stage_rows(run, partition, "labels", schema, columns)
        yield _count_labels(labels)


def _compute_columns(partition: Partition, run: CalibratedRun, files: RangeFiles) -> dict[str, Any]:
    samples = files.work_directory.read_table(WorkFile.SAMPLES, partition.name)
    faces = open_embedding_store(run.plan).read_partition_faces(partition)
    results = files.read_mean_scores(partition)
    columns = merge_columns(samples, faces, results)
    columns |= label_columns.compute_role_columns(faces, np.asarray(results["reference_origin"].is_valid()))
    columns |= label_columns.compute_utility_columns(results, run.calibration, run.job.label_options)
    columns |= label_columns.compute_identity_columns(samples["subject_key"].to_numpy(), results, files.gallery.people)
    return columns


def _count_labels(labels: pa.Table) -> LabelCounts:
    columns = {name: labels[name] for name in ("status", "role", "band", "split", "reference_origin")}
    columns["flags"] = pc.list_flatten(labels["flags"])
    columns["usable_role"] = labels["role"].filter(has_value(labels, "status", "ok"))
    columns["variant_band"] = labels["band"].filter(find_variants(labels))
    columns["variant_flags"] = pc.list_flatten(labels["flags"].filter(find_variants(labels)))
    misses_portrait = pc.greater(pc.list_value_length(labels["portrait_misses"]), 0)
    columns["missed_portrait"] = labels["reference_origin"].filter(misses_portrait)
    return count_values(columns)
