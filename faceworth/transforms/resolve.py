"""Examining each subject's images together: its repeated photos, its dominant person, its outliers and its centroid."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsList

from faceworth.schemas.job import Partition
from faceworth.schemas.stages import EmbeddedRun, ResolvedRun
from faceworth.scoring.identity import IdentityChecks, find_checkable_images
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.matching import (
    MIN_SEARCH_CONDITION,
    SEARCH_THRESHOLD,
    WIDE_SEARCH_THRESHOLD,
    compute_centroids,
    mark_reviewed_subjects,
)
from faceworth.storage.gallery import GalleryTable, ShardKind
from faceworth.storage.progress import Stage
from faceworth.storage.work_directory import WorkFile
from faceworth.transforms.copies import find_originals
from faceworth.transforms.fan_out import MapTasks, list_partitions
from faceworth.transforms.range_tasks import RangeFiles, RangeFn


@dataclass(frozen=True, order=True)
class ResolvedRange:
    """The number of centroids and outliers that one range has written."""

    name: str
    centroid_count: int
    outlier_count: int


class ResolveSubjects(beam.PTransform):
    """EmbeddedRun -> ResolvedRun. Each task examines the subjects of one range."""

    def expand(self, runs: beam.PCollection[EmbeddedRun]) -> beam.PCollection[ResolvedRun]:
        """Resolve each range, and list the shards of centroids."""
        ranges = runs | "ResolveRanges" >> MapTasks(list_partitions, ResolveRangeFn())
        return runs | "ListShards" >> beam.Map(write_shard_list, AsList(ranges))


class ResolveRangeFn(RangeFn):
    """Partition -> the ResolvedRange of its range."""

    stage = Stage.CENTROIDS

    def process(self, partition: Partition, run: EmbeddedRun) -> Iterator[ResolvedRange]:
        """Write the identity checks, the outliers and the centroids of the range."""
        with self.track_range(run, partition) as files:
            resolved = _resolve_range(partition, run, files)
        yield resolved


def _resolve_range(partition: Partition, run: EmbeddedRun, files: RangeFiles) -> ResolvedRange:
    images = files.read_images(partition)
    model = files.gallery.model
    original_rows = find_originals(run.job, images)
    is_original = original_rows == np.arange(len(images))
    is_checked = find_checkable_images(images, run.dimensions) & is_original
    checks = model.check_images(images, is_checked)
    check_table = checks.to_table().append_column("original_row", [original_rows])
    files.work_directory.write_table(WorkFile.IDENTITY_CHECKS, check_table, partition.name)

    is_searchable = is_checked & (model.expectation.predict_conditions(images.table) > MIN_SEARCH_CONDITION)
    is_in_centroid = is_searchable & ~checks.is_outlier & ~checks.is_unrecognized
    centroids = compute_centroids(images, is_in_centroid, model)
    centroids = mark_reviewed_subjects(centroids, images, is_checked & ~checks.is_outlier)
    files.gallery.write_shard(ShardKind.CENTROIDS, files.get_shard_index(partition.name), centroids)

    outliers = _select_outliers(images, checks, is_searchable)
    files.work_directory.write_segments(WorkFile.OUTLIERS, partition.name, {0: outliers.to_table()}, segment_count=1)
    return ResolvedRange(partition.name, len(centroids), len(outliers))


def _select_outliers(images: ImageRows, checks: IdentityChecks, is_searchable: np.ndarray) -> ImageRows:
    """Return the images that match their subject so badly that they are compared with all other subjects."""
    has_low_similarity = (checks.nearest_similarity < SEARCH_THRESHOLD) | checks.is_outlier
    rows = np.flatnonzero(has_low_similarity & is_searchable & ~images.get_mask("is_inherited"))
    is_wide = (checks.nearest_similarity < WIDE_SEARCH_THRESHOLD) | checks.is_outlier
    columns = {"row_index": rows, "subject_key": images.get_values("subject_key")[rows], "is_wide": is_wide[rows]}
    return ImageRows(pa.table(columns), images.embeddings[rows])


def write_shard_list(run: EmbeddedRun, ranges: Iterable[ResolvedRange]) -> ResolvedRun:
    """Write the number of centroids in each shard of the gallery, and return the number of queries of each range."""
    files = RangeFiles(run)
    centroid_counts = list(files.inherited_centroid_counts)
    query_counts = []
    for resolved in sorted(ranges):
        centroid_counts.append(resolved.centroid_count)
        query_counts.append(resolved.centroid_count + resolved.outlier_count)
    files.gallery.write_table(GalleryTable.SHARDS, pa.table({"centroid_count": centroid_counts}))
    return ResolvedRun(run.plan, run.dimensions, tuple(query_counts))
