"""Failing before inference if the listing already shows that too few samples can be labelled."""

import glob
import posixpath

import numpy as np

from faceworth.models.specs import validate_on_top_dimension
from faceworth.readers.sample_summaries import MISSING_FILE, ListedSamples, PartitionSummary
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job
from faceworth.storage.embedding_store import create_dimension_error
from faceworth.storage.labels import read_run

# Where a list's files may be, relative to its directory. CelebA has Anno/<list> and Img/img_align_celeba/<file>.
_NEARBY_DIRECTORIES = ("*", "..", "../*", "../*/*")
_MAX_NEARBY_SIBLINGS = 64  # A directory with more entries is not that of one data set, and is slow to search.


def exceeds_failure_limit(job: Job, failure_count: int, image_count: int) -> bool:
    """Return whether too many images are unusable to publish the run. `score` allows more: many photos have no face."""
    return failure_count == image_count or (2 * failure_count > image_count and job.has_labels)


def validate_usable_samples(job: Job, listed: ListedSamples) -> list[str]:
    """Return a note on the unusable samples, if there are any.

    Raises:
        FaceworthError: If most samples are unusable, if given embeddings are empty or differ in length, or if the
            usable samples leave nothing to compare.
    """
    notes = []
    unusable_count = sum(summary.unusable.count for summary in listed.partitions)
    image_count = sum(summary.partition.row_count for summary in listed.partitions)
    if unusable_count:
        worst = max(listed.partitions, key=lambda summary: summary.unusable.count)
        state = "are unreadable" if job.has_images else "have no face"
        example = worst.unusable.uri or worst.unusable.sample_id
        notes.append(f"{unusable_count:,} of {image_count:,} images {state}, such as {example}: {worst.unusable.cause}")
        if exceeds_failure_limit(job, unusable_count, image_count):
            raise FaceworthError(notes[0] + _suggest_location(job, worst))
    if not job.has_images:
        _validate_dimensions(job, listed)
    if job.has_labels:
        _validate_comparisons(job, listed)
    return notes


def _suggest_location(job: Job, summary: PartitionSummary) -> str:
    """Return the remedy for a manifest whose files are missing."""
    source = next(source for source in job.inputs if source.dataset == summary.dataset)
    if source.kind != "manifest" or summary.unusable.cause != MISSING_FILE:
        return ""
    if job.reads_pcollection:
        return f". Paths are relative to {source.path}; give absolute paths"
    manifest_directory = posixpath.dirname(source.path)
    relative_path = (summary.unusable.uri or "").removeprefix(f"{manifest_directory}/")
    directory = _find_nearby_directory(manifest_directory, relative_path) or "the directory that they start from"
    return f". A manifest's paths are relative to its own directory: write absolute paths, or copy it to {directory}"


def _find_nearby_directory(directory: str, relative_path: str) -> str | None:
    """Return a local directory near `directory` that contains `relative_path`."""
    for pattern in _NEARBY_DIRECTORIES:
        candidates = sorted(glob.glob(f"{glob.escape(directory)}/{pattern}/"))
        if len(candidates) > _MAX_NEARBY_SIBLINGS:
            return None
        for candidate in candidates:
            if posixpath.isfile(candidate + relative_path):
                return posixpath.normpath(candidate)
    return None


def _validate_dimensions(job: Job, listed: ListedSamples) -> None:
    """Raise FaceworthError unless each comparator's given embeddings have one length, that of --calibration."""
    expected_dimensions = read_run(job.calibration_directory).dimensions if job.calibration_directory else {}
    for name in job.comparator_names:
        dimensions = list(dict.fromkeys(size for summary in listed.partitions for size in summary.dimensions[name]))
        if not dimensions:
            raise FaceworthError(f"embedding_{name} is empty in every row")
        if len(dimensions) > 1:
            raise create_dimension_error(name, dimensions[0], dimensions[1])
        if expected_dimensions.get(name, dimensions[0]) != dimensions[0]:
            raise FaceworthError(
                f"the calibration in {job.calibration_directory} is from other models: its embeddings have the "
                f"dimensions {expected_dimensions}, and embedding_{name} has {dimensions[0]}"
            )
        validate_on_top_dimension(job, name, dimensions[0])


def _validate_comparisons(job: Job, listed: ListedSamples) -> None:
    """Raise FaceworthError unless two subjects have a usable reference, and one of them also a usable probe."""
    subjects = listed.subjects.filter(listed.subjects["subject"].is_valid())
    usable_counts = subjects["usable_count"].to_numpy()
    reference_counts = subjects["usable_reference_count"].to_numpy()
    if job.calibration_directory:  # Any subject may have its references there.
        if not (usable_counts > reference_counts).any():
            raise FaceworthError("no usable image is a probe of a subject; check --subject and --references")
        return
    is_selecting = np.asarray(subjects["is_candidate"]) & (usable_counts > 0)
    reference_counts = np.where(is_selecting, np.maximum(reference_counts, 1), reference_counts)
    if np.count_nonzero(reference_counts) < 2:
        raise FaceworthError(
            "fewer than two subjects have a usable reference: the others are unreadable or have no face"
        )
    if not ((reference_counts > 0) & (usable_counts > reference_counts)).any():
        if subjects["image_count"].to_numpy().max() == 1:
            cause = f"each of the {len(subjects):,} subjects, such as {subjects['subject'][0].as_py()!r}, has one image"
            remedy = "check the subject column, --subject-field and --subject"
        else:
            cause = "no subject with a reference has another usable image"
            remedy = "check --subject and --references"
        raise FaceworthError(f"no probe has both a mated and a non-mated reference: {cause}; {remedy}")
