"""Examining each subject's images together: its repeated photos, its dominant person, its outliers and its centroid."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsList

from faceworth.schemas.job import Partition
from faceworth.schemas.stages import EmbeddedRun, ResolvedRun
from faceworth.scoring.identity import find_checkable_images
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
    name: str
    centroid_count: int
    outlier_count: int


class ResolveSubjects(beam.PTransform):
    """EmbeddedRun -> ResolvedRun."""

    def expand(self, runs: beam.PCollection[EmbeddedRun]) -> beam.PCollection[ResolvedRun]:
        ranges = runs | "ResolveRanges" >> MapTasks(list_partitions, ResolveRangeFn())
        return runs | "ListShards" >> beam.Map(write_shard_list, AsList(ranges))


class ResolveRangeFn(RangeFn):
    """Write the identity checks, the outliers and the centroids of one range."""

    stage = Stage.CENTROIDS

    def process(self, partition: Partition, run: EmbeddedRun) -> Iterator[ResolvedRange]:
        with self.track_range(run, partition) as files:
            resolved = _resolve_range(partition, run, files)
        yield resolved


def _resolve_range(partition: Partition, run: EmbeddedRun, files: RangeFiles) -> ResolvedRange:
    images = files.read_images(partition)
    model = files.gallery.model
    original_rows = find_originals(run.job, images)
    is_checked = find_checkable_images(images, run.dimensions) & (original_rows == np.arange(len(images)))
    checks = model.check_images(images, is_checked)
    columns = {field.name: getattr(checks, field.name) for field in fields(checks)} | {"original_row": original_rows}
    files.work_directory.write_table(WorkFile.IDENTITY_CHECKS, pa.table(columns), partition.name)

    is_searchable = is_checked & (model.expectation.predict_conditions(images.table) > MIN_SEARCH_CONDITION)
    centroids = compute_centroids(images, is_searchable & ~checks.is_outlier & ~checks.is_unrecognized, model)
    centroids = mark_reviewed_subjects(centroids, images, is_checked & ~checks.is_outlier)
    files.gallery.write_shard(ShardKind.CENTROIDS, files.get_shard_index(partition.name), centroids)
    is_doubtful = (checks.nearest_similarity < SEARCH_THRESHOLD) | checks.is_outlier
    rows = np.flatnonzero(is_doubtful & is_searchable & ~images.get_mask("is_inherited"))
    is_wide = (checks.nearest_similarity < WIDE_SEARCH_THRESHOLD) | checks.is_outlier
    subject_keys = images.get_values("subject_key")
    outliers = pa.table({"row_index": rows, "subject_key": subject_keys[rows], "is_wide": is_wide[rows]})
    segments = {0: ImageRows(outliers, images.embeddings[rows]).to_table()}
    files.work_directory.write_segments(WorkFile.OUTLIERS, partition.name, segments, 1)
    return ResolvedRange(partition.name, len(centroids), len(rows))


def write_shard_list(run: EmbeddedRun, ranges: Iterable[ResolvedRange]) -> ResolvedRun:
    files = RangeFiles(run)
    ordered = sorted(ranges)
    centroid_counts = files.inherited_centroid_counts + [item.centroid_count for item in ordered]
    files.gallery.write_table(GalleryTable.SHARDS, pa.table({"centroid_count": centroid_counts}))
    return ResolvedRun(run.plan, run.dimensions, tuple(item.centroid_count + item.outlier_count for item in ordered))
