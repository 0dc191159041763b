"""Searching all subjects for each one's duplicates, and for the subject that each outlier shows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsList

from faceworth.filesystem.prefetch import prefetch
from faceworth.inference.hardware import select_gpus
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
from faceworth.transforms.range_tasks import RangeFiles, RangeFn

_QUERIES_PER_TILE = 16384  # About as many embeddings as a partition has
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
        duplicates = runs | "SearchTiles" >> MapTasks(list_tiles, SearchTileFn(), accelerator=self.accelerator)
        return runs | "GroupPeople" >> beam.Map(write_people, AsList(duplicates))


def list_tiles(run: ResolvedRun) -> Iterator[Tile]:
    query_counts = np.array(run.query_counts)
    tile_indices = (query_counts.cumsum() - query_counts) // _QUERIES_PER_TILE
    for range_indices in np.split(np.arange(len(query_counts)), np.flatnonzero(np.diff(tile_indices)) + 1):
        partitions = [run.plan.partitions[index] for index in range_indices]
        yield Tile(tuple(item.name for item in partitions), sum(item.row_count for item in partitions))


class SearchTileFn(RangeFn):
    """Write the matches of one tile's outliers, and yield the keys of pairs of subjects that are one person."""

    stage = Stage.IDENTITY_CHECKS

    def process(self, tile: Tile, run: ResolvedRun) -> Iterator[np.ndarray]:
        with self.track_task(run, tile.image_count):
            duplicate_keys = _search_tile(tile, run.job, self.open_files(run))
        yield duplicate_keys


def _search_tile(tile: Tile, job: Job, files: RangeFiles) -> np.ndarray:
    gallery = files.gallery
    subject_count = sum(gallery.centroid_counts)
    search = SubjectSearch(gallery.model, subject_count, _select_finder(job, subject_count))
    own_shards = [files.get_shard_index(name) for name in tile.range_names]
    centroids = search.create_queries([gallery.read_shard(ShardKind.CENTROIDS, index) for index in own_shards])
    outlier_parts = [
        ImageRows.from_table(files.work_directory.read_segment(WorkFile.OUTLIERS, name, 0)) for name in tile.range_names
    ]
    outliers = search.create_queries(outlier_parts)

    duplicate_keys = np.zeros((0, 2), np.uint64)
    matched_keys = np.zeros(len(outliers.table), np.uint64)
    similarities = np.zeros(len(outliers.table))
    shard_indices = range(len(gallery.centroid_counts))
    shards = prefetch(
        partial(gallery.open_shard, ShardKind.CENTROIDS), shard_indices, files.work_directory.io_concurrency
    )
    for shard_index, targets in enumerate(shards):
        target_keys = targets.table["subject_key"].to_numpy()
        # The earlier tiles have compared their subjects with this one's.
        if shard_index >= own_shards[0] or shard_index < len(files.inherited_centroid_counts):
            pairs = search.find_duplicates(centroids, targets)
            query_keys = centroids.table["subject_key"].to_numpy()[pairs.query_indices]
            new_keys = np.column_stack([query_keys, target_keys[pairs.target_indices]])
            duplicate_keys = np.concatenate([duplicate_keys, reduce_pairs(new_keys)])
        pairs = search.find_resemblances(outliers, targets)
        pairs = pairs.filter(pairs.similarities > similarities[pairs.query_indices])
        similarities[pairs.query_indices] = pairs.similarities
        matched_keys[pairs.query_indices] = target_keys[pairs.target_indices]

    matches = pa.table(
        {"row_index": outliers.table["row_index"], "matched_key": matched_keys, "similarity": similarities}
    )
    for name, part in zip(tile.range_names, outlier_parts, strict=True):
        range_matches = matches[: len(part)]
        matches = matches[len(part) :]
        is_matched = range_matches["similarity"].to_numpy() > 0
        files.work_directory.write_table(WorkFile.MATCHES, range_matches.filter(is_matched), name)
    return reduce_pairs(duplicate_keys)


def _select_finder(job: Job, subject_count: int) -> CandidateFinder:
    gpus = select_gpus(job.options.device) if subject_count >= _MIN_GPU_SUBJECTS else []
    if not gpus:
        return find_candidates
    from faceworth.inference.gpu.sketch_search import find_candidates_on_device  # Imports torch

    return partial(find_candidates_on_device, gpus[0])


def write_people(run: ResolvedRun, duplicates: Iterable[np.ndarray]) -> MatchedRun:
    """Write each subject's aliases and split."""
    files = RangeFiles(run)
    subjects = files.work_directory.read_table(WorkFile.SUBJECTS, columns=["subject_key", "dataset", "subject"])
    duplicate_keys = reduce_pairs(np.concatenate(list(duplicates)))
    subject_keys = subjects["subject_key"].to_numpy()
    own_pairs = duplicate_keys[np.isin(duplicate_keys, subject_keys).all(axis=1)]
    validate_duplicate_subjects(run.job, subjects, map(tuple, np.searchsorted(subject_keys, own_pairs).tolist()))
    earlier = files.inherited.people if files.inherited else PEOPLE_SCHEMA.empty_table()
    files.gallery.write_table(GalleryTable.PEOPLE, group_people(subjects, earlier, duplicate_keys))
    return MatchedRun(run.plan, run.dimensions)
