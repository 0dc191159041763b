"""Importing a user's PCollection as the samples of a job."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import AsSingleton
from apache_beam.transforms.window import GlobalWindows

from faceworth.models.specs import resolve_models
from faceworth.models.weights_staging import stage_weights
from faceworth.readers import elements
from faceworth.readers.formats.manifest import describe_manifest
from faceworth.readers.manifests.columns import list_extra_columns
from faceworth.readers.manifests.rows import parse_manifest_batch
from faceworth.readers.reference_list import ReferenceList
from faceworth.readers.samples import add_sample_keys
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.fingerprints import compute_digest
from faceworth.schemas.job import Job, Partition
from faceworth.storage.calibration_run import CalibrationRun
from faceworth.storage.given_embeddings import import_partition
from faceworth.storage.partitions import split_into_partitions
from faceworth.storage.progress import Stage
from faceworth.transforms import metrics
from faceworth.transforms.fan_out import DataclassTransform, MergeFn, TaskFn
from faceworth.transforms.list_images import write_image_partition

_MAX_MEAN_SPLIT_ROWS = 8192  # A task holds one split in memory, and most splits then become one partition.


@dataclass(frozen=True)
class ElementSummary:
    """The number of elements and the union of their columns. `+` merges two."""

    element_count: int = 0
    columns: frozenset[str] = frozenset()

    def __add__(self, other: "ElementSummary") -> "ElementSummary":
        return ElementSummary(self.element_count + other.element_count, self.columns | other.columns)


@dataclass(frozen=True)
class ImportPlan:
    """How the elements are divided into splits and read."""

    job: Job  # With its input described and its models resolved
    columns: list[str]
    key_column: str  # Its hash determines an element's split.
    split_count: int


@dataclass(eq=False)
class ImportElements(DataclassTransform):
    """Dicts or Rows with a manifest's columns -> (the resolved Job, the Partitions).

    The elements are grouped by a hash of their subject and sorted, so the result depends neither on their order nor on
    the runner, and a rerun finds its stored blocks.
    """

    job: Job

    def expand(self, samples: beam.PCollection) -> Any:  # Beam accepts no tuple of PCollections as a hint.
        """Resolve the job from all elements, and then store each split."""
        rows = samples | beam.WindowInto(GlobalWindows()) | "ConvertToDict" >> beam.Map(elements.convert_to_dict)
        plans = (
            rows
            | "Summarize" >> beam.Map(summarize_element)
            | "MergeSummaries" >> beam.CombineGlobally(MergeFn(ElementSummary))
            | "ResolveJob" >> beam.Map(create_import_plan, self.job)
        )
        partitions = (
            rows
            | "AssignSplits" >> beam.Map(assign_split, AsSingleton(plans))
            | beam.GroupByKey()
            | "WritePartitions" >> beam.ParDo(ImportElementsFn(), AsSingleton(plans))
        )
        return plans | "GetJob" >> beam.Map(lambda plan: plan.job).with_output_types(Job), partitions


def summarize_element(row: dict[str, Any]) -> ElementSummary:
    """Return the summary of one element."""
    return ElementSummary(1, frozenset(row))


def create_import_plan(summary: ElementSummary, job: Job) -> ImportPlan:
    """Complete `job` as the header of a manifest would. This may download and stage the default weights."""
    if not summary.element_count:
        raise FaceworthError(f"{elements.SOURCE_NAME} is empty")
    columns = sorted(summary.columns)
    normalized_columns = sorted(elements.validate_columns(columns, job.options))
    (source,) = job.inputs
    job = replace(job, inputs=(describe_manifest(source.dataset, source.path, normalized_columns, job.options),))
    if not (job.models.crop_models and job.has_images):
        job = resolve_models(job, normalized_columns)
        if job.options.runner != "direct":
            job = stage_weights(job)
    if job.calibration_directory:
        CalibrationRun(job.calibration_directory).validate_job(job)
    # A power of two, so that a growing input rarely moves samples to other splits
    exponent = math.ceil(math.log2(summary.element_count / _MAX_MEAN_SPLIT_ROWS))
    split_count = 2 ** max(exponent, 0)
    key_column = elements.find_key_columns(columns, job.options)[0]
    return ImportPlan(job, columns, key_column, split_count)


def assign_split(row: dict[str, Any], plan: ImportPlan) -> tuple[int, dict[str, Any]]:
    """Return `row`, keyed by the index of its split."""
    key = str(row.get(plan.key_column))
    key_hash = compute_digest(ascii(key).encode())
    return key_hash % plan.split_count, row


class ImportElementsFn(TaskFn):
    """(split index, its elements) -> its Partitions, once the samples and any given embeddings are stored."""

    stage = Stage.LISTING

    def process(self, split: tuple[int, Iterable[dict[str, Any]]], plan: ImportPlan) -> Iterator[Partition]:
        """Store one split's samples, and yield its partitions."""
        split_index, rows = split
        job = plan.job
        (source,) = job.inputs
        with metrics.measure_latency(self.stage):
            reference_list = self.load_shared(lambda: ReferenceList(job.reference_list_path))
            batch = elements.create_batch(rows, plan.columns, job.options)
            table = parse_manifest_batch(batch, job, source.path, list_extra_columns(batch.table))
            table = add_sample_keys(table, source, job.options, reference_list)
            change_token = "" if job.has_images else _hash_table(table)
            for name, samples in split_into_partitions(split_index, [table]):
                if job.has_images:
                    yield write_image_partition(job, name, samples)
                else:
                    yield import_partition(job, name, samples, elements.SOURCE_NAME, change_token)
                self.report_progress(job, len(samples))


def _hash_table(table: pa.Table) -> str:
    digest = hashlib.sha256()
    for batch in table.to_batches():
        digest.update(batch.serialize())
    return digest.hexdigest()
