"""faceworth references"""

import posixpath
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from faceworth import filesystem
from faceworth.commands.label import label
from faceworth.filesystem.csv_files import write_csv
from faceworth.filesystem.directories import delete_directory
from faceworth.report.contact_sheet import render_contact_sheets
from faceworth.schemas.options import PathLike
from faceworth.storage.embedding_store import copy_missing_shards
from faceworth.storage.labels import find_run, has_value, iter_labels
from faceworth.storage.ownership import write_owner
from faceworth.storage.write_guard import OWNER_FILE, OutputKind, validate_output_file

_LIST_COLUMNS = ["dataset", "subject", "sample_id", "portrait_misses", "flags"]


@dataclass(frozen=True)
class ReferenceFiles:
    """What `write_reference_list` has written."""

    reference_count: int
    contact_sheet_paths: list[str]  # One for each page. A run on embeddings has none.


def write_reference_list(
    inputs: Any, path: PathLike, *, keep: PathLike | None = None, **options: Any
) -> ReferenceFiles:
    """Select references, and write them as an editable list with a contact sheet beside it.

    Args:
        inputs: As for `label`.
        path: The CSV file to write, which must not exist.
        keep: A directory in which the embeddings remain for `label` to reuse. A finished run there is unchanged.
        **options: Those of `label`.

    Raises:
        FaceworthError: If `label` fails, or another file would be overwritten.
    """
    list_path = filesystem.normalize_path(path)
    validate_output_file(list_path, "--out", None)  # A list may contain the user's edits.
    _validate_page_path(_get_page_path(list_path, 1))
    keep_directory = filesystem.normalize_path(keep) if keep else None
    with _open_run_directory(keep_directory) as directory:
        is_temporary = directory != keep_directory
        run = label(inputs, directory, report=False, allow_removal=is_temporary, **options)
        references = _read_references(directory)
        page_paths = _write_contact_sheet(directory, list_path) if run.has_images else []
    write_csv([references], list_path)
    return ReferenceFiles(len(references), page_paths)


def _read_references(output_directory: str) -> pa.Table:
    """Return the rows of the list: the usable references, sorted by subject."""
    tables = []
    for labels in iter_labels(output_directory):
        is_usable_reference = has_value(labels, "role", "reference") & has_value(labels, "status", "ok")
        tables.append(labels.select(_LIST_COLUMNS).filter(is_usable_reference))
    return pa.concat_tables(tables).sort_by([("dataset", "ascending"), ("subject", "ascending")])


def _write_contact_sheet(output_directory: str, list_path: str) -> list[str]:
    """Write the pages beside the list, and return their paths."""
    page_paths = []
    pages = render_contact_sheets(iter_labels(output_directory))
    for page_number, html in enumerate(pages, start=1):
        page_path = _get_page_path(list_path, page_number)
        _validate_page_path(page_path)
        filesystem.write_bytes(page_path, html.encode(), private=True)
        page_paths.append(page_path)
    return page_paths


def _get_page_path(list_path: str, page_number: int) -> str:
    stem, _ = posixpath.splitext(list_path)
    if page_number == 1:
        return f"{stem}-contact-sheet.html"
    return f"{stem}-contact-sheet-{page_number}.html"


def _validate_page_path(page_path: str) -> None:
    validate_output_file(page_path, "the contact sheet", OutputKind.CONTACT_SHEET)


@contextmanager
def _open_run_directory(keep_directory: str | None) -> Iterator[str]:
    """Yield the output directory in which to run `label`.

    If `keep_directory` has a finished run, that must not change. The new run then gets a temporary directory, which
    starts with copies of its embeddings, and whose new embeddings are copied back.
    """
    if not keep_directory:
        with tempfile.TemporaryDirectory() as directory:
            yield directory
    elif not find_run(keep_directory):
        yield keep_directory
    else:
        # Below `keep_directory`, because a cluster's workers can reach that storage
        directory = f"{keep_directory}/.references-{uuid.uuid4().hex[:12]}"
        try:
            write_owner(directory, "")
            copy_missing_shards(keep_directory, directory)
            yield directory
            copy_missing_shards(directory, keep_directory)
        finally:
            delete_directory(directory)
            filesystem.delete_files([f"{directory}/{OWNER_FILE}"])
