"""Failing before inference if the listing already shows that too few samples can be labelled."""

import glob
import posixpath

import numpy as np
import pyarrow as pa

from faceworth.models.specs import validate_on_top_dimension
from faceworth.planning.sample_summaries import ListedSamples, PartitionSummary
from faceworth.readers.images import MISSING_FILE
from faceworth.readers.registry import get_reader_type
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job
from faceworth.storage.embedding_store import create_dimension_error
from faceworth.storage.labels import read_run

_MAX_FAILED_FRACTION = 0.5  # If more images are unusable, the input or an option is wrong, and not single images.
_MIN_REFERENCED_SUBJECTS = 2  # A label needs mated and non-mated comparisons.
# Where a list's files may be, relative to its directory. CelebA has Anno/<list> and Img/img_align_celeba/<file>.
_NEARBY_DIRECTORY_GLOBS = ("*", "..", "../*", "../*/*")
_MAX_NEARBY_DIRECTORIES = 64  # A directory with more entries is not that of one data set, and is slow to search.


def exceeds_failure_limit(job: Job, failure_count: int, image_count: int) -> bool:
    """Return whether too many images are unusable to publish the run. `score` allows more: many photos have no face."""
    if failure_count == image_count:
        return True
    return job.has_labels and failure_count > _MAX_FAILED_FRACTION * image_count


def validate_usable_samples(job: Job, listed: ListedSamples) -> list[str]:
    """Return a note on the unusable samples, if there are any.

    Raises:
        FaceworthError: If most samples are unusable, if given embeddings are empty or differ in length, or if the
            usable samples leave nothing to compare.
    """
    notes = _validate_unusable_count(job, listed)
    if not job.has_images:
        _validate_dimensions(job, listed)
    if job.has_labels:
        _validate_comparisons(job, listed)
    return notes


def _validate_unusable_count(job: Job, listed: ListedSamples) -> list[str]:
    """Return a note on the unusable samples, if there are any. Raises FaceworthError if there are too many."""
    unusable_count = sum(summary.unusable.count for summary in listed.partitions)
    if unusable_count == 0:
        return []
    worst_partition = max(listed.partitions, key=lambda summary: summary.unusable.count)
    example = worst_partition.unusable
    state = "are unreadable" if job.has_images else "have no face"
    note = (
        f"{unusable_count:,} of {listed.image_count:,} images {state}, "
        f"such as {example.uri or example.sample_id}: {example.cause}"
    )
    if exceeds_failure_limit(job, unusable_count, listed.image_count):
        raise FaceworthError(note + _suggest_location(job, worst_partition))
    return [note]


def _suggest_location(job: Job, summary: PartitionSummary) -> str:
    """Return the remedy for a manifest whose files are missing, or an empty string."""
    source = next(source for source in job.inputs if source.dataset == summary.dataset)
    if not get_reader_type(source).has_external_uris or summary.unusable.cause != MISSING_FILE:
        return ""
    if job.reads_pcollection:
        return f". Paths are relative to {source.path}; give absolute paths"
    manifest_directory = posixpath.dirname(source.path)
    missing_uri = summary.unusable.uri or ""
    relative_path = missing_uri.removeprefix(f"{manifest_directory}/")
    directory = _find_nearby_directory(manifest_directory, relative_path) or "the directory that they start from"
    return f". A manifest's paths are relative to its own directory: write absolute paths, or copy it to {directory}"


def _find_nearby_directory(directory: str, relative_path: str) -> str | None:
    """Return a local directory near `directory` that contains `relative_path`, or None."""
    for pattern in _NEARBY_DIRECTORY_GLOBS:
        candidates = sorted(glob.glob(f"{glob.escape(directory)}/{pattern}/"))
        if len(candidates) > _MAX_NEARBY_DIRECTORIES:
            return None
        for candidate in candidates:
            if posixpath.isfile(candidate + relative_path):
                return posixpath.normpath(candidate)
    return None


def _validate_dimensions(job: Job, listed: ListedSamples) -> None:
    """Raise FaceworthError unless each comparator's given embeddings have one length, that of --calibration."""
    expected_dimensions = {}
    if job.calibration_directory:
        expected_dimensions = read_run(job.calibration_directory).dimensions
    for name in job.comparator_names:
        dimension = _get_only_dimension(listed, name)
        if name in expected_dimensions and expected_dimensions[name] != dimension:
            raise FaceworthError(
                f"the calibration in {job.calibration_directory} is from other models: its embeddings have the "
                f"dimensions {expected_dimensions}, and embedding_{name} has {dimension}"
            )
        validate_on_top_dimension(job, name, dimension)


def _get_only_dimension(listed: ListedSamples, comparator_name: str) -> int:
    """Return the length of a comparator's given embeddings. Raises FaceworthError if there is none or several."""
    dimensions = []
    for summary in listed.partitions:
        dimensions.extend(summary.dimensions[comparator_name])
    if not dimensions:
        raise FaceworthError(f"embedding_{comparator_name} is empty in every row")
    for dimension in dimensions:
        if dimension != dimensions[0]:
            raise create_dimension_error(comparator_name, dimensions[0], dimension)
    return dimensions[0]


def _validate_comparisons(job: Job, listed: ListedSamples) -> None:
    """Raise FaceworthError unless two subjects have a usable reference, and one of them also a usable probe."""
    subjects = listed.subjects.filter(listed.subjects["subject"].is_valid())
    usable_counts = subjects["usable_count"].to_numpy()
    named_reference_counts = subjects["usable_reference_count"].to_numpy()
    if job.calibration_directory:  # Any subject may have its references there.
        has_probe = usable_counts > named_reference_counts
        if not has_probe.any():
            raise FaceworthError("no usable image is a probe of a subject; check --subject and --references")
        return

    can_select_reference = np.asarray(subjects["is_candidate"]) & (usable_counts > 0)
    reference_counts = np.where(can_select_reference, np.maximum(named_reference_counts, 1), named_reference_counts)
    has_reference = reference_counts > 0
    has_probe = usable_counts > reference_counts
    if np.count_nonzero(has_reference) < _MIN_REFERENCED_SUBJECTS:
        raise FaceworthError(
            "fewer than two subjects have a usable reference: the others are unreadable or have no face"
        )
    if not np.any(has_reference & has_probe):
        raise _create_no_probe_error(subjects)


def _create_no_probe_error(subjects: pa.Table) -> FaceworthError:
    if subjects["image_count"].to_numpy().max() == 1:
        example = subjects["subject"][0].as_py()
        cause = f"each of the {len(subjects):,} subjects, such as {example!r}, has one image"
        remedy = "check the subject column, --subject-field and --subject"
    else:
        cause = "no subject with a reference has another usable image"
        remedy = "check --subject and --references"
    return FaceworthError(f"no probe has both a mated and a non-mated reference: {cause}; {remedy}")
