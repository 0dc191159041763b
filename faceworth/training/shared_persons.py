"""Keeping each person in one split, across several runs. Within one run, the labels' `split` already does that."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.evaluation.persons import ALIAS_COLUMNS, Link, identify_persons, list_alias_links
from faceworth.evaluation.training_digest import NO_KEY, hash_personal_names, parse_image_keys
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.options import SPLITS
from faceworth.schemas.run import Calibration, Run
from faceworth.scoring.embeddings import has_embedding
from faceworth.storage.labels import find_variants, has_flag
from faceworth.storage.run_reader import RunReader, hash_subjects

SUBJECT_HASH_SEED = 0

# Two subjects are one person if their mean score is at least halfway from a non-mated pair's to a mated pair's,
_MIN_NORMALIZED_SIMILARITY = 0.5
# and if a subject's nearest other person exceeds it with at most this probability. A false match costs little.
_FALSE_MATCH_PROBABILITY = 0.01
_TILE_SUBJECTS = 1024  # Bounds the matrix of scores


@dataclass(frozen=True)
class _Centroids:
    subjects: np.ndarray  # Their hashes, sorted
    means: np.ndarray  # Of each subject's unit embeddings, so that a dot product is a mean score


@dataclass(frozen=True)
class _SharedComparator:
    """One network that two runs have embedded with, under their names for it."""

    left_name: str
    right_name: str
    calibration: Calibration


def find_leaking_subjects(readers: Sequence[RunReader]) -> list[np.ndarray]:
    """Return for each run the hashes of the subjects whose person has a later split in any run.

    So a person stays only in `test` if any run tests on them, and otherwise in `validation` before `train`.
    """
    if len(readers) < 2:
        return [np.zeros(0, np.uint64) for _ in readers]
    links: set[Link] = set()
    trusts_all_names = False
    for left, right in itertools.combinations(sorted(readers, key=lambda reader: reader.run.counts["subjects"]), 2):
        comparator = _find_shared_comparator(left.run, right.run)
        if comparator:
            links.update(_link_similar_subjects(left, right, comparator))
        else:
            trusts_all_names = True  # Nothing can tell two subjects named 001 apart.

    split_tables = []
    for reader in readers:
        split_tables.append(_read_splits(reader))
        for labels in _iter_photos(reader):
            links.update(list_alias_links(labels, SUBJECT_HASH_SEED))
            links.update(_link_names_and_photos(labels, trusts_all_names))
    splits = pa.concat_tables(split_tables)
    split_indices = splits["split_index"].to_numpy()
    persons = np.unique(identify_persons(splits["_subject"].to_numpy(), links), return_inverse=True)[1]
    last_split_indices = np.zeros(len(splits), split_indices.dtype)
    np.maximum.at(last_split_indices, persons, split_indices)
    masks = np.split(split_indices < last_split_indices[persons], np.cumsum(list(map(len, split_tables)))[:-1])
    return [table["_subject"].to_numpy()[mask] for table, mask in zip(split_tables, masks, strict=True)]


def _iter_photos(reader: RunReader) -> Iterator[pa.Table]:
    """Yield the rows that show their subject, with its hash as `_subject`."""
    columns = [*ALIAS_COLUMNS, "split", "error", *reader.run.variant_columns]
    if reader.run.format_version > 1:
        columns.append("image_digest")
    for labels in reader.iter_tables(columns):
        has_face_and_subject = np.asarray(labels["error"].is_null()) & np.asarray(labels["subject"].is_valid())
        labels = labels.filter(has_face_and_subject & ~find_variants(labels) & ~has_flag(labels, "wrong_subject"))
        yield labels.append_column("_subject", pa.array(hash_subjects(labels, SUBJECT_HASH_SEED)))


def _read_splits(reader: RunReader) -> pa.Table:
    """Return each `_subject` and the index of its split."""
    tables = (labels.group_by(["_subject", "split"]).aggregate([]) for labels in _iter_photos(reader))
    splits = pa.concat_tables(tables).group_by(["_subject", "split"]).aggregate([])
    return splits.append_column("split_index", pc.index_in(splits["split"], pa.array(SPLITS)).fill_null(0))


def _link_names_and_photos(labels: pa.Table, trusts_all_names: bool) -> Iterator[Link]:
    """Link each subject to a key of its name and of one of its photos, which other runs' subjects may share."""
    names = hash_personal_names(labels)
    if trusts_all_names:
        names = np.where(names == NO_KEY, hash_keys("name", labels["subject"].to_pylist()), names)
    keys = pa.table({"subject": labels["_subject"], "name": names, "photo": parse_image_keys(labels)})
    for row in keys.group_by("subject").aggregate([("name", "min"), ("photo", "min")]).to_pylist():
        yield from ((row["subject"], key) for key in (row["name_min"], row["photo_min"]) if key != NO_KEY)


def _find_shared_comparator(left: Run, right: Run) -> _SharedComparator | None:
    """Return the comparator of both runs that separates subjects best."""
    candidates = []
    for left_name, right_name in itertools.product(left.comparators, right.comparators):
        if _identify_network(left, left_name) == _identify_network(right, right_name):
            calibrations = left.calibration[left_name], right.calibration[right_name]
            candidates.append(_SharedComparator(left_name, right_name, min(calibrations, key=lambda c: c.mated_mean)))
    return max(candidates, key=lambda candidate: candidate.calibration.d_prime, default=None)


def _identify_network(run: Run, name: str) -> tuple[str, str | None]:
    comparator = run.comparators[name]
    return comparator["sha256"] or comparator["kind"], comparator.get("preprocess")


def _link_similar_subjects(small: RunReader, large: RunReader, comparator: _SharedComparator) -> Iterator[Link]:
    """Compare every subject of `small`, in memory, with those in each file of labels of `large`."""
    calibration = comparator.calibration
    known = _compute_centroids(small, comparator.left_name, _iter_photos(small), _read_splits(small))
    min_excess = _MIN_NORMALIZED_SIMILARITY * (calibration.mated_mean - calibration.non_mated_mean)
    z_score = -NormalDist().inv_cdf(_FALSE_MATCH_PROBABILITY / max(len(known.subjects), 1))
    # The noise of a mean score is proportional to the lengths of both means.
    known_noise = z_score * calibration.non_mated_variance**0.5 * np.linalg.norm(known.means, axis=1)
    for labels in _iter_photos(large):
        centroids = _compute_centroids(large, comparator.right_name, iter([labels]), labels)
        lengths = np.linalg.norm(centroids.means, axis=1)
        for start in range(0, len(known.subjects), _TILE_SUBJECTS):
            tile = slice(start, start + _TILE_SUBJECTS)
            excess = centroids.means @ known.means[tile].T - calibration.non_mated_mean
            rows, columns = np.nonzero(excess > min_excess)
            is_match = excess[rows, columns] > lengths[rows] * known_noise[tile][columns]
            known_subjects = known.subjects[tile][columns[is_match]]
            yield from zip(centroids.subjects[rows[is_match]].tolist(), known_subjects.tolist(), strict=True)


def _compute_centroids(
    reader: RunReader, comparator_name: str, tables: Iterator[pa.Table], subject_table: pa.Table
) -> _Centroids:
    """Return the centroid of each `_subject` of `subject_table`, from the rows of `tables`."""
    subjects = np.unique(subject_table["_subject"].to_numpy())
    sums = np.zeros((len(subjects), reader.run.dimensions[comparator_name]), np.float32)
    counts = np.zeros(len(subjects), np.float32)
    for labels in tables:
        embeddings = reader.read_embeddings(comparator_name, labels["_row"].to_numpy())
        indices = np.searchsorted(subjects, labels["_subject"].to_numpy())
        np.add.at(sums, indices, embeddings)
        np.add.at(counts, indices, has_embedding(embeddings))
    return _Centroids(subjects, sums / np.maximum(counts, 1)[:, None])
