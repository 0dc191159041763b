"""Finding in each partition the images and subjects that the rows of `--corrections` may mean."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.filesystem.prefetch import prefetch
from faceworth.planning.corrections.names import Names, fold_names, fold_sample_ids
from faceworth.schemas.corrections import ACTION_COLUMN
from faceworth.schemas.job import Job, Partition
from faceworth.storage.work_directory import WorkFile, open_work_directory

_NAME_COLUMNS = ["dataset", "name"]


class CandidateWriter:
    """Writes each partition's candidates for the correction `rows`, which are in CORRECTION_ROW_SCHEMA."""

    def __init__(self, job: Job, rows: pa.Table) -> None:
        self._work_directory = open_work_directory(job)
        self._sample_ids = fold_sample_ids(rows["sample_id"])
        self._subjects = fold_names(rows["subject"].drop_null().unique())

    def write_candidates(self, partition: Partition) -> None:
        """Write the images and the subjects of `partition` whose folded names are in the table."""
        columns = ["dataset", "sample_id", "subject", ACTION_COLUMN]
        samples = self._work_directory.read_table(WorkFile.SAMPLES, partition.name, columns)
        if ACTION_COLUMN in samples.column_names:  # A runner has repeated this task after the corrections were applied.
            return
        images = pa.table(
            {"dataset": samples["dataset"], "name": samples["sample_id"], "row_index": np.arange(len(samples))}
        )
        is_named = _find_common_names(fold_sample_ids(images["name"]), self._sample_ids)
        self._work_directory.write_table(WorkFile.CANDIDATE_IMAGES, images.filter(is_named), partition.name)

        subjects = _remove_duplicates(pa.table({"dataset": samples["dataset"], "name": samples["subject"]}))
        is_named = _find_common_names(fold_names(subjects["name"]), self._subjects)
        self._work_directory.write_table(WorkFile.CANDIDATE_SUBJECTS, subjects.filter(is_named), partition.name)


def read_candidate_images(job: Job, partitions: Sequence[Partition], earlier_corrections: pa.Table) -> pa.Table:
    """Return the `dataset`, `name`, `partition_index` and `row_index` of each image that a row may mean.

    The images of `earlier_corrections` are candidates even if they have left the input. Their indices are then null.
    """
    tables = []
    for partition_index, images in enumerate(_read_shards(job, WorkFile.CANDIDATE_IMAGES, partitions)):
        tables.append(images.append_column("partition_index", [np.full(len(images), partition_index)]))
    tables.append(pa.table({"dataset": earlier_corrections["dataset"], "name": earlier_corrections["sample_id"]}))
    groups = pa.concat_tables(tables, promote_options="default").group_by(_NAME_COLUMNS, use_threads=False)
    images = groups.aggregate([("partition_index", "first"), ("row_index", "first")])
    return images.rename_columns({"partition_index_first": "partition_index", "row_index_first": "row_index"})


def read_candidate_subjects(job: Job, partitions: Sequence[Partition]) -> pa.Table:
    """Return the `dataset` and `name` of each subject that a row may mean."""
    return _remove_duplicates(pa.concat_tables(_read_shards(job, WorkFile.CANDIDATE_SUBJECTS, partitions)))


def _read_shards(job: Job, kind: WorkFile, partitions: Sequence[Partition]) -> list[pa.Table]:
    work_directory = open_work_directory(job)
    names = [partition.name for partition in partitions]
    return list(prefetch(partial(work_directory.read_table, kind), names, work_directory.io_concurrency))


def _find_common_names(partition_names: Names, table_names: Names) -> Names:
    """Return a mask of the `partition_names` that are among `table_names`.

    A hash table is built only of a partition's names, because the table may have millions.
    """
    common_names = table_names.filter(pc.is_in(table_names, partition_names))
    return pc.is_in(partition_names, common_names)


def _remove_duplicates(names: pa.Table) -> pa.Table:
    return names.group_by(_NAME_COLUMNS, use_threads=False).aggregate([])
