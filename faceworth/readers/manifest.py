"""Listing a manifest of images or of embeddings."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from faceworth.readers import manifest_columns
from faceworth.readers.image_list import infer_list_header, match_list_suffix
from faceworth.readers.number_lists import RowErrors, parse_embeddings, parse_points
from faceworth.readers.tables import TableBatch, read_batches
from faceworth.schemas.columns import EMBEDDING_PREFIX, EXTRA_PREFIX
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job
from faceworth.schemas.options import Options
from faceworth.storage import filesystem


def read_first_rows(path: str, options: Options) -> pa.Table:
    """Return the first rows of a manifest, with its columns under their standard names."""
    for batch in _open_manifest(path, options):
        return rename_columns(batch, options).table
    raise FaceworthError(f"{path} has no rows")


def describe_columns(path: str, options: Options) -> list[str]:
    """Return a note on each column that is read under another name, and on those that the labels will not have."""
    batch = next(_open_manifest(path, options))
    aliases = manifest_columns.find_aliases(path, batch.table.column_names, options)
    notes = [f"the {name} is the column {alias}" for alias, name in aliases.items()]
    vector_columns = manifest_columns.list_vector_columns(rename_columns(batch, options).table)
    if names := [name for name in vector_columns if not name.lower().startswith(EMBEDDING_PREFIX)]:
        notes.append(
            f"vectors and binary data are withheld from the labels: {', '.join(names[:5] + ['...'] * bool(names[5:]))}"
        )
    return notes


def list_manifest(path: str, job: Job) -> Iterator[pa.Table]:
    offset, extra_columns = 0, None
    for written_batch in _open_manifest(path, job.options):
        batch = rename_columns(written_batch, job.options)
        extra_columns = manifest_columns.list_extra_columns(batch.table) if extra_columns is None else extra_columns
        yield parse_manifest_batch(batch, job, posixpath.dirname(path), extra_columns, offset)
        offset += len(batch.table)


def rename_columns(batch: TableBatch, options: Options) -> TableBatch:
    aliases = manifest_columns.find_aliases(batch.source_name, batch.table.column_names, options)
    return replace(batch, table=manifest_columns.rename_aliases(batch.table, aliases))


def parse_manifest_batch(
    batch: TableBatch, job: Job, base_directory: str, extra_columns: Sequence[str], offset: int = 0
) -> pa.Table:
    """Return the validated samples of `batch`. Without ids and URIs, rows are numbered from `offset`.

    An image with an invalid box, landmarks or URI gets an `error`. If most rows have one, it is raised instead.
    """
    row_count, uris = len(batch.table), [uri.replace("\\", "/") for uri in batch.get_strings("uri") or []]
    (boxes, box_errors), (landmarks, landmark_errors) = (parse_points(batch, name) for name in ("box", "landmarks"))
    errors: RowErrors = box_errors | landmark_errors
    errors |= {index: "the uri is empty" for index, uri in enumerate(uris) if not uri and job.has_images}
    if errors and (not job.has_images or (2 * len(errors) > row_count and not offset)):
        raise batch.create_error(min(errors), errors[min(errors)])
    columns = {
        "error": pa.array(map(errors.get, range(row_count)) if errors else [None] * row_count, pa.string()),
        "is_reference": _parse_roles(batch),
        "box": boxes,
        "landmarks": landmarks,
    }
    if uris:
        columns["uri"] = pa.array([resolve_uri(base_directory, uri) if uri else None for uri in uris], pa.string())
    if batch.get_column("sample_id") is not None:
        columns["sample_id"] = _require_strings(batch, "sample_id")
    else:
        columns["sample_id"] = [uri or str(offset + index) for index, uri in enumerate(uris or [""] * row_count)]
    if job.options.needs_subject_column:
        columns["subject"] = _require_strings(batch, "subject")
    elif subjects := batch.get_strings("subject"):
        columns["subject"] = pa.array([subject or None for subject in subjects], pa.string())
    if not job.has_images:
        names = [EMBEDDING_PREFIX + name for name in job.comparator_names]
        columns |= {name: parse_embeddings(batch, name) for name in names}
    columns |= {EXTRA_PREFIX + name: manifest_columns.remove_vectors(batch.table[name]) for name in extra_columns}
    return pa.table(columns)


def _open_manifest(path: str, options: Options) -> Iterator[TableBatch]:
    return read_batches(
        path,
        lambda names: manifest_columns.is_manifest_header(names, options),
        manifest_columns.REQUIRED_COLUMNS,
        infer_list_header if match_list_suffix(path) else None,
    )


def resolve_uri(base_directory: str, uri: str) -> str:
    """Return the absolute path or URI of a manifest's `uri`."""
    uri = uri.removeprefix("file://")
    if filesystem.is_remote(uri) or re.match(r"/|[A-Za-z]:/", uri):
        return uri
    scheme, separator, path = base_directory.rpartition("://")
    return scheme + separator + posixpath.normpath(f"{path}/{uri}")


def _require_strings(batch: TableBatch, name: str) -> list[str]:
    if (values := batch.get_strings(name)) is None:
        raise batch.create_error(0, f"there is no {name}")
    if "" in values:
        raise batch.create_error(values.index(""), f"the {name} is empty")
    return values


def _parse_roles(batch: TableBatch) -> list[bool]:
    """Return whether each row is a reference."""
    roles = [role.lower() for role in batch.get_strings("role") or [""] * len(batch.table)]
    if unknown_roles := set(roles) - {"", "probe", "reference"}:
        index = min(map(roles.index, unknown_roles))
        raise batch.create_error(index, f"the role must be probe or reference, not {roles[index]!r}")
    return [role == "reference" for role in roles]
