"""A user's list of references: ids or paths, with or without their subjects."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth.filesystem.csv_files import ESCAPED_FORMULA_PATTERN
from faceworth.readers.column_aliases import IMAGE_ID_COLUMNS, SUBJECT_COLUMNS
from faceworth.readers.tables import read_batches
from faceworth.schemas.columns import normalize_text
from faceworth.schemas.errors import FaceworthError

_NO_ENTRY = -1
_COMMENT_PREFIX = "# "
_ESCAPED_FORMULA = re.compile(ESCAPED_FORMULA_PATTERN)
# `template_image` and `user` are the columns of FaceQnet's list.
_IMAGE_COLUMNS = (*IMAGE_ID_COLUMNS, "template_image", "reference")
_SUBJECT_COLUMNS = (*SUBJECT_COLUMNS, "user")


@dataclass(frozen=True)
class ReferenceEntry:
    """One row of the list, with normalised values."""

    row_label: int | str
    dataset: str  # Empty if the list has no such column, as is `subject`
    subject: str
    image: str


class ReferenceList:
    """The distinct entries of the list at `path`. There are none if `path` is None.

    Raises:
        FaceworthError: If the file is missing, invalid or empty.
    """

    def __init__(self, path: str | None) -> None:
        self.entries: list[ReferenceEntry] = []
        self._indices: dict[tuple[str, str | None, str], int] = {}  # By data set, subject and image
        self._entries_by_image: dict[tuple[str, str], ReferenceEntry] = {}  # By data set and image
        if not path:
            return
        for entry in _read_entries(path):
            self._add_entry(entry)
        if not self.entries:
            raise FaceworthError(f"{path} lists no references")

    def find_entries(self, dataset: str, subjects: pa.Array, samples: pa.Table) -> np.ndarray:
        """Return the index of each sample's entry, or -1.

        An entry matches a sample's id or URI, or its subject and file name.

        Raises:
            FaceworthError: If an entry has a sample's id but another subject.
        """
        entry_indices = np.full(len(samples), _NO_ENTRY, np.int32)
        if not self.entries:
            return entry_indices
        sample_ids = samples["sample_id"].to_pylist()
        uris = samples["uri"].to_pylist() if "uri" in samples.column_names else sample_ids
        for row, (subject, sample_id, uri) in enumerate(zip(subjects.to_pylist(), sample_ids, uris, strict=True)):
            normalized_id = normalize_sample_path(sample_id)
            normalized_uri = normalize_sample_path(uri or "")
            entry_index = self._find_entry(dataset, subject, normalized_id, normalized_uri)
            if entry_index is None:
                self._reject_other_subject(dataset, subject, normalized_id)
            else:
                entry_indices[row] = entry_index
        return entry_indices

    def _add_entry(self, entry: ReferenceEntry) -> None:
        key = (entry.dataset, entry.subject, entry.image)
        if key in self._indices:
            return
        self._indices[key] = len(self.entries)
        self._entries_by_image[entry.dataset, entry.image] = entry
        self.entries.append(entry)

    def _find_entry(self, dataset: str, subject: str | None, sample_id: str, uri: str) -> int | None:
        """Return the index of the first entry that matches a sample. An entry may omit its data set or subject."""
        file_name = posixpath.basename(sample_id)
        candidates = [("", sample_id), (subject, sample_id), (subject, file_name), ("", uri), (subject, uri)]
        for entry_subject, image in candidates:
            for entry_dataset in ("", dataset):
                key = (entry_dataset, entry_subject, image)
                if key in self._indices:
                    return self._indices[key]
        return None

    def _reject_other_subject(self, dataset: str, subject: str | None, sample_id: str) -> None:
        """Raise FaceworthError if the list has the id of a sample that matches no entry."""
        entry = self._entries_by_image.get((dataset, sample_id)) or self._entries_by_image.get(("", sample_id))
        if entry is not None:
            raise FaceworthError(
                f"the reference list, row {entry.row_label}: {sample_id} has the subject {entry.subject!r}, but in "
                f"this run it has {subject!r}. Pass the --subject and --layout that the list was made with"
            )


def normalize_sample_path(path: str) -> str:
    """Return `path` as a sample_id has it: with forward slashes, in composed Unicode, without a leading `./`."""
    return normalize_text(path.replace("\\", "/")).removeprefix("./")


def _read_entries(path: str) -> Iterator[ReferenceEntry]:
    """Yield each row that has an image and is not a comment."""
    for batch in read_batches(path, _is_header, "sample_id", _infer_header):
        datasets = batch.get_strings_or_empty("dataset")
        subjects = batch.get_strings_or_empty(*_SUBJECT_COLUMNS)
        images = batch.get_strings_or_empty(*_IMAGE_COLUMNS)
        for row_label, dataset, subject, image in zip(batch.row_labels, datasets, subjects, images, strict=True):
            if not image or image.startswith(_COMMENT_PREFIX):
                continue
            yield ReferenceEntry(
                row_label,
                dataset=normalize_text(_unescape_formula(dataset)),
                subject=normalize_text(_unescape_formula(subject)),
                image=normalize_sample_path(_unescape_formula(image)),
            )


def _is_header(names: set[str]) -> bool:
    return not names.isdisjoint(_IMAGE_COLUMNS)


def _infer_header(_first_line: str) -> tuple[str, list[str]]:
    """Return the delimiter and the columns of a list without a header, which has one id or path on each line."""
    return "\t", ["sample_id"]


def _unescape_formula(cell: str) -> str:
    """Remove the apostrophe with which `write_csv` stops a spreadsheet from evaluating a cell."""
    return _ESCAPED_FORMULA.sub(r"\1", cell)
