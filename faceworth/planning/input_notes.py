"""The notes that tell the user how the inputs were interpreted."""

from collections import Counter

from faceworth.planning.sample_summaries import ListedSamples
from faceworth.readers.inputs import count_unread_files
from faceworth.readers.reader import SubjectOrigin
from faceworth.readers.registry import create_reader
from faceworth.schemas.job import Job


def describe_inputs(job: Job, listed: ListedSamples) -> list[str]:
    """Return notes with example subjects, the meaning of a manifest's columns, and the images without a subject."""
    notes = []
    subjectless_counts: Counter[str] = Counter()
    if job.has_labels:
        notes.extend(_describe_example_subjects(listed))
        for summary in listed.partitions:
            subjectless_counts[summary.dataset] += summary.subjectless_count
    for source in job.inputs:
        reader = create_reader(source, job.options)
        if not job.reads_pcollection:
            notes.extend(f"{source.dataset}: {note}" for note in reader.describe_columns())
        subjectless_count = subjectless_counts[source.dataset]
        if subjectless_count > 0:
            has_directory_subjects = reader.subject_origin == SubjectOrigin.DIRECTORY
            cause = "are in no subdirectory" if has_directory_subjects else "have the label -1 or none"
            notes.append(f"{source.dataset}: {subjectless_count:,} images {cause}, so they have no subject")
    return list(dict.fromkeys(notes))  # The shards of a data set have the same notes.


def describe_skipped_files(job: Job, listed: ListedSamples) -> list[str]:
    """Return a note for each data set and each reason for which files became no sample."""
    unread_files = count_unread_files(job)
    datasets = dict.fromkeys(source.dataset for source in job.inputs)
    notes: list[str] = []
    for dataset in datasets:
        skipped = listed.skipped[dataset] + unread_files[dataset]
        notes.extend(f"{dataset}: {note}" for note in skipped.format_notes())
    return notes


def _describe_example_subjects(listed: ListedSamples) -> list[str]:
    """Return a note for each data set, from its first partition that has subjects."""
    examples_by_dataset: dict[str, str] = {}
    for summary in listed.partitions:
        if not examples_by_dataset.get(summary.dataset):
            examples_by_dataset[summary.dataset] = summary.examples
    return [f"{dataset}: subjects such as {text}" for dataset, text in examples_by_dataset.items() if text]
