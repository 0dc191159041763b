"""Regrouping the rows of the partitions so that one task has all images of a subject.

There is one *range* of subjects for each partition, with the same name. A range reads its own partition's rows from the
embedding store. Only its *foreign* rows, which lie in other partitions, are copied, so an input that is ordered by
subject copies just the subjects that cross a boundary.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth.filesystem.prefetch import prefetch
from faceworth.schemas.columns import MEASURES, merge_columns
from faceworth.schemas.corrections import ACTION_COLUMN, Action
from faceworth.schemas.job import Partition
from faceworth.schemas.stages import StageResult
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.label_columns import name_quality_columns
from faceworth.storage.embedding_store import open_embedding_store
from faceworth.storage.labels import has_value
from faceworth.storage.work_directory import WorkFile, open_work_directory, split_table

_SAMPLE_COLUMNS = ["key", "subject_key", "dataset", "sample_id", "uri", "change_token", "is_reference", "is_candidate"]
_FACE_COLUMNS = ["status", "digest", "face_count", "box", "landmarks", *MEASURES]


def assign_ranges(subjects: pa.Table, range_count: int) -> np.ndarray:
    """Return each subject's range: its first partition's, unless its images are scattered over more than two.

    The scattered subjects are spread evenly over all ranges.
    """
    first_partitions = subjects["first_partition"].to_numpy()
    scattered = np.flatnonzero(subjects["last_partition"].to_numpy() > first_partitions + 1)
    scattered = scattered[np.argsort(first_partitions[scattered], kind="stable")]
    image_counts = subjects["image_count"].to_numpy()[scattered]
    range_indices = first_partitions.astype(np.int32)
    image_offsets = image_counts.cumsum() - image_counts
    range_indices[scattered] = image_offsets * range_count // max(image_counts.sum(), 1)
    return range_indices


def write_subject_ranges(run: StageResult) -> None:
    """Assign the subjects to ranges, and record from which partitions each range has rows."""
    work_directory = open_work_directory(run.job)
    subjects = work_directory.read_table(WorkFile.SUBJECTS)
    subjects = subjects.filter(subjects["subject"].is_valid())
    names = [partition.name for partition in run.plan.partitions]
    range_indices = assign_ranges(subjects, len(names))
    first_partitions = np.arange(len(names))
    last_partitions = np.arange(len(names))
    np.minimum.at(first_partitions, range_indices, subjects["first_partition"].to_numpy())
    np.maximum.at(last_partitions, range_indices, subjects["last_partition"].to_numpy())
    ranges = {"name": names, "first_partition": first_partitions, "last_partition": last_partitions}
    work_directory.write_table(WorkFile.RANGES, pa.table(ranges))
    assignment = {"subject_key": subjects["subject_key"], "range_index": range_indices}
    work_directory.write_table(WorkFile.SUBJECT_RANGES, pa.table(assignment))


@dataclass(frozen=True)
class _Range:
    index: int
    partition_indices: range  # The partitions that may have rows of it


class SubjectRanges:
    """Moves rows between the partitions and the ranges of a run. An image without a subject stays in its partition."""

    def __init__(self, run: StageResult) -> None:
        self._run = run
        self._work_directory = open_work_directory(run.job)
        rows = self._work_directory.read_table(WorkFile.RANGES).to_pylist()
        self._names = [row["name"] for row in rows]
        self._ranges = {}
        for index, row in enumerate(rows):
            partition_indices = range(row["first_partition"], row["last_partition"] + 1)
            self._ranges[row["name"]] = _Range(index, partition_indices)
        assignment = self._work_directory.read_table(WorkFile.SUBJECT_RANGES)
        self._subject_keys = assignment["subject_key"].to_numpy()
        self._range_indices = assignment["range_index"].to_numpy()

    def get_index(self, name: str) -> int:
        """Return the index of a range, which is also that of its partition."""
        return self._ranges[name].index

    def write_foreign_rows(self, partition: Partition) -> None:
        """Copy the rows of `partition` that belong to other ranges, reading only the blocks that have one."""
        range_indices = self._find_row_ranges(partition.name)
        row_indices = np.flatnonzero(range_indices != self.get_index(partition.name))
        segments = {}
        if len(row_indices) > 0:
            rows = self._read_partition_rows(partition, row_indices)
            segments = split_table(rows.to_table(), range_indices[row_indices])
        self._work_directory.write_segments(WorkFile.FOREIGN_ROWS, partition.name, segments, len(self._names))

    def read_rows(self, partition: Partition) -> ImageRows:
        """Return all images of the range of `partition`, in input order."""
        subject_range = self._ranges[partition.name]

        def read_source(partition_index: int) -> ImageRows | None:
            if partition_index == subject_range.index:
                row_indices = np.flatnonzero(self._find_row_ranges(partition.name) == partition_index)
                return self._read_partition_rows(partition, row_indices)
            name = self._names[partition_index]
            segment = self._work_directory.read_segment(WorkFile.FOREIGN_ROWS, name, subject_range.index)
            return None if segment is None else ImageRows.from_table(segment)

        sources = prefetch(read_source, subject_range.partition_indices, self._work_directory.io_concurrency)
        return ImageRows.concatenate([rows for rows in sources if rows is not None])

    def write_results(self, kind: WorkFile, range_name: str, results: pa.Table) -> None:
        """Store a range's `results` for the partitions that their column `partition_index` names."""
        results = results.filter(results["partition_index"].is_valid())
        segments = split_table(results, results["partition_index"].to_numpy())
        self._work_directory.write_segments(kind, range_name, segments, len(self._names))

    def read_results(self, kind: WorkFile, partition_name: str) -> pa.Table:
        """Return what all ranges have stored for a partition, in its order. If that is nothing, it has no columns."""
        partition_index = self.get_index(partition_name)

        def read_segment(range_index: int) -> pa.Table | None:
            return self._work_directory.read_segment(kind, self._names[range_index], partition_index)

        range_indices = np.unique(self._find_row_ranges(partition_name)).tolist()
        segments = prefetch(read_segment, range_indices, self._work_directory.io_concurrency)
        tables = [segment for segment in segments if segment is not None]
        if not tables:
            return pa.table({})
        return pa.concat_tables(tables).sort_by("row_index")

    def _find_row_ranges(self, partition_name: str) -> np.ndarray:
        samples = self._work_directory.read_table(WorkFile.SAMPLES, partition_name, ["subject_key", "subject"])
        has_subject = np.asarray(samples["subject"].is_valid())
        subject_indices = np.searchsorted(self._subject_keys, samples["subject_key"].to_numpy()[has_subject])
        range_indices = np.full(len(samples), self.get_index(partition_name))
        range_indices[has_subject] = self._range_indices[subject_indices]
        return range_indices

    def _read_partition_rows(self, partition: Partition, row_indices: np.ndarray) -> ImageRows:
        store = open_embedding_store(self._run.plan)
        samples = self._work_directory.read_table(WorkFile.SAMPLES, partition.name).take(row_indices)
        faces = store.read_partition_faces(partition, _FACE_COLUMNS).take(row_indices)
        embeddings, qualities = store.read_partition_embeddings(partition, self._run.dimensions, row_indices)
        is_dropped = _has_action(samples, Action.DROP)
        columns = {
            "partition_index": np.full(len(row_indices), self.get_index(partition.name)),
            "row_index": row_indices,
            "has_subject": np.asarray(samples["subject"].is_valid(), bool) & ~is_dropped,
            "is_moved": _has_action(samples, Action.MOVE),
            "is_kept": _has_action(samples, Action.KEEP),
            "is_dropped": is_dropped,
            "has_given_box": samples["box"].is_valid(),
        }
        columns |= merge_columns(samples.select(_SAMPLE_COLUMNS), faces)
        columns |= name_quality_columns(self._run.job.comparators, qualities)
        return ImageRows(pa.table(columns), embeddings)


def _has_action(samples: pa.Table, action: Action) -> np.ndarray:
    """Return a mask of the samples with this correction. A partition without any correction lacks the column."""
    if ACTION_COLUMN not in samples.column_names:
        return np.zeros(len(samples), bool)
    return has_value(samples, ACTION_COLUMN, action)
