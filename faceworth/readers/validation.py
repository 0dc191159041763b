"""Validating all listed samples together, before any inference."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from faceworth.readers.inputs import list_shards
from faceworth.readers.manifest import describe_columns
from faceworth.readers.reference_list import ReferenceList
from faceworth.readers.subject_checks import validate_directory_subjects, validate_spellings
from faceworth.schemas.columns import EXTRA_PREFIX, find_slice_columns, unify_extra_fields
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job, Partition
from faceworth.schemas.stages import InputCounts
from faceworth.storage import filesystem
from faceworth.storage.calibration_run import CalibrationRun
from faceworth.storage.prefetch import prefetch
from faceworth.storage.work_directory import WorkFile, open_work_directory

_SUBJECT_COLUMNS = ["subject_key", "dataset", "subject"]
_MAX_UNMERGED_TABLES = 32
_EXAMPLE_COUNT = 3


@dataclass(frozen=True)
class SampleSummary:
    counts: InputCounts
    subjects: pa.Table  # subject_key, dataset and subject, sorted by key
    extra_schema: pa.Schema
    digest: str  # Of all samples' rows


def validate_samples(job: Job, partitions: Sequence[Partition]) -> SampleSummary:
    """Read the samples of `partitions` once, keeping 16 bytes for each, and summarise them.

    Raises:
        FaceworthError: If there are no samples, an id is duplicated, or fewer than two subjects can have a reference.
    """
    if not partitions:
        raise FaceworthError("the inputs contain no images; check --layout")
    keys, matched_entries, extra_fields, digest, given_reference_count = [], set(), [], hashlib.sha256(), 0
    subject_tables: list[pa.Table] = []
    examples: dict[str, str] = {}
    subjectless_count = 0
    paths = (open_work_directory(job).get_table_path(WorkFile.SAMPLES, partition.name) for partition in partitions)
    for data in prefetch(filesystem.read_bytes, paths, filesystem.get_io_concurrency(job.work_directory)):
        digest.update(data)
        samples = pq.ParquetFile(pa.BufferReader(data)).read()
        keys.append(samples["key"].to_numpy().copy())
        matched_entries.update(pc.unique(samples["reference_list_index"]).to_pylist())
        given_reference_count += pc.sum(samples["is_reference"]).as_py()
        extra_fields += [field for field in samples.schema if field.name.startswith(EXTRA_PREFIX)]
        dataset = samples["dataset"][0].as_py()
        examples[dataset] = examples.get(dataset) or _format_examples(samples)
        subjectless_count += pc.sum(pc.and_(samples["subject"].is_null(), samples["error"].is_null())).as_py()
        subject_tables.append(_group_by_subject(samples.append_column("image_count", pa.repeat(1, len(samples)))))
        if len(subject_tables) > _MAX_UNMERGED_TABLES:
            subject_tables = [_group_by_subject(pa.concat_tables(subject_tables))]
    subjects = _group_by_subject(pa.concat_tables(subject_tables)).sort_by("subject_key")

    _validate_unique_keys(job, partitions, keys)
    skipped_count = ReferenceList(job.reference_list_path).count_skipped_entries(job, matched_entries, subjects)
    if has_subjects := job.options.command == "label":
        _validate_subjects(job, partitions[0], subjects)
    extra_schema = unify_extra_fields(extra_fields)
    find_slice_columns(job.options.slices, [name.removeprefix(EXTRA_PREFIX) for name in extra_schema.names])
    notes = [f"{dataset}: subjects such as {text}" for dataset, text in examples.items() if text and has_subjects]
    for source in job.inputs:
        if source.kind in ("manifest", "embeddings") and not job.reads_pcollection:
            notes += [f"{source.dataset}: {note}" for note in describe_columns(list_shards(source)[0], job.options)]
    notes += [f"{subjectless_count:,} images are in no subdirectory, so they have no subject"] * bool(
        subjectless_count and has_subjects
    )
    reference_counts = np.clip(subjects["image_count"].to_numpy() // 3, 1, job.options.references_per_subject)
    selected_count = int(
        reference_counts[np.asarray(pc.and_not(subjects["is_candidate"], subjects["is_reference"]))].sum()
    )
    counts = InputCounts(
        image_count=sum(partition.row_count for partition in partitions),
        subject_count=len(subjects) - subjects["subject"].null_count,
        expected_reference_count=given_reference_count + selected_count,
        skipped_reference_count=skipped_count,
        notes=tuple(notes),
    )
    return SampleSummary(counts, subjects.select(_SUBJECT_COLUMNS), extra_schema, digest.hexdigest())


def _format_examples(samples: pa.Table) -> str:
    """Return the first subjects, each with one of its images."""
    firsts = samples.group_by("subject", use_threads=False).aggregate([("sample_id", "first")]).drop_null()
    return ", ".join("{subject!r} ({sample_id_first})".format(**row) for row in firsts[:_EXAMPLE_COUNT].to_pylist())


def _group_by_subject(samples: pa.Table) -> pa.Table:
    functions = {"is_reference": "any", "is_candidate": "any", "image_count": "sum"}
    groups = samples.group_by(_SUBJECT_COLUMNS, use_threads=False).aggregate(list(functions.items()))
    return groups.rename_columns({f"{name}_{function}": name for name, function in functions.items()})


def _validate_unique_keys(job: Job, partitions: Sequence[Partition], keys_by_partition: list[np.ndarray]) -> None:
    sorted_keys = np.concatenate(keys_by_partition)
    sorted_keys.sort()
    for duplicate_key in sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]][:1]:
        index = next(index for index, keys in enumerate(keys_by_partition) if duplicate_key in keys)
        samples = open_work_directory(job).read_table(WorkFile.SAMPLES, partitions[index].name)
        row = samples.filter(keys_by_partition[index] == duplicate_key).to_pylist()[0]
        raise FaceworthError(f"duplicate sample_id: {row['sample_id']} occurs more than once in {row['dataset']}")


def _validate_subjects(job: Job, first_partition: Partition, subjects: pa.Table) -> None:
    validate_directory_subjects(job, subjects)
    if job.options.calibration:
        CalibrationRun(job.options.calibration).validate_subjects(job, subjects)
    else:
        _validate_references(job, first_partition, subjects)
        validate_spellings(subjects)


def _validate_references(job: Job, first_partition: Partition, subjects: pa.Table) -> None:
    options = job.options
    has_reference = pc.or_(subjects["is_reference"], subjects["is_candidate"])
    names = subjects["subject"].filter(has_reference).drop_null()
    if len(names) == 1:
        raise FaceworthError(
            f"at least two subjects need references, but only {names[0].as_py()!r} has any; "
            "check --subject and --references"
        )
    if len(names):
        return
    if subjects["subject"].null_count == len(subjects):
        raise FaceworthError("no image is in a subject's directory; take the subjects from the names with --subject")
    if options.references:
        example = open_work_directory(job).read_table(WorkFile.SAMPLES, first_partition.name)["sample_id"][0]
        raise FaceworthError(
            f"no references: --references {' '.join(options.references)} matches no sample_id, such as {example}"
        )
    if options.reference_list:
        raise FaceworthError(f"no references: no entry of {options.reference_list} is among the inputs")
    hint = "; without that column they are selected" if job.has_images else ""
    raise FaceworthError(
        f"no references: name them with --references, --reference-list or a manifest's role column{hint}"
    )
