"""Rejecting the directories or the column that gave the subjects by default, if they evidently are not people."""

import posixpath
import re
import shlex

import pyarrow as pa
import pyarrow.compute as pc

from faceworth import filesystem
from faceworth.readers.layouts import is_image_name, is_split_name
from faceworth.readers.manifest import read_first_rows, resolve_uri
from faceworth.readers.manifest_shards import find_dataset_directories
from faceworth.readers.sample_summaries import ListedSamples
from faceworth.readers.tables import TableBatch
from faceworth.schemas.errors import FaceworthError, StorageError
from faceworth.schemas.job import Input, Job
from faceworth.schemas.options import JobOptions

_GENERIC_NAMES = frozenset({"data", "dataset", "faces", "images", "img", "imgs", "photos"})
# A table of attributes, such as the expression, has fewer values than there are directories, and a list in which some
# images were moved has as many.
_MIN_SUBJECTS_PER_DIRECTORY = 2
_KEEP_DIRECTORIES = "If each directory is one person, pass --layout folders"
_COLUMN_KINDS = ("manifest", "embeddings", "webdataset")  # The inputs that --subject-field applies to
# What else a column named `label`, or the second column of a list, often holds
_NON_SUBJECT_VALUES = {
    "scores": re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*(?:[eE][-+]?\d+)?").fullmatch,
    "file names": is_image_name,
    "splits": is_split_name,
}
_CHECKED_SUBJECT_COUNT = 1000


def validate_directory_names(job: Job, listed: ListedSamples) -> None:
    """Raise FaceworthError if the directories of a data set are evidently not its subjects."""
    for source in _list_guessed_sources(job):
        paths = _get_table_paths(source, listed) if source.kind == "folder" else []
        manifests = [path for path in paths if _has_other_subjects(path, job.options)]
        if manifests:
            raise FaceworthError(
                f"the subjects of {source.dataset} are not its directories: {manifests[0]} lists many in one. "
                f"Pass {_format_arguments(source, manifests)} instead of {source.path}. {_KEEP_DIRECTORIES}"
            )
        names = _sample_subjects(listed.subjects, source.dataset)
        if len(names) > 1 and all(map(_is_generic_path, names)):
            raise FaceworthError(
                f"the directories of {source.dataset}, {', '.join(sorted(names))}, are not people. Take "
                f"the subjects from the names with --subject{suggest_tables(job, listed)}. {_KEEP_DIRECTORIES}"
            )


def validate_subject_columns(job: Job, listed: ListedSamples) -> None:
    """Raise FaceworthError if most subjects of a data set are scores, file names or the names of splits."""
    if job.options.subject or job.options.subject_field:
        return
    for dataset in dict.fromkeys(source.dataset for source in job.inputs if source.kind in _COLUMN_KINDS):
        names = _sample_subjects(listed.subjects, dataset)
        for description, is_match in _NON_SUBJECT_VALUES.items():
            matches = list(filter(is_match, names))
            if 2 * len(matches) > len(names):
                raise FaceworthError(
                    f"the subjects of {dataset} look like {description}, such as {min(matches)!r}. Name the subjects' "
                    "column with --subject-field, even if it is this one, or take them from the ids with --subject"
                )


def suggest_tables(job: Job, listed: ListedSamples) -> str:
    """Return the end of an error message that names the tables among the images, if there are any."""
    paths = [path for source in _list_guessed_sources(job) for path in _get_table_paths(source, listed)]
    return f", or pass the table that lists them as the input: {shlex.join(paths)}" if paths else ""


def _list_guessed_sources(job: Job) -> list[Input]:
    """Return the inputs whose subjects are their directories only by default."""
    if job.options.subject or job.options.layout != "auto":
        return []
    return [source for source in job.inputs if source.layout == "folders"]


def _sample_subjects(subjects: pa.Table, dataset: str) -> list[str]:
    """Return the first subjects of `dataset`, which are a random sample because they are sorted by a hash."""
    names = subjects["subject"].filter(pc.equal(subjects["dataset"], dataset)).drop_null()
    return names[:_CHECKED_SUBJECT_COUNT].to_pylist()


def _get_table_paths(source: Input, listed: ListedSamples) -> list[str]:
    return [f"{source.path}/{name}" for name in listed.skipped[source.dataset].table_names]


def _format_arguments(source: Input, manifests: list[str]) -> str:
    """Return the inputs that read `manifests` as one data set."""
    if len(manifests) == 1 or len(find_dataset_directories(manifests)) == len(manifests):
        return shlex.join(manifests)
    name = re.sub(r"[^\w.-]", "_", source.dataset)
    return shlex.join(f"{name}={path}" for path in manifests)


def _is_generic_path(path: str) -> bool:
    return all(is_split_name(name) or name.lower() in _GENERIC_NAMES for name in path.split("/"))


def _has_other_subjects(path: str, options: JobOptions) -> bool:
    """Return whether `path` is a manifest of existing images whose first rows have several subjects in a directory."""
    try:
        batch = TableBatch(path, read_first_rows(path, options), ())
        uris = [resolve_uri(posixpath.dirname(path), uri) for uri in batch.get_strings("uri") or []]
        subjects = set(batch.get_strings("subject") or [])
    except StorageError:
        raise
    except (FaceworthError, OSError):  # It is any other file.
        return False
    directories = set(map(posixpath.dirname, uris))
    has_many_subjects = len(subjects) >= _MIN_SUBJECTS_PER_DIRECTORY * len(directories)
    return bool(uris) and has_many_subjects and filesystem.is_file(uris[0])
