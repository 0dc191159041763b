"""The stage that builds the gallery from the given, selected and inherited references."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsList

from faceworth.schemas.columns import REFERENCE_SCHEMA, cast_to_schema
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Partition
from faceworth.schemas.stages import CheckedRun, EmbeddedRun, GalleryRun
from faceworth.scoring.identity import MIN_REFERENCE_SIMILARITY
from faceworth.scoring.label_columns import find_mislabelled
from faceworth.storage.calibration_run import CalibrationRun
from faceworth.storage.embedding_store import open_embedding_store
from faceworth.storage.labels import has_value
from faceworth.storage.progress import Stage
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms.fan_out import MapTasks, TaskFn
from faceworth.transforms.identities import CheckIdentities

_SAMPLE_COLUMNS = ["key", "subject_key", "dataset", "sample_id", "uri"]


@dataclass(frozen=True)
class ReferenceTask:
    partition: Partition
    selected_rows: list[int]


class GatherReferences(beam.PTransform):
    """Check identities, select references where none are given, and store the gallery.

    Input: one EmbeddedRun. Output: one GalleryRun.

    Raises:
        FaceworthError: On a worker, if fewer than two subjects have a usable reference.
    """

    def expand(self, runs: beam.PCollection[EmbeddedRun]) -> beam.PCollection[GalleryRun]:
        checked_runs = runs | CheckIdentities()
        partition_names = checked_runs | "WriteReferences" >> MapTasks(list_reference_tasks, WriteReferencesFn())
        return checked_runs | "BuildGallery" >> beam.Map(build_gallery, AsList(partition_names))


def list_reference_tasks(run: CheckedRun) -> Iterator[ReferenceTask]:
    for partition in run.plan.partitions:
        yield ReferenceTask(partition, run.selected_references.get(partition.name, []))


class WriteReferencesFn(TaskFn):
    """Write one partition's usable references and their embeddings. If it has any, yield its name."""

    stage = Stage.REFERENCES

    def process(self, task: ReferenceTask, run: CheckedRun) -> Iterator[str]:
        partition, work_directory, store = task.partition, open_work_directory(run.job), open_embedding_store(run.plan)
        with self.track_task(run, partition.row_count):
            samples = work_directory.read_table(WorkFile.SAMPLES, partition.name, [*_SAMPLE_COLUMNS, "is_reference"])
            faces, is_given = store.read_partition_faces(partition), np.asarray(samples["is_reference"])
            inherited_keys, identity_groups = self.load_shared(
                lambda: (_read_inherited_subject_keys(run), work_directory.read_table(WorkFile.IDENTITY_GROUPS))
            )
            mask = (is_given | np.isin(np.arange(len(samples)), task.selected_rows)) & has_value(faces, "status", "ok")
            if not len(rows := np.flatnonzero(mask & ~np.isin(samples["subject_key"], inherited_keys))):
                return
            checks = work_directory.read_table(WorkFile.IDENTITY_CHECKS, partition.name)
            columns = {name: table[name] for table in (faces, samples) for name in table.column_names} | {
                "origin": np.where(is_given, "given", "selected"),
                "anchor": np.full(len(samples), not run.job.options.calibration),
                "is_wrong": find_mislabelled(samples["subject_key"], checks, identity_groups)
                | np.asarray(checks["is_outlier"])
                | (checks["subject_similarity"].to_numpy() < MIN_REFERENCE_SIMILARITY),
            }
            references = cast_to_schema(pa.table(columns).take(rows), REFERENCE_SCHEMA)
            embeddings = [store.take_embeddings(*item, partition.blocks, rows) for item in run.dimensions.items()]
            work_directory.write_table(WorkFile.PARTITION_REFERENCES, references, partition.name)
            work_directory.write_matrix(WorkFile.PARTITION_REFERENCES, [np.hstack(embeddings)], partition.name)
        yield partition.name


def _read_inherited_subject_keys(run: CheckedRun) -> np.ndarray:
    """Return the subjects that keep the references of `--calibration`."""
    if not (directory := run.job.options.calibration):
        return np.zeros(0, np.uint64)
    return CalibrationRun(directory).read_references(["subject_key"])["subject_key"].to_numpy()


def build_gallery(run: CheckedRun, partition_names: Iterable[str]) -> GalleryRun:
    """Concatenate the references of `--calibration` and of the partitions."""
    work_directory, names = open_work_directory(run.job), sorted(partition_names)
    inherited = [CalibrationRun(run.job.options.calibration)] if run.job.options.calibration else []
    tables = [calibration.read_references() for calibration in inherited]
    tables += [work_directory.read_table(WorkFile.PARTITION_REFERENCES, name) for name in names]
    if not tables or len((references := pa.concat_tables(tables))["subject_key"].unique()) < 2:
        raise FaceworthError(
            "fewer than two subjects have a usable reference: the others are unreadable or have no face"
        )

    def read_embeddings() -> Iterator[np.ndarray]:
        yield from (calibration.read_reference_embeddings(run.dimensions) for calibration in inherited)
        yield from (work_directory.read_matrix(WorkFile.PARTITION_REFERENCES, run.total_dimension, n) for n in names)

    work_directory.write_matrix(WorkFile.REFERENCES, read_embeddings())
    work_directory.write_table(WorkFile.REFERENCES, references)
    return GalleryRun(run.plan, run.dimensions)
