"""The planning stage."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow.compute as pc
from apache_beam.pvalue import AsList, PBegin

from faceworth.inference.model_checks import describe_comparators
from faceworth.inference.planning import create_plan
from faceworth.readers.alignment import validate_alignment
from faceworth.readers.conventions import validate_conventions
from faceworth.readers.inputs import split_inputs
from faceworth.readers.validation import validate_samples
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job, Partition
from faceworth.schemas.stages import Plan
from faceworth.storage.given_embeddings import delete_unpublished_blocks
from faceworth.storage.labels import read_run
from faceworth.storage.publishing import delete_temporary_files
from faceworth.storage.removal_check import validate_removals
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms import metrics
from faceworth.transforms.fan_out import DataclassTransform
from faceworth.transforms.import_elements import ImportElements
from faceworth.transforms.import_embeddings import ImportEmbeddings
from faceworth.transforms.list_images import ListImages


@dataclass(eq=False)
class PlanRun(DataclassTransform):
    """List and validate a job's samples, and determine which must be embedded.

    Input: the pipeline, or for a job from `open_job(None, ...)` a bounded PCollection of dicts or Rows.
    Output: one Plan, or none if the output directory is already up to date.

    Args:
        job: The job from `open_job`.

    Raises:
        FaceworthError: When the graph is built, if the input does not suit `job`. On a worker, if the samples are
            invalid.
    """

    job: Job

    def expand(self, source: Any) -> beam.PCollection[Plan]:  # Beam accepts no union of PBegin and PCollection.
        _validate_source(source, self.job)
        if self.job.reads_pcollection:
            jobs, partitions = source | ImportElements(self.job)
        else:
            jobs = (
                source | beam.Impulse() | "CreateJob" >> beam.Map(lambda _, job: job, self.job).with_output_types(Job)
            )
            splits = jobs | "SplitInputs" >> beam.FlatMap(split_inputs)
            partitions = splits | (ListImages(self.job) if self.job.has_images else ImportEmbeddings(self.job))
        plans = jobs | "IndexSubjectsAndPlan" >> beam.ParDo(CreatePlanFn(), AsList(partitions))
        _ = (
            plans
            | "KeepUpToDate" >> beam.Filter(lambda plan: plan.is_up_to_date)
            | "DeleteTemporaryFiles" >> beam.Map(discard_plan)
        )
        return plans | "KeepOutdated" >> beam.Filter(lambda plan: not plan.is_up_to_date)


class CreatePlanFn(beam.DoFn):
    """Job -> its Plan, once the samples are validated and the table of subjects is written."""

    def process(self, job: Job, partitions: Iterable[Partition]) -> Iterator[Plan]:
        partitions = sorted(partitions, key=lambda partition: partition.name)
        try:
            yield validate_and_plan(job, partitions)
        except FaceworthError:
            if not job.has_images:
                delete_unpublished_blocks(job, partitions)
            raise


def validate_and_plan(job: Job, partitions: Sequence[Partition]) -> Plan:
    """Run every check that precedes inference. Only the work directory is written to."""
    summary, work_directory = validate_samples(job, partitions), open_work_directory(job)
    work_directory.write_table(WorkFile.SUBJECTS, summary.subjects)

    def read_present_keys() -> Iterator[np.ndarray]:
        for partition in partitions:
            samples = work_directory.read_table(WorkFile.SAMPLES, partition.name, ["key", "change_token"])
            is_missing = pc.match_substring_regex(samples["change_token"], "^(0:|$)").fill_null(False)
            yield samples["key"].filter(pc.invert(is_missing)).to_numpy()

    plan = create_plan(job, partitions, summary.counts, summary.extra_schema, summary.digest)
    if plan.is_up_to_date:
        return plan
    allowance, notes = validate_removals(job, read_present_keys()), summary.counts.notes
    if job.has_images:
        notes += (*validate_alignment(job, partitions), *describe_comparators(job))
    if plan.pending_blocks:
        validate_conventions(job, partitions)
    return replace(plan, counts=replace(summary.counts, notes=notes), removal_allowance=allowance)


def discard_plan(plan: Plan) -> None:
    """End a job whose result is already published."""
    run = read_run(plan.job.output_directory)
    metrics.count_statuses(run.counts["status"])
    metrics.count_embeddings(embedded_count=0, cache_hit_count=plan.counts.image_count * plan.job.has_images)
    delete_temporary_files(plan.job, run)


def _validate_source(source: PBegin | beam.PCollection, job: Job) -> None:
    is_pcollection = isinstance(source, beam.PCollection)
    if is_pcollection and not job.reads_pcollection:
        raise FaceworthError("this job lists its own inputs; to label a PCollection, use open_job(None, ...)")
    if job.reads_pcollection and not is_pcollection:
        raise FaceworthError("a job from open_job(None, ...) must be applied to a PCollection of samples")
    if is_pcollection and not source.is_bounded:
        raise FaceworthError("labelling is a batch job, so the PCollection of samples must be bounded")
