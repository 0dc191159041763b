"""faceworth references"""

import posixpath
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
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


def write_reference_list(
    inputs: Any, path: PathLike, *, keep: PathLike | None = None, **options: Any
) -> tuple[int, list[str]]:
    """Select references and write them as a list. Return their number and the paths of the contact sheet's pages.

    With `keep`, the embeddings remain in that directory, where `label` reuses them. A finished run there is unchanged.
    """
    target = filesystem.normalize_path(path)
    stem = posixpath.splitext(target)[0] + "-contact-sheet"
    validate_output_file(target, "--out", None)  # A list may contain the user's edits.
    validate_output_file(f"{stem}.html", "the contact sheet", OutputKind.CONTACT_SHEET)
    keep_directory = filesystem.normalize_path(keep) if keep else None
    with _open_run_directory(keep_directory) as directory:
        run = label(inputs, directory, report=False, allow_removal=directory != keep_directory, **options)
        references = pa.concat_tables(
            labels.filter(has_value(labels, "role", "reference") & has_value(labels, "status", "ok"))
            for labels in iter_labels(directory)
        )
        page_paths = []
        for page_number, html in enumerate(render_contact_sheets(iter_labels(directory)) if run.has_images else (), 1):
            page_paths.append(f"{stem}.html" if page_number == 1 else f"{stem}-{page_number}.html")
            validate_output_file(page_paths[-1], "the contact sheet", OutputKind.CONTACT_SHEET)
            filesystem.write_bytes(page_paths[-1], html.encode(), private=True)
    references = references.sort_by([("dataset", "ascending"), ("subject", "ascending")])
    write_csv([references.select(["dataset", "subject", "sample_id", "portrait_misses", "flags"])], target)
    return len(references), page_paths


@contextmanager
def _open_run_directory(keep: str | None) -> Iterator[str]:
    """Yield where to label. Beside a finished run, that is a temporary one, which exchanges only shards with it."""
    if not keep:
        with tempfile.TemporaryDirectory() as directory:
            yield directory
    elif not find_run(keep):
        yield keep
    else:
        directory = f"{keep}/.references-{uuid.uuid4().hex[:12]}"  # On storage that a cluster's workers can reach
        try:
            write_owner(directory, "")
            copy_missing_shards(keep, directory)
            yield directory
            copy_missing_shards(directory, keep)
        finally:
            delete_directory(directory)
            filesystem.delete_files([f"{directory}/{OWNER_FILE}"])
