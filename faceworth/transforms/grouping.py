"""Grouping the embedded images by subject, and fitting the identity model to a sample of the subjects."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import apache_beam as beam
import numpy as np
from apache_beam.pvalue import AsList

from faceworth.schemas.job import Partition
from faceworth.schemas.stages import GroupedRun, StoredRun
from faceworth.scoring.groups import rank_within_groups
from faceworth.scoring.identity import MAX_SAMPLED_IMAGES, IdentityModel
from faceworth.scoring.image_rows import ImageRows
from faceworth.storage.calibration_run import CalibrationRun
from faceworth.storage.gallery import GalleryStore
from faceworth.storage.progress import Stage
from faceworth.storage.subject_ranges import write_subject_ranges
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms.fan_out import MapTasks, list_partitions
from faceworth.transforms.range_tasks import RangeFiles, RangeFn

_MIN_SAMPLED_RANGES = 8  # Spread over the input, which may join several data sets
_MAX_SAMPLED_PER_SUBJECT = 32  # So that a few large subjects do not fill the sample


@dataclass(frozen=True)
class AssignedRun(StoredRun):
    """Each subject has a range, and the gallery of `--calibration` is in the work directory."""


class GroupBySubject(beam.PTransform):
    """StoredRun -> GroupedRun. The rows pass through files, and only where they are not already together."""

    def expand(self, runs: beam.PCollection[StoredRun]) -> beam.PCollection[GroupedRun]:
        """Assign the subjects to ranges, copy each partition's foreign rows, and fit the identity model."""
        assigned_runs = runs | "AssignRanges" >> beam.Map(assign_subjects)
        partition_names = assigned_runs | "CopyForeignRows" >> MapTasks(list_partitions, CopyForeignRowsFn())
        return assigned_runs | "FitIdentityModel" >> beam.Map(fit_identity_model, AsList(partition_names))


def assign_subjects(run: StoredRun) -> AssignedRun:
    """Assign the subjects to ranges, and copy the gallery of `--calibration`.

    Under `--calibration`, the embeddings are from here on concatenated in that run's order.
    """
    write_subject_ranges(run)
    if not run.job.calibration_directory:
        return AssignedRun(run.plan, run.dimensions)
    inherited = GalleryStore(open_work_directory(run.job), WorkFile.INHERITED)
    CalibrationRun(run.job.calibration_directory).copy_gallery(inherited, run.dimensions)
    return AssignedRun(run.plan, inherited.model.dimensions)


class CopyForeignRowsFn(RangeFn):
    """Partition -> its name, once its foreign rows are written."""

    stage = Stage.GROUPING

    def process(self, partition: Partition, run: AssignedRun) -> Iterator[str]:
        """Write the rows of `partition` that belong to other ranges."""
        with self.track_task(run, partition.row_count):
            self.open_files(run).ranges.write_foreign_rows(partition)
        yield partition.name


def fit_identity_model(run: AssignedRun, _partition_names: Iterable[str]) -> GroupedRun:
    """Store the identity model. A batch under `--calibration` may be too small for one, so it takes that run's.

    The side input `_partition_names` delays this until all foreign rows are written.
    """
    files = RangeFiles(run)
    if files.inherited:
        model = files.inherited.model
    else:
        sample = _read_sample(run, files)
        model = IdentityModel.fit(sample, run.dimensions)
    files.gallery.write_model(model)
    return GroupedRun(run.plan, run.dimensions)


def _read_sample(run: AssignedRun, files: RangeFiles) -> ImageRows:
    """Return about MAX_SAMPLED_IMAGES images, or all that there are, of the subjects with the lowest keys."""
    partitions = run.plan.partitions
    image_count = run.plan.counts.image_count
    mean_row_count = image_count / len(partitions)
    range_count = max(_MIN_SAMPLED_RANGES, int(MAX_SAMPLED_IMAGES / mean_row_count))
    range_count = min(range_count, len(partitions))
    max_row_count = MAX_SAMPLED_IMAGES
    if image_count > MAX_SAMPLED_IMAGES:
        max_row_count //= min(range_count, _MIN_SAMPLED_RANGES)

    parts = []
    for range_index in np.linspace(0, len(partitions) - 1, range_count).round().astype(int):
        images = files.read_images(partitions[range_index])
        rows = _sort_by_subject_and_key(images)
        rows = rows[~images.get_mask("is_dropped")[rows]]
        rows = rows[rank_within_groups(images.subject_indices[rows]) < _MAX_SAMPLED_PER_SUBJECT]
        parts.append(images.take(rows[:max_row_count]))
    sample = ImageRows.concatenate(parts)
    return sample.take(_sort_by_subject_and_key(sample))


def _sort_by_subject_and_key(images: ImageRows) -> np.ndarray:
    """Return the row indices in that order. Keys are hashes, so it is a random order that no partitioning changes."""
    return np.lexsort((images.get_values("key"), images.subject_indices))
