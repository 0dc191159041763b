"""Merging duplicate subjects into persons, from the labels alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from faceworth.schemas.columns import cast_to_schema, create_labels_schema
from faceworth.scoring.groups import find_first_members
from faceworth.storage.label_parts import LabelPart
from faceworth.storage.labels import has_flag

_ID_SEPARATOR = "\0"  # No data set's name contains it.
_LINK_COLUMNS = ["dataset", "subject", "flags", "resembles_dataset", "resembles_subject"]


class AliasPhoto(NamedTuple):
    """An exported photo of a duplicate subject. Of two with the same bytes, the one that sorts first is kept."""

    is_probe: bool
    row_id: str
    subject_id: str
    image_digest: str


@dataclass
class SubjectScan:
    """The subjects of some label files. An id is a data set's name joined with a subject or a `sample_id`."""

    subject_ids: set[str] = field(default_factory=set)  # Of the exported rows
    alias_links: set[tuple[str, str]] = field(default_factory=set)  # Pairs of subjects that are one person
    alias_photos: list[AliasPhoto] = field(default_factory=list)

    def update(self, other: "SubjectScan") -> None:
        """Add the subjects of other label files."""
        self.subject_ids |= other.subject_ids
        self.alias_links |= other.alias_links
        self.alias_photos += other.alias_photos


def create_ids(datasets: pa.ChunkedArray, names: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return for each subject or `sample_id` in `names` a string that is unique across data sets."""
    return pc.binary_join_element_wise(datasets, names, _ID_SEPARATOR)


def get_subject(subject_id: str) -> str:
    """Return the subject without its data set."""
    return subject_id.partition(_ID_SEPARATOR)[2]


def scan_subjects(part: LabelPart, rows: pa.Table) -> SubjectScan:
    """Return the subjects of `rows`, which are exported from `part`, and the links among all of its rows."""
    subject_ids = create_ids(rows["dataset"], rows["subject"]).unique().to_pylist()
    return SubjectScan(set(subject_ids), _read_alias_links(part), _list_alias_photos(rows))


def find_persons(scan: SubjectScan) -> dict[str, str]:
    """Return for each exported subject's id the lowest exported id that a chain of links connects it to."""
    linked_ids = sorted({subject_id for link in scan.alias_links for subject_id in link})
    indices = {subject_id: index for index, subject_id in enumerate(linked_ids)}
    index_pairs = [(indices[left], indices[right]) for left, right in scan.alias_links]
    group_indices = find_first_members(len(linked_ids), index_pairs)

    person_ids = {subject_id: subject_id for subject_id in scan.subject_ids}
    first_ids: dict[int, str] = {}
    for subject_id, group_index in zip(linked_ids, group_indices.tolist(), strict=True):
        if subject_id in person_ids:
            person_ids[subject_id] = first_ids.setdefault(group_index, subject_id)
    return person_ids


def find_repeated_rows(photos: Iterable[AliasPhoto], person_ids: Mapping[str, str]) -> list[str]:
    """Return the ids of the rows whose bytes another alias of the same person has too, except for one of each."""
    kept_photos = set()
    repeated_row_ids = []
    for photo in sorted(photos):
        person_and_digest = (person_ids[photo.subject_id], photo.image_digest)
        if person_and_digest in kept_photos:
            repeated_row_ids.append(photo.row_id)
        kept_photos.add(person_and_digest)
    return repeated_row_ids


def _read_alias_links(part: LabelPart) -> set[tuple[str, str]]:
    labels_schema = create_labels_schema(())
    link_schema = pa.schema([labels_schema.field(name) for name in _LINK_COLUMNS])
    labels = cast_to_schema(part.read_rows(_LINK_COLUMNS), link_schema)
    # With `wrong_subject`, the resembled subject is the person in the photo, and not an alias.
    labels = labels.filter(has_flag(labels, "duplicate_subject") & ~has_flag(labels, "wrong_subject"))
    subject_ids = create_ids(labels["dataset"], labels["subject"])
    alias_ids = create_ids(labels["resembles_dataset"], labels["resembles_subject"])
    links = pa.table({"subject_id": subject_ids, "alias_id": alias_ids}).drop_null()
    return set(zip(links["subject_id"].to_pylist(), links["alias_id"].to_pylist(), strict=True))


def _list_alias_photos(rows: pa.Table) -> list[AliasPhoto]:
    rows = rows.filter(has_flag(rows, "duplicate_subject"))
    columns = {
        "is_probe": pc.equal(rows["role"], "probe"),
        "row_id": create_ids(rows["dataset"], rows["sample_id"]),
        "subject_id": create_ids(rows["dataset"], rows["subject"]),
        "image_digest": rows["image_digest"],
    }
    return [AliasPhoto(**values) for values in pa.table(columns).drop_null().to_pylist()]
