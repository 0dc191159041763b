"""Rejecting the directories or the column that gave the subjects by default, if they evidently are not people."""

import posixpath
import re
import shlex
from collections.abc import Callable

import pyarrow as pa

from faceworth import filesystem
from faceworth.planning.sample_summaries import ListedSamples, select_subject_names
from faceworth.readers.layouts import DEFAULT_LAYOUT, is_image_name, is_split_name
from faceworth.readers.manifests.files import read_first_rows
from faceworth.readers.manifests.rows import resolve_uri
from faceworth.readers.manifests.shards import find_dataset_directories
from faceworth.readers.reader import SubjectOrigin
from faceworth.readers.registry import get_reader_type
from faceworth.readers.tables import TableBatch
from faceworth.schemas.errors import FaceworthError, StorageError
from faceworth.schemas.job import Input, Job
from faceworth.schemas.options import JobOptions

_GENERIC_DIRECTORY_NAMES = frozenset({"data", "dataset", "faces", "images", "img", "imgs", "photos"})
_CONFIRMATION_HINT = "If each directory is one person, pass --layout folders"
# A table of attributes, such as the expression, has fewer values than there are directories, and a list in which some
# images were moved has as many.
_MIN_SUBJECTS_PER_DIRECTORY = 2
_CHECKED_SUBJECT_COUNT = 1000  # Enough to estimate a fraction, and quick to match in Python
_MAX_NON_SUBJECT_FRACTION = 0.5  # A few subjects may have unusual names.
_FRACTIONAL_NUMBER = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*(?:[eE][-+]?\d+)?")
# What else a column named `label`, or the second column of a list, often holds
_NON_SUBJECT_PREDICATES: dict[str, Callable[[str], object]] = {
    "scores": _FRACTIONAL_NUMBER.fullmatch,
    "file names": is_image_name,
    "splits": is_split_name,
}


def validate_directory_names(job: Job, listed: ListedSamples) -> None:
    """Raise FaceworthError if the directories of a data set are evidently not its subjects."""
    for source in _list_sources_with_default_layout(job):
        if get_reader_type(source).is_directory:
            _reject_contradicting_manifests(job, listed, source)
        names = _sample_subjects(listed.subjects, source.dataset)
        if len(names) > 1 and all(_is_generic_path(name) for name in names):
            raise FaceworthError(
                f"the directories of {source.dataset}, {', '.join(sorted(names))}, are not people. Take "
                f"the subjects from the names with --subject{suggest_tables(job, listed)}. {_CONFIRMATION_HINT}"
            )


def validate_subject_columns(job: Job, listed: ListedSamples) -> None:
    """Raise FaceworthError if most subjects of a data set are scores, file names or the names of splits."""
    if job.options.subject or job.options.subject_field:
        return
    sources = [source for source in job.inputs if SubjectOrigin.FIELD in get_reader_type(source).subject_origin]
    datasets = dict.fromkeys(source.dataset for source in sources)
    for dataset in datasets:
        names = _sample_subjects(listed.subjects, dataset)
        for description, is_match in _NON_SUBJECT_PREDICATES.items():
            matches = [name for name in names if is_match(name)]
            if len(matches) > _MAX_NON_SUBJECT_FRACTION * len(names):
                raise FaceworthError(
                    f"the subjects of {dataset} look like {description}, such as {min(matches)!r}. Name the subjects' "
                    "column with --subject-field, even if it is this one, or take them from the ids with --subject"
                )


def suggest_tables(job: Job, listed: ListedSamples) -> str:
    """Return the end of an error message that names the tables among the images, or an empty string."""
    paths = []
    for source in _list_sources_with_default_layout(job):
        paths.extend(_get_table_paths(source, listed))
    if not paths:
        return ""
    return f", or pass the table that lists them as the input: {shlex.join(paths)}"


def _list_sources_with_default_layout(job: Job) -> list[Input]:
    """Return the inputs whose subjects are their directories although no option says so."""
    if job.options.subject or job.options.layout != "auto":
        return []
    return [source for source in job.inputs if source.layout == DEFAULT_LAYOUT]


def _reject_contradicting_manifests(job: Job, listed: ListedSamples, source: Input) -> None:
    """Raise FaceworthError if a table among the images of `source` lists several subjects in each directory."""
    manifest_paths = [path for path in _get_table_paths(source, listed) if _has_other_subjects(path, job.options)]
    if manifest_paths:
        raise FaceworthError(
            f"the subjects of {source.dataset} are not its directories: {manifest_paths[0]} lists many in one. "
            f"Pass {_format_arguments(source, manifest_paths)} instead of {source.path}. {_CONFIRMATION_HINT}"
        )


def _sample_subjects(subjects: pa.Table, dataset: str) -> list[str]:
    """Return the first subjects of `dataset`, which are a random sample because they are sorted by a hash."""
    names = select_subject_names(subjects, dataset)
    return names[:_CHECKED_SUBJECT_COUNT].to_pylist()


def _get_table_paths(source: Input, listed: ListedSamples) -> list[str]:
    return [f"{source.path}/{name}" for name in listed.skipped[source.dataset].table_names]


def _format_arguments(source: Input, manifest_paths: list[str]) -> str:
    """Return the INPUT arguments that read `manifest_paths` as one data set."""
    are_shards = len(find_dataset_directories(manifest_paths)) == len(manifest_paths)
    if len(manifest_paths) == 1 or are_shards:
        return shlex.join(manifest_paths)
    name = re.sub(r"[^\w.-]", "_", source.dataset)
    return shlex.join(f"{name}={path}" for path in manifest_paths)


def _is_generic_path(path: str) -> bool:
    return all(is_split_name(name) or name.lower() in _GENERIC_DIRECTORY_NAMES for name in path.split("/"))


def _has_other_subjects(path: str, options: JobOptions) -> bool:
    """Return whether `path` is a manifest of existing images whose first rows have several subjects in a directory."""
    try:
        batch = TableBatch(path, read_first_rows(path, options), row_labels=())
        written_uris = batch.get_strings("uri")
        subjects = batch.get_strings("subject")
    except StorageError:
        raise
    except (FaceworthError, OSError):  # The file is not a manifest.
        return False
    if not written_uris or not subjects:
        return False
    uris = [resolve_uri(posixpath.dirname(path), uri) for uri in written_uris]
    directories = {posixpath.dirname(uri) for uri in uris}
    has_many_subjects = len(set(subjects)) >= _MIN_SUBJECTS_PER_DIRECTORY * len(directories)
    return has_many_subjects and filesystem.is_file(uris[0])
