"""Searching all subjects for each one's duplicates, and for the subject that each outlier shows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsList

from faceworth.filesystem.prefetch import prefetch
from faceworth.inference.hardware import get_cpu_count, select_gpus
from faceworth.planning.subject_checks import validate_duplicate_subjects
from faceworth.schemas.job import Job
from faceworth.schemas.stages import MatchedRun, ResolvedRun
from faceworth.scoring.groups import PEOPLE_SCHEMA, group_people, reduce_pairs
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.matching import SubjectSearch
from faceworth.scoring.sketches import CandidateFinder, find_candidates
from faceworth.storage.gallery import GalleryTable, ShardKind
from faceworth.storage.progress import Stage
from faceworth.storage.work_directory import WorkFile
from faceworth.transforms.fan_out import DataclassTransform, MapTasks
from faceworth.transforms.range_tasks import BLAS_LIMIT, RangeFiles, RangeFn

_QUERIES_PER_TILE = 16384  # About as many embeddings as a partition has
_QUERIES_PER_THREAD = 1024  # Enough to make the conversion of the targets to float32 negligible
_MIN_GPU_SUBJECTS = 20_000  # A CPU searches fewer in less time than torch needs to start.


@dataclass(frozen=True)
class Tile:
    """Consecutive ranges whose centroids and outliers one task searches for."""

    range_names: tuple[str, ...]
    image_count: int


@dataclass(eq=False)
class MatchSubjects(DataclassTransform):
    """ResolvedRun -> MatchedRun. A task has one tile in memory, and reads the subjects one shard at a time."""

    accelerator: str | None = None

    def expand(self, runs: beam.PCollection[ResolvedRun]) -> beam.PCollection[MatchedRun]:
        """Search for each tile, and group the subjects that are one person."""
        duplicates = runs | "SearchTiles" >> MapTasks(list_tiles, SearchTileFn(), accelerator=self.accelerator)
        return runs | "GroupPeople" >> beam.Map(write_people, AsList(duplicates))


def list_tiles(run: ResolvedRun) -> Iterator[Tile]:
    """Yield runs of consecutive ranges with about _QUERIES_PER_TILE queries each."""
    query_counts = np.array(run.query_counts)
    query_offsets = query_counts.cumsum() - query_counts
    tile_indices = query_offsets // _QUERIES_PER_TILE
    for tile_index in np.unique(tile_indices):
        range_indices = np.flatnonzero(tile_indices == tile_index)
        partitions = [run.plan.partitions[index] for index in range_indices]
        range_names = tuple(partition.name for partition in partitions)
        yield Tile(range_names, sum(partition.row_count for partition in partitions))


class SearchTileFn(RangeFn):
    """Tile -> the keys of the pairs of subjects that are one person."""

    stage = Stage.IDENTITY_CHECKS

    def process(self, tile: Tile, run: ResolvedRun) -> Iterator[np.ndarray]:
        """Search all subjects for the tile's centroids and outliers, and write the outliers' matches."""
        with self.track_task(run, tile.image_count), BLAS_LIMIT.apply():
            duplicate_keys = _search_tile(tile, run.job, self.open_files(run))
        yield duplicate_keys


def _search_tile(tile: Tile, job: Job, files: RangeFiles) -> np.ndarray:
    gallery = files.gallery
    subject_count = sum(gallery.centroid_counts)
    search = SubjectSearch(gallery.model, subject_count, _select_finder(job, subject_count))
    tile_shard_indices = [files.get_shard_index(name) for name in tile.range_names]
    centroids = search.create_queries([gallery.read_shard(ShardKind.CENTROIDS, index) for index in tile_shard_indices])
    centroid_keys = centroids.table["subject_key"].to_numpy()
    outliers_by_range = {name: _read_outliers(files, name) for name in tile.range_names}
    outliers = search.create_queries(list(outliers_by_range.values()))

    duplicate_keys = [np.zeros((0, 2), np.uint64)]
    matched_keys = np.zeros(len(outliers.table), np.uint64)
    best_similarities = np.zeros(len(outliers.table))
    open_shard = partial(gallery.open_shard, ShardKind.CENTROIDS)
    shards = prefetch(open_shard, range(len(gallery.centroid_counts)), files.work_directory.io_concurrency)
    for shard_index, targets in enumerate(shards):
        target_keys = targets.table["subject_key"].to_numpy()
        # The earlier tiles have compared their subjects with this one's. An inherited shard is in no tile.
        is_inherited = shard_index < len(files.inherited_centroid_counts)
        if is_inherited or shard_index >= tile_shard_indices[0]:
            pairs = search.find_duplicates(centroids, targets)
            key_pairs = np.column_stack([centroid_keys[pairs.query_indices], target_keys[pairs.target_indices]])
            duplicate_keys.append(reduce_pairs(key_pairs))
        pairs = search.find_resemblances(outliers, targets)
        pairs = pairs.filter(pairs.similarities > best_similarities[pairs.query_indices])
        best_similarities[pairs.query_indices] = pairs.similarities
        matched_keys[pairs.query_indices] = target_keys[pairs.target_indices]

    columns = {"row_index": outliers.table["row_index"], "matched_key": matched_keys, "similarity": best_similarities}
    _write_matches(files, pa.table(columns), outliers_by_range)
    return reduce_pairs(np.concatenate(duplicate_keys))


def _read_outliers(files: RangeFiles, range_name: str) -> ImageRows:
    return ImageRows.from_table(files.work_directory.read_segment(WorkFile.OUTLIERS, range_name, 0))


def _write_matches(files: RangeFiles, matches: pa.Table, outliers_by_range: dict[str, ImageRows]) -> None:
    """Write each range's part of `matches`, which has a row for every outlier, without those that match no subject."""
    offset = 0
    for range_name, outliers in outliers_by_range.items():
        range_matches = matches.slice(offset, len(outliers))
        is_matched = range_matches["similarity"].to_numpy() > 0
        files.work_directory.write_table(WorkFile.MATCHES, range_matches.filter(is_matched), range_name)
        offset += len(outliers)


def _select_finder(job: Job, subject_count: int) -> CandidateFinder:
    if subject_count < _MIN_GPU_SUBJECTS:
        return find_candidates_in_threads
    gpus = select_gpus(job.options.device)
    if not gpus:
        return find_candidates_in_threads
    from faceworth.inference.gpu.sketch_search import find_candidates_on_device  # Imports torch

    return partial(find_candidates_on_device, gpus[0])


def find_candidates_in_threads(
    queries: np.ndarray, targets: np.ndarray, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Run `find_candidates` on parts of the queries in parallel.

    BLAS's own threads would synchronise after each small product, which is several times slower on a busy machine.
    """

    def search_part(start: int) -> np.ndarray:
        part = slice(start, start + _QUERIES_PER_THREAD)
        query_indices, target_indices = find_candidates(queries[part], targets, thresholds[part])
        return np.stack([start + query_indices, target_indices])

    parts = prefetch(search_part, range(0, len(queries), _QUERIES_PER_THREAD), get_cpu_count())
    query_indices, target_indices = np.hstack([np.zeros((2, 0), np.int64), *parts])
    return query_indices, target_indices


def write_people(run: ResolvedRun, duplicates: Iterable[np.ndarray]) -> MatchedRun:
    """Write each subject's aliases and split."""
    files = RangeFiles(run)
    subjects = files.work_directory.read_table(WorkFile.SUBJECTS, columns=["subject_key", "dataset", "subject"])
    duplicate_keys = reduce_pairs(np.concatenate(list(duplicates)))
    subject_keys = subjects["subject_key"].to_numpy()
    is_listed_pair = np.isin(duplicate_keys, subject_keys).all(axis=1)  # The other pairs have an inherited subject.
    index_pairs = np.searchsorted(subject_keys, duplicate_keys[is_listed_pair])
    validate_duplicate_subjects(run.job, subjects, [(first, second) for first, second in index_pairs.tolist()])
    earlier = files.inherited.people if files.inherited else PEOPLE_SCHEMA.empty_table()
    files.gallery.write_table(GalleryTable.PEOPLE, group_people(subjects, earlier, duplicate_keys))
    return MatchedRun(run.plan, run.dimensions)
