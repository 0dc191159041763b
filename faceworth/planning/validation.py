"""Validating all listed samples together, before any inference."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.planning.input_notes import describe_inputs, describe_skipped_files
from faceworth.planning.reference_checks import count_skipped_entries, validate_references, validate_spellings
from faceworth.planning.sample_summaries import ListedSamples
from faceworth.planning.subject_checks import validate_directory_subjects
from faceworth.planning.subject_origin_checks import validate_directory_names, validate_subject_columns
from faceworth.readers.directory_digests import compute_directory_digest, has_only_directories
from faceworth.schemas.columns import append_extra_fields, create_labels_schema, find_slice_columns, unify_extra_fields
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.fingerprints import compute_fingerprint
from faceworth.schemas.job import Job
from faceworth.schemas.stages import InputCounts
from faceworth.storage.calibration_run import CalibrationRun

_STORED_SUBJECT_COLUMNS = ["subject_key", "dataset", "subject", "image_count", "first_partition", "last_partition"]
_IMAGES_PER_SELECTED_REFERENCE = 3  # As in the selection, which leaves most of a subject's images as probes


@dataclass(frozen=True)
class SampleSummary:
    """What the plan needs to know about the validated samples."""

    counts: InputCounts
    subjects: pa.Table  # _STORED_SUBJECT_COLUMNS, sorted by key
    extra_schema: pa.Schema
    digest: str  # Changes with any sample's row, and with the counts of skipped files


def validate_samples(job: Job, listed: ListedSamples) -> SampleSummary:
    """Check the ids, subjects and references of the samples, and summarise them.

    Raises:
        FaceworthError: If there are no samples, an id is duplicated, or fewer than two subjects can have a reference.
    """
    skip_notes = describe_skipped_files(job, listed)
    if not listed.partitions:
        raise FaceworthError("; ".join(["the inputs contain no images; check --layout", *skip_notes]))
    if listed.duplicate_samples:
        dataset, sample_id = listed.duplicate_samples[0]
        raise FaceworthError(f"duplicate sample_id: {sample_id} occurs more than once in {dataset}")
    skipped_entry_count = count_skipped_entries(job, listed)
    extra_schema = unify_extra_fields(field for summary in listed.partitions for field in summary.extra_fields)
    expected_reference_count = 0
    if job.has_labels:
        _validate_subjects(job, listed)
        _validate_slices(job, extra_schema)
        expected_reference_count = _count_expected_references(job, listed)
    counts = InputCounts(
        image_count=listed.image_count,
        subject_count=pc.count(listed.subjects["subject"]).as_py(),
        expected_reference_count=expected_reference_count,
        skipped_reference_count=skipped_entry_count,
        notes=(*describe_inputs(job, listed), *skip_notes),
    )
    subjects = listed.subjects.select(_STORED_SUBJECT_COLUMNS)
    return SampleSummary(counts, subjects, extra_schema, _compute_samples_digest(job, listed, skip_notes))


def _validate_subjects(job: Job, listed: ListedSamples) -> None:
    validate_directory_names(job, listed)
    validate_subject_columns(job, listed)
    validate_directory_subjects(job, listed.subjects)
    if job.calibration_directory:
        CalibrationRun(job.calibration_directory).validate_subjects(job, listed.subjects)
    else:
        validate_references(job, listed)
        validate_spellings(listed.subjects)


def _validate_slices(job: Job, extra_schema: pa.Schema) -> None:
    """Raise FaceworthError if `--slice` names a column that the labels will not have."""
    options = job.label_options
    on_top_names = [spec.name for spec in job.on_top]
    labels_schema = create_labels_schema(job.comparator_names, on_top_names, has_variants=options.augment > 0)
    column_names = append_extra_fields(labels_schema, extra_schema).names
    find_slice_columns(options.slices, column_names)


def _count_expected_references(job: Job, listed: ListedSamples) -> int:
    """Return the number of named references, plus an estimate of the number that will be selected."""
    subjects = listed.subjects
    needs_selection = pc.and_not(subjects["is_candidate"], subjects["is_reference"])
    image_counts = subjects["image_count"].filter(needs_selection).to_numpy()
    max_count = job.label_options.references_per_subject
    selected_counts = np.clip(image_counts // _IMAGES_PER_SELECTED_REFERENCE, 1, max_count)
    named_count = sum(summary.reference_count for summary in listed.partitions)
    return named_count + int(selected_counts.sum())


def _compute_samples_digest(job: Job, listed: ListedSamples, skip_notes: list[str]) -> str:
    if has_only_directories(job):  # A rerun can then compute the same digest without a listing.
        file_hash_sum = sum(summary.file_hash_sum for summary in listed.partitions)
        return compute_directory_digest(job, file_hash_sum, listed.skipped)
    partition_digests = [summary.digest for summary in listed.partitions]
    return compute_fingerprint(partition_digests, skip_notes)
