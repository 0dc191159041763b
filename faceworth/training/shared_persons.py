"""Keeping one run's test persons out of the training rows of other runs. Within a run, `split` already does that."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pyarrow as pa

from faceworth.evaluation.persons import ALIAS_COLUMNS, Link, identify_persons, list_alias_links
from faceworth.evaluation.training_digest import NO_KEY, hash_personal_names, parse_image_keys
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.run import Calibration, Run
from faceworth.scoring.embeddings import has_embedding
from faceworth.storage.labels import find_excluded_rows, find_variants, has_flag, has_value
from faceworth.storage.run_reader import RunReader, hash_subjects

SUBJECT_HASH_SEED = 0

# Two subjects are one person if their mean score is at least halfway from a non-mated pair's to a mated pair's,
_MIN_NORMALIZED_SIMILARITY = 0.5
# and if a subject's nearest other person exceeds it with at most this probability. A false match costs little.
_FALSE_MATCH_PROBABILITY = 0.01
_TILE_SUBJECTS = 1024  # Bounds the matrix of scores


@dataclass(frozen=True)
class _Centroids:
    """The mean embedding of each of some subjects."""

    subjects: np.ndarray  # Their hashes, sorted
    means: np.ndarray  # Of each subject's unit embeddings, so that a dot product is a mean score


@dataclass(frozen=True)
class _SharedComparator:
    """One network that two runs have embedded with, under their names for it."""

    small_run_name: str
    large_run_name: str
    calibration: Calibration


def find_leaking_subjects(readers: Sequence[RunReader]) -> list[np.ndarray]:
    """Return for each run the hashes of the subjects that are not in its test split, but whose person is in one."""
    if len(readers) < 2:
        return [np.zeros(0, np.uint64) for _ in readers]
    subject_tables = [_read_subjects(reader) for reader in readers]
    all_subjects = pa.concat_tables(subject_tables)
    persons = identify_persons(all_subjects["_subject"].to_numpy(), _link_subjects(readers))
    is_test_subject = has_value(all_subjects, "split", "test")
    is_leaking = np.isin(persons, persons[is_test_subject]) & ~is_test_subject

    leaking_subjects = []
    start = 0
    for subject_table in subject_tables:
        stop = start + len(subject_table)
        leaking_subjects.append(subject_table["_subject"].filter(is_leaking[start:stop]).to_numpy())
        start = stop
    return leaking_subjects


def _link_subjects(readers: Sequence[RunReader]) -> set[Link]:
    """Return links that connect the subjects of one person, by their embeddings, aliases, names and photos."""
    links: set[Link] = set()
    trusts_all_names = False
    readers_by_size = sorted(readers, key=lambda reader: reader.run.counts["subjects"])
    for small, large in itertools.combinations(readers_by_size, 2):
        comparator = _find_shared_comparator(small.run, large.run)
        if comparator:
            links.update(_link_similar_subjects(small, large, comparator))
        else:
            trusts_all_names = True  # Nothing can distinguish two subjects named 001.
    for reader in readers:
        for labels in _iter_photos(reader):
            links.update(list_alias_links(labels, SUBJECT_HASH_SEED))
            links.update(_link_names_and_photos(labels, trusts_all_names))
    return links


def _iter_photos(reader: RunReader) -> Iterator[pa.Table]:
    """Yield the rows that show their subject, with its hash as `_subject`."""
    columns = [*ALIAS_COLUMNS, "split", "status", "error", *reader.run.variant_columns]
    if reader.run.format_version > 1:
        columns.append("image_digest")
    for labels in reader.iter_tables(columns):
        has_face = np.asarray(labels["error"].is_null())
        has_subject = np.asarray(labels["subject"].is_valid())
        is_rejected = find_excluded_rows(labels) | has_flag(labels, "wrong_subject")
        photos = labels.filter(has_face & has_subject & ~is_rejected & ~find_variants(labels))
        subject_hashes = hash_subjects(photos, SUBJECT_HASH_SEED)
        yield photos.append_column("_subject", pa.array(subject_hashes))


def _read_subjects(reader: RunReader) -> pa.Table:
    """Return one row for each `_subject`, with its `split`."""
    columns = ["_subject", "split"]
    tables = [labels.group_by(columns).aggregate([]) for labels in _iter_photos(reader)]
    return pa.concat_tables(tables).group_by(columns).aggregate([])


def _link_names_and_photos(labels: pa.Table, trusts_all_names: bool) -> Iterator[Link]:
    """Link each subject to a key of its name and of one of its photos, which other runs' subjects may share."""
    name_keys = hash_personal_names(labels)
    if trusts_all_names:
        literal_name_keys = hash_keys("name", labels["subject"].to_pylist())
        name_keys = np.where(name_keys == NO_KEY, literal_name_keys, name_keys)
    keys = pa.table({"subject": labels["_subject"], "name": name_keys, "photo": parse_image_keys(labels)})
    subject_keys = keys.group_by("subject").aggregate([("name", "min"), ("photo", "min")])
    for row in subject_keys.to_pylist():
        for key in (row["name_min"], row["photo_min"]):
            if key != NO_KEY:
                yield row["subject"], key


def _find_shared_comparator(small: Run, large: Run) -> _SharedComparator | None:
    """Return the comparator of both runs that separates subjects best, or None if they share none."""
    candidates = []
    for small_name, large_name in itertools.product(small.comparators, large.comparators):
        if _identify_network(small, small_name) == _identify_network(large, large_name):
            calibrations = [small.calibration[small_name], large.calibration[large_name]]
            weaker_calibration = min(calibrations, key=lambda calibration: calibration.mated_mean)
            candidates.append(_SharedComparator(small_name, large_name, weaker_calibration))
    return max(candidates, key=lambda candidate: candidate.calibration.d_prime, default=None)


def _identify_network(run: Run, name: str) -> tuple[str, str | None]:
    """Return all that determines the embeddings of the comparator `name`: its weights and its input convention."""
    comparator = run.comparators[name]
    weights = comparator["sha256"] or comparator["kind"]
    return weights, comparator.get("preprocess")


def _link_similar_subjects(small: RunReader, large: RunReader, comparator: _SharedComparator) -> Iterator[Link]:
    """Compare every subject of `small`, in memory, with those in each file of labels of `large`."""
    known = _compute_centroids(small, comparator.small_run_name, _iter_photos(small), _read_subjects(small))
    for labels in _iter_photos(large):
        queries = _compute_centroids(large, comparator.large_run_name, [labels], labels)
        yield from _match_centroids(queries, known, comparator.calibration)


def _match_centroids(queries: _Centroids, known: _Centroids, calibration: Calibration) -> Iterator[Link]:
    """Yield each pair of a query and a known subject whose mean score shows that they are one person."""
    min_excess = _MIN_NORMALIZED_SIMILARITY * (calibration.mated_mean - calibration.non_mated_mean)
    pair_false_match_probability = _FALSE_MATCH_PROBABILITY / max(len(known.subjects), 1)
    z_score = -NormalDist().inv_cdf(pair_false_match_probability)
    max_unit_noise = z_score * calibration.non_mated_variance**0.5
    query_lengths = np.linalg.norm(queries.means, axis=1)
    for start in range(0, len(known.subjects), _TILE_SUBJECTS):
        tile_subjects = known.subjects[start : start + _TILE_SUBJECTS]
        tile_means = known.means[start : start + _TILE_SUBJECTS]
        tile_lengths = np.linalg.norm(tile_means, axis=1)
        excess = queries.means @ tile_means.T - calibration.non_mated_mean
        rows, columns = np.nonzero(excess > min_excess)
        # The noise of a mean score is proportional to the lengths of both means.
        max_noise = max_unit_noise * query_lengths[rows] * tile_lengths[columns]
        is_match = excess[rows, columns] > max_noise
        matched_queries = queries.subjects[rows[is_match]]
        matched_subjects = tile_subjects[columns[is_match]]
        yield from zip(matched_queries.tolist(), matched_subjects.tolist(), strict=True)


def _compute_centroids(
    reader: RunReader, comparator_name: str, tables: Iterable[pa.Table], subject_table: pa.Table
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
