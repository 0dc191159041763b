"""A user's list of references: ids or paths, with or without their subjects."""

import posixpath
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth import filesystem
from faceworth.filesystem.csv_files import ESCAPED_FORMULA_PATTERN
from faceworth.filesystem.directories import find_spelling
from faceworth.filesystem.prefetch import prefetch
from faceworth.readers.layouts import get_layout
from faceworth.readers.tables import read_batches
from faceworth.schemas.columns import normalize_text
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Job
from faceworth.storage.write_guard import resolve_links

_IMAGE_COLUMNS = ("sample_id", "uri", "path", "file", "filename", "file_name", "image", "template_image", "reference")
_SUBJECT_COLUMNS = ("subject", "subject_id", "user", "identity")


@dataclass(frozen=True)
class ReferenceEntry:
    row_label: int | str
    dataset: str  # Empty if the list has no such column, as is `subject`
    subject: str
    image: str


def normalize_sample_path(path: str) -> str:
    """Return `path` as a sample_id spells it: with forward slashes, in composed Unicode, without a leading `./`."""
    return normalize_text(path.replace("\\", "/")).removeprefix("./")


class ReferenceList:
    """The list at `path`. It is empty if `path` is None."""

    def __init__(self, path: str | None) -> None:
        self.entries: list[ReferenceEntry] = []
        self._indices: dict[tuple[str, str, str], int] = {}
        self._entries_by_image: dict[tuple[str, str], ReferenceEntry] = {}
        is_header = set(_IMAGE_COLUMNS).intersection
        for batch in read_batches(path, is_header, "sample_id", lambda _: ("\t", ["sample_id"])) if path else ():
            empty = [""] * len(batch.table)
            columns = (batch.get_strings(*names) or empty for names in (("dataset",), _SUBJECT_COLUMNS, _IMAGE_COLUMNS))
            for row_label, *cells in zip(batch.row_labels, *columns, strict=True):
                dataset, subject, image = map(_unescape_formula, cells)
                key = normalize_text(dataset), normalize_text(subject), normalize_sample_path(image)
                if image and not image.startswith("# ") and key not in self._indices:
                    self._indices[key] = len(self.entries)
                    self.entries.append(ReferenceEntry(row_label, *key))
                    self._entries_by_image[key[0], key[2]] = self.entries[-1]
        if path and not self.entries:
            raise FaceworthError(f"{path} lists no references")

    def find_entries(self, dataset: str, subjects: pa.Array, samples: pa.Table) -> np.ndarray:
        """Return each sample's entry index, or -1. An entry is a sample's id or URI, or its subject and file name."""
        entry_indices = np.full(len(samples), -1, np.int32)
        if not self.entries:
            return entry_indices
        sample_ids = samples["sample_id"].to_pylist()
        uris = samples["uri"].to_pylist() if "uri" in samples.column_names else sample_ids
        for row, (subject, sample_id, uri) in enumerate(zip(subjects.to_pylist(), sample_ids, uris, strict=True)):
            name = normalize_sample_path(sample_id)
            uri = normalize_sample_path(uri or "")
            forms = [("", name), (subject, name), (subject, posixpath.basename(name)), ("", uri), (subject, uri)]
            keys = ((scope, *form) for form in forms for scope in ("", dataset))
            entry_indices[row] = next((self._indices[key] for key in keys if key in self._indices), -1)
            entry = self._entries_by_image.get((dataset, name)) or self._entries_by_image.get(("", name))
            if entry_indices[row] < 0 and entry:
                raise FaceworthError(
                    f"the reference list, row {entry.row_label}: {name} has the subject {entry.subject!r}, but in this "
                    f"run it has {subject!r}. Pass the --subject and --layout that the list was made with"
                )
        return entry_indices

    def count_skipped_entries(self, job: Job, matched_indices: Collection[int], subjects: pa.Table) -> int:
        """Return the number of entries whose subject is not in `subjects`.

        Raises:
            FaceworthError: If an entry's subject is present but its image is not, or if its file exists in an input.
        """
        unmatched = [entry for index, entry in enumerate(self.entries) if index not in matched_indices]
        if not unmatched:
            return 0
        known_subjects = set(zip(subjects["dataset"].to_pylist(), subjects["subject"].to_pylist(), strict=True))
        patterns = {(s.dataset, job.options.subject or get_layout(s.layout).sample_pattern) for s in job.inputs}
        for entry, path in zip(unmatched, self._find_existing_files(job, unmatched), strict=True):
            if path:
                raise FaceworthError(
                    f"{job.label_options.reference_list}, row {entry.row_label}: {path} exists but matches no sample. "
                    "List it by its sample_id, under the dataset name of this run"
                )
            for dataset, pattern in patterns:
                possible_subjects = {(dataset, subject) for subject in _infer_subjects(entry, pattern)}
                if entry.dataset in ("", dataset) and not known_subjects.isdisjoint(possible_subjects):
                    raise FaceworthError(
                        f"{job.label_options.reference_list}, row {entry.row_label}: "
                        f"{entry.image} is not among its subject's images"
                    )
        return len(unmatched)

    def _find_existing_files(self, job: Job, entries: list[ReferenceEntry]) -> Iterator[str | None]:
        """Yield for each entry the path at which it exists in an input directory, or None."""
        other_datasets = {entry.dataset for entry in self.entries} - {""}
        sources = [source for source in job.inputs if source.kind == "folder"]
        list_directory = posixpath.dirname(job.label_options.reference_list or "")

        def find_file(entry: ReferenceEntry) -> str | None:
            for source in sources:
                if source.dataset == entry.dataset or source.dataset not in other_datasets:
                    for base in (source.path, posixpath.dirname(source.path), list_directory):
                        path = resolve_links(find_spelling(posixpath.join(base, entry.image)))
                        if path.startswith(f"{resolve_links(source.path)}/") and filesystem.is_file(path):
                            return path
            return None

        return prefetch(find_file, entries, filesystem.get_io_concurrency(job.inputs[0].path))


def _infer_subjects(entry: ReferenceEntry, subject_pattern: str) -> list[str]:
    if entry.subject:
        return [entry.subject]
    match = re.search(subject_pattern, entry.image)
    return list(filter(None, [match[1] if match else "", posixpath.basename(posixpath.dirname(entry.image))]))


def _unescape_formula(cell: str) -> str:
    """Remove the apostrophe with which `write_csv` stops a spreadsheet from evaluating a cell."""
    return re.sub(ESCAPED_FORMULA_PATTERN, r"\1", cell)
