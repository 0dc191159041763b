"""Checking that the subjects have references, and that the entries of a reference list match the samples."""

import posixpath
import re
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from faceworth import filesystem
from faceworth.filesystem.directories import resolve_unicode_path
from faceworth.filesystem.prefetch import prefetch
from faceworth.planning.sample_summaries import ListedSamples
from faceworth.planning.subject_origin_checks import suggest_tables
from faceworth.readers.layouts import get_layout
from faceworth.readers.reader import SubjectOrigin
from faceworth.readers.reference_list import ReferenceEntry, ReferenceList
from faceworth.readers.registry import get_reader_type
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.storage.write_guard import resolve_links

_WORD_SEPARATORS = re.compile(r"[\s_]+")
_PADDED_INTEGER = re.compile(r"^0*(\d+?)(?:\.0+)?$")  # Its group is the 7 of 007 or 7.0.


def validate_references(job: Job, listed: ListedSamples) -> None:
    """Raise FaceworthError unless at least two subjects have a reference, or a candidate for one."""
    subjects = listed.subjects
    names = subjects["subject"].filter(_find_subjects_with_references(subjects)).drop_null()
    if len(names) == 0:
        raise FaceworthError(_explain_missing_references(job, listed))
    if len(names) == 1:
        raise FaceworthError(
            f"at least two subjects need references, but only {names[0].as_py()!r} has any; "
            f"check --subject and --references{suggest_tables(job, listed)}"
        )


def validate_spellings(subjects: pa.Table) -> None:
    """Raise FaceworthError if a subject has no reference, but one with another spelling of its name has."""
    has_reference = _find_subjects_with_references(subjects)
    if pc.all(has_reference).as_py():
        return
    rows = subjects.append_column("has_reference", has_reference).drop_null().sort_by("subject").to_pylist()
    referenced_names = {}
    for row in rows:
        if row["has_reference"]:
            referenced_names[row["dataset"], _normalize_spelling(row["subject"])] = row["subject"]
    for row in rows:
        if row["has_reference"]:
            continue
        other_name = referenced_names.get((row["dataset"], _normalize_spelling(row["subject"])))
        if other_name:
            raise FaceworthError(
                f"{row['dataset']} has the subjects {other_name!r} and {row['subject']!r}, and only the first has a "
                "reference. If they are one person, spell them alike; if not, give the second a reference"
            )


def count_skipped_entries(job: Job, listed: ListedSamples) -> int:
    """Return the number of entries of the reference list whose subject is not among the samples.

    Raises:
        FaceworthError: If an entry matches no sample although its subject is present, or its file exists in an input.
    """
    entries = ReferenceList(job.reference_list_path).entries
    matched_indices: set[int] = set()
    for summary in listed.partitions:
        matched_indices.update(summary.matched_entries.tolist())
    unmatched_entries = [entry for index, entry in enumerate(entries) if index not in matched_indices]
    if not unmatched_entries:
        return 0

    subjects = listed.subjects
    known_subjects = set(zip(subjects["dataset"].to_pylist(), subjects["subject"].to_pylist(), strict=True))
    subject_patterns = _list_subject_patterns(job)
    listed_datasets = {entry.dataset for entry in entries if entry.dataset}
    find_file = partial(_find_existing_file, job, listed_datasets)
    existing_paths = prefetch(find_file, unmatched_entries, filesystem.get_io_concurrency(job.inputs[0].path))
    for entry, path in zip(unmatched_entries, existing_paths, strict=True):
        location = f"{job.label_options.reference_list}, row {entry.row_label}"
        if path is not None:
            raise FaceworthError(
                f"{location}: {path} exists but matches no sample. "
                "List it by its sample_id, under the dataset name of this run"
            )
        if not known_subjects.isdisjoint(_list_possible_subjects(entry, subject_patterns)):
            raise FaceworthError(f"{location}: {entry.image} is not among its subject's images")
    return len(unmatched_entries)


def _find_subjects_with_references(subjects: pa.Table) -> pa.ChunkedArray:
    return pc.or_(subjects["is_reference"], subjects["is_candidate"])


def _explain_missing_references(job: Job, listed: ListedSamples) -> str:
    """Return the cause and the remedy for samples of which none is a reference or a candidate."""
    options = job.label_options
    if listed.subjects["subject"].null_count == len(listed.subjects):
        if SubjectOrigin.DIRECTORY in get_reader_type(job.inputs[0]).subject_origin:
            cause = "no image is in a subject's directory"
        else:
            cause = "every label is -1, which means no subject"
        return f"{cause}; take the subjects from the names with --subject{suggest_tables(job, listed)}"
    if options.references:
        first_partition = listed.partitions[0].partition
        samples = open_work_directory(job).read_table(WorkFile.SAMPLES, first_partition.name, ["sample_id"])
        example = samples["sample_id"][0].as_py()
        return f"no references: --references {' '.join(options.references)} matches no sample_id, such as {example}"
    if options.reference_list:
        return f"no references: no entry of {options.reference_list} is among the inputs"
    message = "no references: name them with --references, --reference-list or a manifest's role column"
    if job.has_images:
        message += "; without that column they are selected"
    return message


def _normalize_spelling(name: str) -> str:
    """Return `name` without differences in letter case, separators, leading zeros and a trailing `.0`."""
    words = _WORD_SEPARATORS.sub(" ", name.casefold()).strip()
    return _PADDED_INTEGER.sub(r"\1", words)


def _list_subject_patterns(job: Job) -> set[tuple[str, str]]:
    """Return each data set with the regular expression that extracts a subject from one of its ids."""
    patterns = set()
    for source in job.inputs:
        pattern = job.options.subject or get_layout(source.layout).sample_pattern
        patterns.add((source.dataset, pattern))
    return patterns


def _list_possible_subjects(entry: ReferenceEntry, subject_patterns: set[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return each data set and subject that `entry` may refer to."""
    subjects = []
    for dataset, pattern in subject_patterns:
        if entry.dataset not in ("", dataset):
            continue
        for name in _infer_subject_names(entry, pattern):
            subjects.append((dataset, name))
    return subjects


def _infer_subject_names(entry: ReferenceEntry, subject_pattern: str) -> list[str]:
    """Return the entry's subject. If it has none, return what `subject_pattern` and its directory suggest."""
    if entry.subject:
        return [entry.subject]
    names = []
    match = re.search(subject_pattern, entry.image)
    if match and match[1]:
        names.append(match[1])
    directory_name = posixpath.basename(posixpath.dirname(entry.image))
    if directory_name:
        names.append(directory_name)
    return names


def _find_existing_file(job: Job, listed_datasets: set[str], entry: ReferenceEntry) -> str | None:
    """Return the path at which the image of `entry` exists in an input directory, or None.

    A data set that the list names in other rows is not searched.
    """
    list_directory = posixpath.dirname(job.label_options.reference_list or "")
    for source in job.inputs:
        if not get_reader_type(source).is_directory:
            continue
        if source.dataset != entry.dataset and source.dataset in listed_datasets:
            continue
        input_prefix = f"{resolve_links(source.path)}/"
        for base_directory in (source.path, posixpath.dirname(source.path), list_directory):
            path = resolve_links(resolve_unicode_path(posixpath.join(base_directory, entry.image)))
            if path.startswith(input_prefix) and filesystem.is_file(path):
                return path
    return None
