"""Selecting the photos and the pairs of subjects to review, and the photos to show beside them.

There are two passes over the label files. The first selects the suspects, and the second collects their subjects'
photos. Each holds one file, its bounded result, and one count for each duplicate subject.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.filesystem import parquet_files
from faceworth.report.ranks import rank_within_groups
from faceworth.schemas.columns import FLAGS, cast_to_schema, create_labels_schema
from faceworth.scoring.expectation import OUTLIER_THRESHOLD
from faceworth.storage.labels import find_excluded_rows, find_variants, has_flag, has_value, list_label_files
from faceworth.storage.run_reader import iter_labels_with_digests

EXAMPLES_PER_SUBJECT = 3  # The default number of references. Seven faces then fit into one row of the page.
MAX_PAIRED_IMAGES = 200_000  # A merge needs each image's id in the page. These are about 20 MB.

# A repeated photo needs no decision, because its best copy stays.
REVIEWED_FLAGS = tuple(flag for flag in FLAGS if flag != "duplicate_image")

_SUSPECT_FLAGS = ("wrong_subject", "weak_reference")  # They are on the photo that causes them.
_SEPARATOR = "\0"  # Between a data set's name, which cannot contain it, and a name in that data set
_DECISION_COLUMNS = (
    *("dataset", "sample_id", "subject", "role", "status", "label", "flags"),
    *("subject_similarity", "resembles_dataset", "resembles_subject"),
)
_CROP_COLUMNS = ("uri", "box", "landmarks", "image_digest")  # Only the second pass reads them.
_LABELS_SCHEMA = create_labels_schema(())
_PHOTO_SCHEMA = pa.schema([_LABELS_SCHEMA.field(name) for name in _DECISION_COLUMNS + _CROP_COLUMNS])
# Formats 1 and 2 have no similarity. There, a high label is what speaks against a flag.
_REVIEW_ORDER = [("_margin", "ascending"), ("label", "descending"), ("_image", "ascending")]
_EXAMPLE_ORDER = [
    ("_subject", "ascending"),
    ("_is_untrusted", "ascending"),
    ("_is_reference", "descending"),
    ("label", "descending"),
    ("_image", "ascending"),
]


class Subject(NamedTuple):
    """A subject's name, which is unique within its data set."""

    dataset: str
    name: str


class SubjectPair(NamedTuple):
    """Two subjects that seem to be one person. `smaller` has at most as many images in the run as `larger`."""

    smaller: Subject
    larger: Subject


@dataclass(frozen=True)
class Suspects:
    """What a review page shows. Its tables have rows of the labels, and no variants.

    Attributes:
        photos: The photos to decide on, the least certain first.
        omitted_photo_count: The number of further such photos, which exceed the limit.
        pairs: The pairs to decide on, those with the fewest images first.
        omitted_pair_count: The number of further pairs, which exceed a limit.
        examples: The best photos of each subject that `photos` and `pairs` name, in order.
        paired_images: The `dataset`, `sample_id`, `subject` and `flags` of every image of the subjects in `pairs`.
    """

    photos: pa.Table
    omitted_photo_count: int
    pairs: list[SubjectPair]
    omitted_pair_count: int
    examples: pa.Table
    paired_images: pa.Table


def select_suspects(output_directory: str, earlier_corrections: pa.Table, limit: int) -> Suspects:
    """Return at most `limit` photos and at most `limit` pairs of the run in `output_directory`.

    Args:
        output_directory: The output of `label`.
        earlier_corrections: The run's table from `read_corrections`.
        limit: The maximum number of photos, and of pairs.
    """
    corrected_keys = _join_names(earlier_corrections["labelled_dataset"], earlier_corrections["labelled_sample_id"])
    selection = _TableAccumulator(lambda photos: photos.sort_by(_REVIEW_ORDER).slice(0, limit))
    duplicates = _DuplicateSubjects()
    photo_count = 0
    for path in list_label_files(output_directory):
        photos = _select_photos(parquet_files.read_table(path, [*_DECISION_COLUMNS, "source_sample_id"]))
        duplicates.add_photos(photos)
        suspect_photos = photos.filter(_find_suspect_photos(photos, corrected_keys))
        photo_count += len(suspect_photos)
        selection.add_table(_append_margins(suspect_photos))

    selected_photos = selection.collect_table()
    pairs = duplicates.select_pairs(limit)
    collector = _PhotoCollector(selected_photos, pairs)
    if len(selected_photos) or pairs:
        for labels in iter_labels_with_digests(output_directory):
            collector.add_photos(_select_photos(labels))
    return Suspects(
        photos=_append_margins(collector.suspects.collect_table()).sort_by(_REVIEW_ORDER),
        omitted_photo_count=photo_count - len(selected_photos),
        pairs=pairs,
        omitted_pair_count=len(duplicates.links) - len(pairs),
        examples=collector.examples.collect_table(),
        paired_images=collector.paired_images.collect_table(),
    )


class _TableAccumulator:
    """Concatenates tables. It calls `reduce_table` whenever the rows have doubled, so that few sorts are needed."""

    def __init__(self, reduce_table: Callable[[pa.Table], pa.Table] = pa.Table.combine_chunks) -> None:
        self._reduce_table = reduce_table
        self._tables: list[pa.Table] = []
        self._added_row_count = 0  # Since the last reduction, whose result is the first table

    def add_table(self, table: pa.Table) -> None:
        """Append the rows of `table`."""
        if self._tables and len(table) == 0:
            return
        self._tables.append(table)
        self._added_row_count += len(table)
        if self._added_row_count > len(self._tables[0]):
            self._tables = [self.collect_table()]
            self._added_row_count = 0

    def collect_table(self) -> pa.Table:
        """Return the reduction of all rows. At least one table must have been added."""
        return self._reduce_table(pa.concat_tables(self._tables))


class _DuplicateSubjects:
    """The image count of each subject that is flagged `duplicate_subject`, and the links between those subjects."""

    def __init__(self) -> None:
        self.links: set[frozenset[Subject]] = set()
        self._image_counts: Counter[Subject] = Counter()

    def add_photos(self, photos: pa.Table) -> None:
        """Count the flagged rows of `photos`."""
        duplicates = photos.filter(has_flag(photos, "duplicate_subject"))
        for row in duplicates.group_by(["dataset", "subject"]).aggregate([([], "count_all")]).to_pylist():
            self._image_counts[Subject(row["dataset"], row["subject"])] += row["count_all"]

        # A `wrong_subject` row names the person in the photo, and not the alias of its subject.
        is_link = ~has_flag(duplicates, "wrong_subject") & np.asarray(duplicates["resembles_subject"].is_valid())
        link_columns = ["dataset", "subject", "resembles_dataset", "resembles_subject"]
        for row in duplicates.filter(is_link).group_by(link_columns).aggregate([]).to_pylist():
            subject = Subject(row["dataset"], row["subject"])
            alias = Subject(row["resembles_dataset"], row["resembles_subject"])
            self.links.add(frozenset([subject, alias]))

    def select_pairs(self, limit: int) -> list[SubjectPair]:
        """Return up to `limit` pairs. Those with the fewest images come first, because they have the least evidence."""
        pairs = [SubjectPair(*sorted(link, key=self._get_size_order)) for link in self.links]
        pairs.sort(key=lambda pair: (self._count_images(pair), pair))
        selected_pairs: list[SubjectPair] = []
        image_count = 0
        for pair in pairs[:limit]:
            image_count += self._count_images(pair)
            if selected_pairs and image_count > MAX_PAIRED_IMAGES:
                break
            selected_pairs.append(pair)
        return selected_pairs

    def _get_size_order(self, subject: Subject) -> tuple[int, Subject]:
        return self._image_counts[subject], subject

    def _count_images(self, pair: SubjectPair) -> int:
        return self._image_counts[pair.smaller] + self._image_counts[pair.larger]


class _PhotoCollector:
    """Collects the rows of the selected photos, the examples of their subjects, and the images of the pairs."""

    def __init__(self, selected_photos: pa.Table, pairs: list[SubjectPair]) -> None:
        self._suspect_keys = selected_photos["_image"].combine_chunks()
        self._paired_keys = _create_subject_keys(chain.from_iterable(pairs))
        resembled_keys = _join_names(selected_photos["resembles_dataset"], selected_photos["resembles_subject"])
        key_chunks = [*selected_photos["_subject"].chunks, *resembled_keys.chunks, self._paired_keys]
        self._shown_keys = pa.chunked_array(key_chunks).drop_null().unique()

        self.suspects = _TableAccumulator()
        self.examples = _TableAccumulator(_select_examples)
        self.paired_images = _TableAccumulator()
        self.add_photos(_select_photos(_PHOTO_SCHEMA.empty_table()))  # This sets the schema of each result.

    def add_photos(self, photos: pa.Table) -> None:
        """Keep those rows of `photos` that the page needs."""
        photos = photos.filter(pc.is_in(photos["_subject"], self._shown_keys))
        self.suspects.add_table(photos.filter(pc.is_in(photos["_image"], self._suspect_keys)))

        has_face = has_value(photos, "status", "ok") | has_value(photos, "status", "no_reference")
        candidates = photos.filter(has_face)
        is_reference = has_value(candidates, "role", "reference")
        # The probes of a wrong reference are flagged too, but they are the ones that show the subject.
        is_untrusted = has_flag(candidates, *_SUSPECT_FLAGS, "duplicate_image")
        candidates = candidates.append_column("_is_untrusted", pa.array(is_untrusted))
        self.examples.add_table(candidates.append_column("_is_reference", pa.array(is_reference)))

        paired = photos.filter(pc.is_in(photos["_subject"], self._paired_keys))
        self.paired_images.add_table(paired.select(["dataset", "sample_id", "subject", "flags"]))


def _select_photos(labels: pa.Table) -> pa.Table:
    """Return the rows that are neither variants nor excluded, with the keys `_image` and `_subject`."""
    is_photo = ~find_variants(labels) & ~find_excluded_rows(labels)
    photos = cast_to_schema(labels, _PHOTO_SCHEMA).filter(is_photo)
    photos = photos.append_column("_image", _join_names(photos["dataset"], photos["sample_id"]))
    return photos.append_column("_subject", _join_names(photos["dataset"], photos["subject"]))


def _find_suspect_photos(photos: pa.Table, corrected_keys: pa.ChunkedArray) -> np.ndarray:
    """Return a mask of the photos that are flagged themselves, or whose subject has no two photos that agree.

    In such a subject only the probes have a flag, although the reference is as likely to be the wrong photo. A
    correction clears flags but leaves the similarity, so `corrected_keys` tells which photos are settled.
    """
    is_dissimilar = photos["subject_similarity"].to_numpy() < OUTLIER_THRESHOLD
    is_involved = has_flag(photos, "wrong_reference") | has_value(photos, "role", "reference")
    is_disputed = is_dissimilar & is_involved
    if is_disputed.any():
        is_disputed &= ~np.asarray(pc.is_in(photos["_image"], corrected_keys))
    return has_flag(photos, *_SUSPECT_FLAGS) | is_disputed


def _append_margins(photos: pa.Table) -> pa.Table:
    """Return `photos` with the column `_margin`: the distance of each similarity from the flag's threshold."""
    margins = pc.abs(pc.subtract(photos["subject_similarity"], OUTLIER_THRESHOLD))
    return photos.append_column("_margin", margins)


def _select_examples(candidates: pa.Table) -> pa.Table:
    """Return each subject's unflagged references, and after them its best probes, up to EXAMPLES_PER_SUBJECT."""
    candidates = candidates.sort_by(_EXAMPLE_ORDER)
    return candidates.filter(rank_within_groups(candidates, ["_subject"]) < EXAMPLES_PER_SUBJECT)


def _join_names(datasets: pa.ChunkedArray, names: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(datasets, names, _SEPARATOR)


def _create_subject_keys(subjects: Iterable[Subject]) -> pa.Array:
    return pa.array([_SEPARATOR.join(subject) for subject in subjects], pa.string())
