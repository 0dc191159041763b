"""Validating the rows of a manifest, and converting them to samples."""

import posixpath
import re
from collections.abc import Sequence

import pyarrow as pa

from faceworth import filesystem
from faceworth.readers.manifests.columns import remove_vectors
from faceworth.readers.manifests.number_lists import RowErrors, create_first_error, parse_embeddings, parse_points
from faceworth.readers.tables import TableBatch
from faceworth.schemas.columns import EMBEDDING_PREFIX, EXTRA_PREFIX
from faceworth.schemas.job import Job

_ABSOLUTE_PATH = re.compile(r"/|[A-Za-z]:/")  # On POSIX or on Windows
_ROLES = frozenset({"", "probe", "reference"})
_MAX_INVALID_FRACTION = 0.5  # If more of a file's first rows are invalid, its column is wrong, and not single rows.


def parse_manifest_batch(
    batch: TableBatch, job: Job, base_directory: str, extra_columns: Sequence[str], first_row: int = 0
) -> pa.Table:
    """Return the validated samples of `batch`. An image with an invalid box, landmarks or URI gets an `error`.

    Args:
        base_directory: The directory that relative URIs start from.
        extra_columns: The columns that pass through to the labels.
        first_row: The index of the first row in its file. Rows without an id and a URI are numbered from it.

    Raises:
        FaceworthError: If a required value is missing or invalid, or most of a file's first rows have an `error`.
    """
    written_uris = [uri.replace("\\", "/") for uri in batch.get_strings("uri") or []]
    boxes, box_errors = parse_points(batch, "box")
    landmarks, landmark_errors = parse_points(batch, "landmarks")
    errors = box_errors | landmark_errors
    if job.has_images:
        errors |= {index: "the uri is empty" for index, uri in enumerate(written_uris) if not uri}
    _validate_error_count(batch, job, errors, first_row)

    columns = {
        "error": _create_error_column(errors, len(batch.table)),
        "is_reference": _parse_roles(batch),
        "box": boxes,
        "landmarks": landmarks,
    }
    if written_uris:
        uris = [resolve_uri(base_directory, uri) if uri else None for uri in written_uris]
        columns["uri"] = pa.array(uris, pa.string())
    columns["sample_id"] = _get_sample_ids(batch, written_uris, first_row)
    if job.options.needs_subject_column:
        columns["subject"] = require_strings(batch, "subject")
    elif batch.get_column("subject") is not None:
        subjects = [subject or None for subject in batch.get_strings_or_empty("subject")]
        columns["subject"] = pa.array(subjects, pa.string())
    if not job.has_images:
        for comparator_name in job.comparator_names:
            name = EMBEDDING_PREFIX + comparator_name
            columns[name] = parse_embeddings(batch, name)
    for name in extra_columns:
        columns[EXTRA_PREFIX + name] = remove_vectors(batch.table[name])
    return pa.table(columns)


def resolve_uri(base_directory: str, uri: str) -> str:
    """Return the absolute path or URI of a manifest's `uri`."""
    uri = uri.removeprefix("file://")
    if filesystem.is_remote(uri) or _ABSOLUTE_PATH.match(uri):
        return uri
    scheme, separator, directory = base_directory.rpartition("://")
    return scheme + separator + posixpath.normpath(f"{directory}/{uri}")


def require_strings(batch: TableBatch, name: str) -> list[str]:
    """Return the column `name` as strings. Raises FaceworthError if it is missing or has an empty cell."""
    values = batch.get_strings(name)
    if values is None:
        raise batch.create_error(0, f"there is no {name}")
    if "" in values:
        raise batch.create_error(values.index(""), f"the {name} is empty")
    return values


def _validate_error_count(batch: TableBatch, job: Job, errors: RowErrors, first_row: int) -> None:
    """Raise the first of `errors`, unless they can become `unreadable` rows. A manifest of embeddings has none."""
    if not errors:
        return
    is_column_invalid = first_row == 0 and len(errors) > _MAX_INVALID_FRACTION * len(batch.table)
    if is_column_invalid or not job.has_images:
        raise create_first_error(batch, errors)


def _create_error_column(errors: RowErrors, row_count: int) -> pa.Array:
    messages: list[str | None] = [None] * row_count
    for index, message in errors.items():
        messages[index] = message
    return pa.array(messages, pa.string())


def _get_sample_ids(batch: TableBatch, written_uris: list[str], first_row: int) -> list[str]:
    """Return the column `sample_id`. Without it, a row's id is its URI as written, or else its index in the file."""
    if batch.get_column("sample_id") is not None:
        return require_strings(batch, "sample_id")
    uris = written_uris or [""] * len(batch.table)
    return [uri or str(row_index) for row_index, uri in enumerate(uris, first_row)]


def _parse_roles(batch: TableBatch) -> list[bool]:
    """Return whether each row is a reference."""
    roles = [role.lower() for role in batch.get_strings_or_empty("role")]
    unknown_roles = set(roles) - _ROLES
    if unknown_roles:
        index = min(roles.index(role) for role in unknown_roles)
        raise batch.create_error(index, f"the role must be probe or reference, not {roles[index]!r}")
    return [role == "reference" for role in roles]
