"""Listing a manifest of images or of embeddings."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from faceworth import filesystem
from faceworth.readers import exported_labels, manifest_columns
from faceworth.readers.image_list import infer_list_header, match_list_suffix
from faceworth.readers.number_lists import RowErrors, parse_embeddings, parse_points
from faceworth.readers.tables import TableBatch, read_batches
from faceworth.schemas.columns import EMBEDDING_PREFIX, EXTRA_PREFIX
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import InputSplit, Job
from faceworth.schemas.options import JobOptions
from faceworth.schemas.skipped_files import SkippedFiles

_MAX_NAMED_COLUMNS = 5  # An embedding may have a column for each dimension.


def read_first_rows(path: str, options: JobOptions) -> pa.Table:
    """Return the first rows of a manifest, with its columns under their standard names."""
    for batch in _open_manifest(path, options):
        return _standardize_columns(batch, options)
    raise FaceworthError(f"{path} has no rows")


def describe_columns(path: str, options: JobOptions) -> list[str]:
    """Return a note on each column that is read under another name, and on those that the labels will not have."""
    batch = next(_open_manifest(path, options))
    aliases = manifest_columns.find_aliases(path, batch.table.column_names, options)
    notes = [f"the {name} is the column {alias}" for alias, name in aliases.items()]
    if exported_labels.is_export(batch.table.column_names):
        notes.append(exported_labels.EXPORT_NOTE)
    vector_columns = manifest_columns.list_vector_columns(_standardize_columns(batch, options))
    names = [name for name in vector_columns if not name.lower().startswith(EMBEDDING_PREFIX)]
    if len(names) > _MAX_NAMED_COLUMNS:
        names[_MAX_NAMED_COLUMNS:] = ["..."]
    if names:
        notes.append(f"vectors and binary data are withheld from the labels: {', '.join(names)}")
    return notes


def list_exported_datasets(paths: Sequence[str], options: JobOptions) -> list[str]:
    """Return the data sets in these files of a run's output, in order. Any other manifest has none."""
    datasets: dict[str, None] = {}
    for path in paths:
        for batch in _open_manifest(path, options):
            if not exported_labels.is_export(batch.table.column_names):
                return []
            datasets |= dict.fromkeys(_require_strings(exported_labels.unescape_cells(batch), "dataset"))
    return list(datasets)


def list_manifest(split: InputSplit, job: Job, skipped: SkippedFiles) -> Iterator[pa.Table]:
    """Yield the samples of one manifest file."""
    offset = 0
    extra_columns = None
    for written_batch in _open_manifest(split.path, job.options):
        batch = rename_columns(written_batch, job.options)
        if exported_labels.is_export(batch.table.column_names):
            batch = exported_labels.select_photos(batch, split.source, skipped)
        if len(batch.table) == 0:
            continue
        if extra_columns is None:
            extra_columns = manifest_columns.list_extra_columns(batch.table)
        samples = parse_manifest_batch(batch, job, posixpath.dirname(split.path), extra_columns, offset)
        yield _prefix_ids(samples, split.path) if split.source.repeats_keys else samples
        offset += len(batch.table)


def rename_columns(batch: TableBatch, options: JobOptions) -> TableBatch:
    """Return `batch` with its columns of images and subjects named `uri` and `subject`."""
    aliases = manifest_columns.find_aliases(batch.source_name, batch.table.column_names, options)
    return replace(batch, table=manifest_columns.rename_aliases(batch.table, aliases))


def parse_manifest_batch(
    batch: TableBatch, job: Job, base_directory: str, extra_columns: Sequence[str], offset: int = 0
) -> pa.Table:
    """Return the validated samples of `batch`. Without ids and URIs, rows are numbered from `offset`.

    An image with an invalid box, landmarks or URI gets an `error`. If most rows have one, it is raised instead.
    """
    row_count = len(batch.table)
    uris = [uri.replace("\\", "/") for uri in batch.get_strings("uri") or []]
    boxes, box_errors = parse_points(batch, "box")
    landmarks, landmark_errors = parse_points(batch, "landmarks")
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


def _open_manifest(path: str, options: JobOptions) -> Iterator[TableBatch]:
    return read_batches(
        path,
        lambda names: manifest_columns.is_manifest_header(names, options),
        manifest_columns.REQUIRED_COLUMNS,
        partial(infer_list_header, path, options) if match_list_suffix(path) else None,
    )


def _standardize_columns(batch: TableBatch, options: JobOptions) -> pa.Table:
    table = rename_columns(batch, options).table
    return exported_labels.drop_results(table) if exported_labels.is_export(table.column_names) else table


def _prefix_ids(samples: pa.Table, path: str) -> pa.Table:
    """Begin each id with the name of the manifest's directory, or with that and its file name if it has no URIs."""
    directory, file_name = path.split("/")[-2:]
    prefix = directory if "uri" in samples.column_names else f"{directory}/{file_name}"
    sample_ids = pc.binary_join_element_wise(prefix, samples["sample_id"], "/")
    return samples.set_column(samples.column_names.index("sample_id"), "sample_id", sample_ids)


def resolve_uri(base_directory: str, uri: str) -> str:
    """Return the absolute path or URI of a manifest's `uri`."""
    uri = uri.removeprefix("file://")
    if filesystem.is_remote(uri) or re.match(r"/|[A-Za-z]:/", uri):
        return uri
    scheme, separator, path = base_directory.rpartition("://")
    return scheme + separator + posixpath.normpath(f"{path}/{uri}")


def _require_strings(batch: TableBatch, name: str) -> list[str]:
    values = batch.get_strings(name)
    if values is None:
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
