"""Validating all listed samples together, before any inference."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.planning.subject_checks import validate_directory_subjects, validate_spellings
from faceworth.readers.directory_digests import compute_directory_digest, has_only_directories
from faceworth.readers.inputs import count_unread_files, list_shards
from faceworth.readers.manifest import describe_columns
from faceworth.readers.reference_list import ReferenceList
from faceworth.readers.sample_summaries import ListedSamples
from faceworth.readers.subject_sources import suggest_tables, validate_directory_names, validate_subject_columns
from faceworth.schemas.columns import (
    append_extra_fields,
    create_labels_schema,
    find_slice_columns,
    unify_extra_fields,
)
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.fingerprints import compute_fingerprint
from faceworth.schemas.job import Job
from faceworth.schemas.stages import InputCounts
from faceworth.storage.calibration_run import CalibrationRun
from faceworth.storage.work_directory import WorkFile, open_work_directory

_STORED_SUBJECT_COLUMNS = ["subject_key", "dataset", "subject", "image_count", "first_partition", "last_partition"]
_IMAGES_PER_SELECTED_REFERENCE = 3  # As in the selection, which leaves most of a subject's images as probes


@dataclass(frozen=True)
class SampleSummary:
    counts: InputCounts
    subjects: pa.Table  # _STORED_SUBJECT_COLUMNS, sorted by key
    extra_schema: pa.Schema
    digest: str  # Changes with any sample's row, and with the counts of skipped files


def validate_samples(job: Job, listed: ListedSamples) -> SampleSummary:
    """Check the ids, subjects and references of the samples, and summarise them.

    Raises:
        FaceworthError: If there are no samples, an id is duplicated, or fewer than two subjects can have a reference.
    """
    skip_notes = _describe_skipped_files(job, listed)
    if not listed.partitions:
        raise FaceworthError("; ".join(["the inputs contain no images; check --layout", *skip_notes]))
    if listed.duplicate_samples:
        dataset, sample_id = listed.duplicate_samples[0]
        raise FaceworthError(f"duplicate sample_id: {sample_id} occurs more than once in {dataset}")
    subjects = listed.subjects
    matched_entries = {index for summary in listed.partitions for index in summary.matched_entries.tolist()}
    skipped_entry_count = ReferenceList(job.reference_list_path).count_skipped_entries(job, matched_entries, subjects)
    if job.has_labels:
        _validate_subjects(job, listed)
    extra_schema = unify_extra_fields(field for summary in listed.partitions for field in summary.extra_fields)
    if job.has_labels:
        _validate_slices(job, extra_schema)
    counts = InputCounts(
        image_count=sum(summary.partition.row_count for summary in listed.partitions),
        subject_count=len(subjects) - subjects["subject"].null_count,
        expected_reference_count=_count_expected_references(job, listed) if job.has_labels else 0,
        skipped_reference_count=skipped_entry_count,
        notes=(*_describe_samples(job, listed), *skip_notes),
    )
    if has_only_directories(job):
        file_hash_sum = sum(summary.file_hash_sum for summary in listed.partitions)
        digest = compute_directory_digest(job, file_hash_sum, listed.skipped)
    else:
        digest = compute_fingerprint([summary.digest for summary in listed.partitions], skip_notes)
    return SampleSummary(counts, subjects.select(_STORED_SUBJECT_COLUMNS), extra_schema, digest)


def _describe_samples(job: Job, listed: ListedSamples) -> list[str]:
    examples: dict[str, str] = {}
    subjectless_counts: Counter[str] = Counter()
    if job.has_labels:
        for summary in listed.partitions:
            examples[summary.dataset] = examples.get(summary.dataset) or summary.examples
            subjectless_counts[summary.dataset] += summary.subjectless_count
    notes = [f"{dataset}: subjects such as {text}" for dataset, text in examples.items() if text]
    for source in job.inputs:
        if source.kind in ("manifest", "embeddings") and not job.reads_pcollection:
            notes += [f"{source.dataset}: {note}" for note in describe_columns(list_shards(source)[0], job.options)]
        if subjectless_counts[source.dataset]:
            cause = "are in no subdirectory" if source.kind in ("folder", "zip") else "have the label -1 or none"
            count = subjectless_counts[source.dataset]
            notes.append(f"{source.dataset}: {count:,} images {cause}, so they have no subject")
    return list(dict.fromkeys(notes))  # The shards of a data set have the same notes.


def _describe_skipped_files(job: Job, listed: ListedSamples) -> list[str]:
    notes = []
    unread_files = count_unread_files(job)
    for dataset in dict.fromkeys(source.dataset for source in job.inputs):
        skipped = listed.skipped[dataset] + unread_files[dataset]
        notes += [f"{dataset}: {note}" for note in skipped.format_notes()]
    return notes


def _count_expected_references(job: Job, listed: ListedSamples) -> int:
    subjects = listed.subjects
    is_selecting = pc.and_not(subjects["is_candidate"], subjects["is_reference"])
    image_counts = subjects["image_count"].filter(is_selecting).to_numpy()
    selected_counts = np.clip(
        image_counts // _IMAGES_PER_SELECTED_REFERENCE, 1, job.label_options.references_per_subject
    )
    return int(selected_counts.sum()) + sum(summary.reference_count for summary in listed.partitions)


def _validate_slices(job: Job, extra_schema: pa.Schema) -> None:
    on_top_names = [spec.name for spec in job.on_top]
    labels_schema = create_labels_schema(job.comparator_names, on_top_names, job.label_options.augment > 0)
    find_slice_columns(job.label_options.slices, append_extra_fields(labels_schema, extra_schema).names)


def _validate_subjects(job: Job, listed: ListedSamples) -> None:
    validate_directory_names(job, listed)
    validate_subject_columns(job, listed)
    validate_directory_subjects(job, listed.subjects)
    if job.calibration_directory:
        CalibrationRun(job.calibration_directory).validate_subjects(job, listed.subjects)
    else:
        _validate_references(job, listed)
        validate_spellings(listed.subjects)


def _validate_references(job: Job, listed: ListedSamples) -> None:
    options = job.label_options
    subjects = listed.subjects
    has_reference = pc.or_(subjects["is_reference"], subjects["is_candidate"])
    names = subjects["subject"].filter(has_reference).drop_null()
    if len(names) == 1:
        raise FaceworthError(
            f"at least two subjects need references, but only {names[0].as_py()!r} has any; "
            f"check --subject and --references{suggest_tables(job, listed)}"
        )
    if len(names):
        return
    if subjects["subject"].null_count == len(subjects):
        is_directory = job.inputs[0].kind in ("folder", "zip", "webdataset")
        cause = "no image is in a subject's directory" if is_directory else "every label is -1, which means no subject"
        raise FaceworthError(f"{cause}; take the subjects from the names with --subject{suggest_tables(job, listed)}")
    if options.references:
        first_partition = listed.partitions[0].partition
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
