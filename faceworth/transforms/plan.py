"""The planning stage."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow.compute as pc
from apache_beam.pvalue import AsList, PBegin

from faceworth.models.specs import describe_models
from faceworth.planning.alignment_checks import validate_alignment
from faceworth.planning.convention_checks import validate_conventions
from faceworth.planning.corrections.notes import describe_corrections
from faceworth.planning.plan import create_plan
from faceworth.planning.removal_checks import estimate_allowance, validate_removals
from faceworth.planning.sample_summaries import KeyRangeSummary, ListedSamples, PartitionSummary, collect_summaries
from faceworth.planning.usability_checks import validate_usable_samples
from faceworth.planning.validation import validate_samples
from faceworth.readers.inputs import split_inputs
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job
from faceworth.schemas.skipped_files import SkippedFiles
from faceworth.schemas.stages import Plan
from faceworth.storage.given_embeddings import delete_unpublished_blocks
from faceworth.storage.labels import read_run
from faceworth.storage.publishing import delete_temporary_files
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms import metrics
from faceworth.transforms.corrections import CorrectSamples
from faceworth.transforms.fan_out import DataclassTransform
from faceworth.transforms.import_elements import ImportElements
from faceworth.transforms.import_embeddings import ImportEmbeddings
from faceworth.transforms.list_images import ListImages
from faceworth.transforms.summarize_samples import SummarizeSamples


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
        """List or import the samples, summarise them, and create the plan."""
        _validate_source(source, self.job)
        skipped_files: AsList | list = []
        if self.job.reads_pcollection:
            jobs, partitions = source | ImportElements(self.job)
        else:
            jobs = (
                source | beam.Impulse() | "CreateJob" >> beam.Map(lambda _, job: job, self.job).with_output_types(Job)
            )
            splits = jobs | "SplitInputs" >> beam.FlatMap(split_inputs)
            if self.job.has_images:
                partitions, skipped = splits | ListImages(self.job)
                skipped_files = AsList(skipped)
            else:
                partitions = splits | ImportEmbeddings(self.job)
        if self.job.corrections_path:
            partitions = (jobs, partitions) | CorrectSamples(self.job)
        summaries, key_ranges = partitions | SummarizeSamples(self.job)
        create_plans = beam.ParDo(CreatePlanFn(), AsList(summaries), AsList(key_ranges), skipped_files)
        plans = jobs | "IndexSubjectsAndPlan" >> create_plans
        _ = (
            plans
            | "KeepUpToDate" >> beam.Filter(lambda plan: plan.is_up_to_date)
            | "DeleteTemporaryFiles" >> beam.Map(discard_plan)
        )
        return plans | "KeepOutdated" >> beam.Filter(lambda plan: not plan.is_up_to_date)


class CreatePlanFn(beam.DoFn):
    """Job -> its Plan, once the samples are validated and the table of subjects is written."""

    def process(
        self,
        job: Job,
        summaries: Iterable[PartitionSummary],
        key_ranges: Iterable[KeyRangeSummary],
        skipped_files: Iterable[tuple[str, SkippedFiles]],
    ) -> Iterator[Plan]:
        """Yield the plan. If the samples are invalid, delete the embeddings that were imported for them."""
        listed = collect_summaries(job, summaries, key_ranges, skipped_files)
        try:
            yield validate_and_plan(job, listed)
        except FaceworthError:
            if not job.has_images:
                delete_unpublished_blocks(job, [summary.partition for summary in listed.partitions])
            raise


def validate_and_plan(job: Job, listed: ListedSamples) -> Plan:
    """Run every check that precedes inference. Only the work directory is written to."""
    partitions = [summary.partition for summary in listed.partitions]
    summary = validate_samples(job, listed)
    work_directory = open_work_directory(job)
    work_directory.write_table(WorkFile.SUBJECTS, summary.subjects)

    def read_present_keys() -> Iterator[np.ndarray]:
        for partition in partitions:
            samples = work_directory.read_table(WorkFile.SAMPLES, partition.name, ["key", "change_token"])
            is_missing = pc.match_substring_regex(samples["change_token"], "^(0:|$)").fill_null(False)
            yield samples["key"].filter(pc.invert(is_missing)).to_numpy()

    plan = create_plan(job, partitions, summary.counts, summary.extra_schema, summary.digest)
    if plan.is_up_to_date:
        return plan
    allowance = estimate_allowance(job, partitions)
    if allowance is None:
        allowance = validate_removals(job, read_present_keys())
    notes = (*summary.counts.notes, *describe_corrections(job), *validate_usable_samples(job, listed))
    if job.has_images:
        notes += (*validate_alignment(job, partitions), *describe_models(job))
    if plan.pending_blocks:
        validate_conventions(job, partitions)
    return replace(plan, counts=replace(summary.counts, notes=notes), removal_allowance=allowance)


def discard_plan(plan: Plan) -> None:
    """End a job whose result is already published."""
    run = read_run(plan.job.output_directory)
    metrics.count_statuses(run.counts["status"])
    metrics.count_embeddings(embedded_count=0, cache_hit_count=plan.counts.image_count if plan.job.has_images else 0)
    delete_temporary_files(plan.job, run)


def _validate_source(source: PBegin | beam.PCollection, job: Job) -> None:
    is_pcollection = isinstance(source, beam.PCollection)
    if is_pcollection and not job.reads_pcollection:
        raise FaceworthError("this job lists its own inputs; to label a PCollection, use open_job(None, ...)")
    if job.reads_pcollection and not is_pcollection:
        raise FaceworthError("a job from open_job(None, ...) must be applied to a PCollection of samples")
    if is_pcollection and not source.is_bounded:
        raise FaceworthError("labelling is a batch job, so the PCollection of samples must be bounded")
