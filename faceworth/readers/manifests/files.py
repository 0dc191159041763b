"""Reading one file of a manifest."""

import posixpath
from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from faceworth.readers.manifests import columns, exported_labels
from faceworth.readers.manifests.image_list import has_list_suffix, infer_list_header
from faceworth.readers.manifests.rows import parse_manifest_batch, require_strings
from faceworth.readers.tables import TableBatch, read_batches
from faceworth.schemas.columns import EMBEDDING_PREFIX
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import InputSplit, Job
from faceworth.schemas.options import JobOptions
from faceworth.schemas.skipped_files import SkippedFiles

_MAX_NAMED_COLUMNS = 5  # In a note. An embedding may have a column for each dimension.


def list_manifest(split: InputSplit, job: Job, skipped: SkippedFiles) -> Iterator[pa.Table]:
    """Yield the samples of the file `split.path`."""
    base_directory = posixpath.dirname(split.path)
    first_row = 0
    extra_columns = None
    for written_batch in _open_manifest(split.path, job.options):
        batch = columns.rename_columns(written_batch, job.options)
        if exported_labels.is_export(batch.table.column_names):
            batch = exported_labels.select_photos(batch, split.source, skipped)
        if len(batch.table) == 0:
            continue
        if extra_columns is None:  # The first rows decide for the whole file.
            extra_columns = columns.list_extra_columns(batch.table)
        samples = parse_manifest_batch(batch, job, base_directory, extra_columns, first_row)
        if split.source.repeats_keys:
            samples = _prefix_ids(samples, split.path)
        yield samples
        first_row += len(batch.table)


def read_first_rows(path: str, options: JobOptions) -> pa.Table:
    """Return the first rows of a manifest, with its columns under their standard names. Raises FaceworthError."""
    return _standardize_columns(_read_first_batch(path, options), options)


def describe_columns(path: str, options: JobOptions) -> list[str]:
    """Return a note on each column that is read under another name, and on those that the labels will not have."""
    batch = _read_first_batch(path, options)
    aliases = columns.find_aliases(path, batch.table.column_names, options)
    notes = [f"the {name} is the column {alias}" for alias, name in aliases.items()]
    if exported_labels.is_export(batch.table.column_names):
        notes.append(exported_labels.EXPORT_NOTE)
    vector_columns = columns.list_vector_columns(_standardize_columns(batch, options))
    withheld_names = [name for name in vector_columns if not name.lower().startswith(EMBEDDING_PREFIX)]
    if len(withheld_names) > _MAX_NAMED_COLUMNS:
        withheld_names = [*withheld_names[:_MAX_NAMED_COLUMNS], "..."]
    if withheld_names:
        notes.append(f"vectors and binary data are withheld from the labels: {', '.join(withheld_names)}")
    return notes


def list_exported_datasets(paths: Sequence[str], options: JobOptions) -> list[str]:
    """Return the data sets in these files of a run's output, in order. Any other manifest has none."""
    datasets: dict[str, None] = {}  # An ordered set
    for path in paths:
        for batch in _open_manifest(path, options):
            if not exported_labels.is_export(batch.table.column_names):
                return []
            names = require_strings(exported_labels.unescape_cells(batch), "dataset")
            datasets |= dict.fromkeys(names)
    return list(datasets)


def _open_manifest(path: str, options: JobOptions) -> Iterator[TableBatch]:
    is_header = partial(columns.is_manifest_header, options=options)
    infer_header = partial(infer_list_header, path, options) if has_list_suffix(path) else None
    return read_batches(path, is_header, columns.REQUIRED_COLUMNS, infer_header)


def _read_first_batch(path: str, options: JobOptions) -> TableBatch:
    batch = next(_open_manifest(path, options), None)
    if batch is None:
        raise FaceworthError(f"{path} has no rows")
    return batch


def _standardize_columns(batch: TableBatch, options: JobOptions) -> pa.Table:
    table = columns.rename_columns(batch, options).table
    if exported_labels.is_export(table.column_names):
        return exported_labels.drop_results(table)
    return table


def _prefix_ids(samples: pa.Table, path: str) -> pa.Table:
    """Begin each id with the name of the manifest's directory, or with that and its file name if it has no URIs."""
    directory_name, file_name = path.split("/")[-2:]
    prefix = directory_name if "uri" in samples.column_names else f"{directory_name}/{file_name}"
    sample_ids = pc.binary_join_element_wise(prefix, samples["sample_id"], "/")
    return samples.set_column(samples.column_names.index("sample_id"), "sample_id", sample_ids)
