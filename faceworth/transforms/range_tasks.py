"""What the tasks of the stages after embedding share. Such a task is a Partition, which also names a range."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import pyarrow as pa

from faceworth.inference.blas_limit import SharedBlasLimit
from faceworth.schemas.job import Partition, PartitionKind
from faceworth.schemas.stages import StageResult
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.inheritance import add_inherited_references
from faceworth.scoring.mean_scores import SubjectScorer
from faceworth.storage.gallery import GalleryStore
from faceworth.storage.subject_ranges import SubjectRanges
from faceworth.storage.work_directory import WorkFile, open_work_directory
from faceworth.transforms.fan_out import TaskFn

BLAS_LIMIT = SharedBlasLimit()


class RangeFiles:
    """A run's ranges and galleries. It keeps some tens of bytes for each subject, and no embeddings."""

    def __init__(self, run: StageResult) -> None:
        self.work_directory = open_work_directory(run.job)
        self.ranges = SubjectRanges(run)
        self.gallery = GalleryStore(self.work_directory)
        self.inherited: GalleryStore | None = None
        if run.job.calibration_directory:
            self.inherited = GalleryStore(self.work_directory, WorkFile.INHERITED)

    @cached_property
    def inherited_centroid_counts(self) -> list[int]:
        """The number of centroids in each shard of `--calibration`. The ranges' shards follow those."""
        return self.inherited.centroid_counts if self.inherited else []

    def get_shard_index(self, range_name: str) -> int:
        """Return the index of the gallery's shard that a range writes."""
        return len(self.inherited_centroid_counts) + self.ranges.get_index(range_name)

    def read_images(self, partition: Partition) -> ImageRows:
        """Return the images of the range of `partition`, and the references that its subjects inherit."""
        images = self.ranges.read_rows(partition)
        if self.inherited is None:
            return images
        return add_inherited_references(images, self.inherited.read_references(images.subject_keys))

    def read_mean_scores(self, partition: Partition) -> pa.Table:
        """Return the result of the scoring stage for each row of `partition`."""
        if partition.kind is PartitionKind.VARIANTS:
            return self.work_directory.read_table(WorkFile.VARIANT_SCORES, partition.name)
        return self.ranges.read_results(WorkFile.MEAN_SCORES, partition.name)

    def create_scorer(self, references: ImageRows) -> SubjectScorer:
        """Return a scorer for the subjects of `references`, with the anchors of the whole gallery."""
        return SubjectScorer(references, self.gallery.moments, self.gallery.model.dimensions)


class RangeFn(TaskFn):
    """A TaskFn whose instances in a process share the run's RangeFiles."""

    def open_files(self, run: StageResult) -> RangeFiles:
        """Return the files of `run`, which the first task in a process opens."""
        return self.load_shared(lambda: RangeFiles(run))

    @contextmanager
    def track_range(self, run: StageResult, partition: Partition) -> Iterator[RangeFiles]:
        """Track a task whose products are small, so that BLAS's threads would only spin against the other tasks."""
        with self.track_task(run, partition.row_count), BLAS_LIMIT.apply():
            yield self.open_files(run)
