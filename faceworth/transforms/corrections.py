"""Applying `--corrections` to the listed samples."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import AsList

from faceworth.planning.corrections.application import apply_corrections
from faceworth.planning.corrections.candidates import CandidateWriter
from faceworth.planning.corrections.resolution import resolve_corrections
from faceworth.readers.corrections import read_correction_rows
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job, Partition
from faceworth.storage.given_embeddings import delete_unpublished_blocks
from faceworth.storage.progress import Stage
from faceworth.transforms.fan_out import DataclassTransform, DistributeTasks, TaskFn


@dataclass(frozen=True)
class CorrectionTask:
    """A partition whose corrections are resolved, with its index among all partitions."""

    job: Job
    partition_index: int
    partition: Partition


@dataclass(eq=False)
class CorrectSamples(DataclassTransform):
    """(the resolved Job, its Partitions) -> the same Partitions, once their samples are corrected.

    Args:
        job: A job with a `corrections_path`.
    """

    job: Job

    def expand(self, inputs: Any) -> beam.PCollection[Partition]:  # Beam accepts no tuple of PCollections as a hint.
        """Find the candidates in parallel, resolve the rows in one task, and apply them in parallel."""
        jobs, partitions = inputs
        searched_partitions = partitions | "FindCandidates" >> beam.ParDo(FindCandidatesFn(self.job))
        return (
            jobs
            | "ResolveRows" >> beam.FlatMap(create_correction_tasks, AsList(searched_partitions))
            | DistributeTasks()
            | "ApplyCorrections" >> beam.Map(run_correction_task)
        )


class FindCandidatesFn(TaskFn):
    """Partition -> the same Partition, once its candidates are written. A process reads the table once."""

    stage = Stage.LISTING

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def process(self, partition: Partition) -> Iterator[Partition]:
        """Write the candidates of `partition`."""
        writer = self.load_shared(lambda: CandidateWriter(self._job, _read_rows(self._job)))
        writer.write_candidates(partition)
        yield partition


def create_correction_tasks(job: Job, partitions: Iterable[Partition]) -> Iterator[CorrectionTask]:
    """Resolve the rows of the table, and yield a task for each partition. Raises FaceworthError for an invalid row."""
    sorted_partitions = sorted(partitions, key=lambda partition: partition.name)
    if not sorted_partitions:  # The validation of the samples reports that.
        return
    try:
        resolve_corrections(job, _read_rows(job), sorted_partitions)
    except FaceworthError:
        if not job.has_images:
            delete_unpublished_blocks(job, sorted_partitions)
        raise
    for partition_index, partition in enumerate(sorted_partitions):
        yield CorrectionTask(job, partition_index, partition)


def run_correction_task(task: CorrectionTask) -> Partition:
    """Correct the samples of the task's partition, and return that partition."""
    apply_corrections(task.job, task.partition_index, task.partition)
    return task.partition


def _read_rows(job: Job) -> pa.Table:
    assert job.corrections_path is not None
    return read_correction_rows(job.corrections_path)
