"""Reading some of a run's label files, or some of its rows, without a pass over the others."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth.filesystem import parquet_files
from faceworth.storage.labels import list_part_files
from faceworth.storage.run_reader import RunReader
from faceworth.storage.work_directory import WorkDirectory, get_work_directory


@dataclass(frozen=True)
class LabelFile:
    """The labels of one partition."""

    path: str
    rows: range  # Their indices in the run

    def read_table(self) -> pa.Table:
        """Return the labels, with the added column `_row`: the row's index in the run."""
        row_indices = pa.array(np.arange(self.rows.start, self.rows.stop))
        return parquet_files.read_table(self.path).append_column("_row", row_indices)


def locate_label_files(reader: RunReader) -> list[LabelFile]:
    """Return the run's label files, in order."""
    work_directory = WorkDirectory(get_work_directory(reader.output_directory, reader.run.id))
    paths = list_part_files(reader.labels_directory, reader.run.id)
    files = []
    start = 0
    for path, partition in zip(paths, work_directory.read_partitions(), strict=True):
        files.append(LabelFile(path, range(start, start + partition.row_count)))
        start += partition.row_count
    return files


def read_rows(reader: RunReader, row_indices: list[int]) -> pa.Table:
    """Return the rows of the labels at `row_indices`, in that order. There must be at least one."""
    rows: dict[int, pa.Table] = {}
    for file in locate_label_files(reader):
        requested_indices = [index for index in row_indices if index in file.rows]
        if not requested_indices:
            continue
        labels = file.read_table()
        for index in requested_indices:
            rows[index] = labels.take([index - file.rows.start])
    return pa.concat_tables(rows[index] for index in row_indices)
