"""Rejecting directories as subjects where their names, or a table among the images, show that they are not."""

import posixpath
import shlex

import pyarrow.compute as pc

from faceworth.readers.layouts import is_split_name
from faceworth.readers.manifest import read_first_rows, resolve_uri
from faceworth.readers.sample_summaries import ListedSamples
from faceworth.readers.tables import TableBatch
from faceworth.schemas.errors import FaceworthError, StorageError
from faceworth.schemas.job import Input, Job
from faceworth.schemas.options import Options
from faceworth.storage import filesystem

_GENERIC_NAMES = frozenset({"data", "dataset", "faces", "images", "img", "imgs", "photos"})
# A table of attributes, such as the expression, has fewer values than there are directories, and a list in which some
# images were moved has as many.
_MIN_SUBJECTS_PER_DIRECTORY = 2
_KEEP_DIRECTORIES = "If each directory is one person, pass --layout folders"


def validate_directory_names(job: Job, listed: ListedSamples) -> None:
    """Raise FaceworthError if the directories of a data set are evidently not its subjects."""
    for source in _list_guessed_sources(job):
        paths = _get_table_paths(source, listed) if source.kind == "folder" else []
        manifests = [path for path in paths if _has_other_subjects(path, job.options)]
        if manifests:
            raise FaceworthError(
                f"the subjects of {source.dataset} are not its directories: {manifests[0]} lists many in one. "
                f"Pass {shlex.join(manifests)} instead of {source.path}. {_KEEP_DIRECTORIES}"
            )
        names = listed.subjects["subject"].filter(pc.equal(listed.subjects["dataset"], source.dataset)).drop_null()
        if len(names) > 1 and all(_is_generic_path(name.as_py()) for name in names):
            raise FaceworthError(
                f"the directories of {source.dataset}, {', '.join(sorted(names.to_pylist()))}, are not people. Take "
                f"the subjects from the names with --subject{suggest_tables(job, listed)}. {_KEEP_DIRECTORIES}"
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


def _get_table_paths(source: Input, listed: ListedSamples) -> list[str]:
    return [f"{source.path}/{name}" for name in listed.skipped[source.dataset].table_names]


def _is_generic_path(path: str) -> bool:
    return all(is_split_name(name) or name.lower() in _GENERIC_NAMES for name in path.split("/"))


def _has_other_subjects(path: str, options: Options) -> bool:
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
