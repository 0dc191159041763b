"""A run's intermediate files in `<output>/embeddings/runs/<id>`, readable only by their owner."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from faceworth.schemas.errors import CorruptFileError, FaceworthError
from faceworth.schemas.job import Job, Partition
from faceworth.schemas.run import Run
from faceworth.storage import filesystem, parquet_files

PARTITIONS_FILE = "parts.json"
RETAINED_FILES = (PARTITIONS_FILE, "references.parquet", "references.f32")  # Part of the storage format


class WorkFile(StrEnum):
    """The kinds of intermediate files. Each is a Parquet table, a raw array or both, and may have shards."""

    LISTING = "listing"  # The samples of one listing task, before they are divided into partitions
    SAMPLES = "samples"  # By partition, in SAMPLE_SCHEMA
    SUBJECTS = "subjects"  # One row for each subject, sorted by key. Its row number is the subject index.
    SUBJECT_SUMS = "subject_sums"  # By partition: the sum of each subject's embeddings
    FIRST_EMBEDDINGS = "first_embeddings"  # By partition: one embedding of each subject of the non-mated sample
    CENTROIDS = "centroids"  # By range of subjects
    CENTROID_CORRECTIONS = "centroid_corrections"  # By partition: how replaced faces change their subjects' sums
    NON_MATED_SAMPLE = "non_mated_sample"
    IDENTITY_CHECKS = "identity_checks"  # By partition
    IDENTITY_GROUPS = "identity_groups"  # SUBJECTS, with each subject's duplicate and split key
    PARTITION_REFERENCES = "partition_references"
    REFERENCES = "references"  # The gallery
    MEAN_SCORES = "mean_scores"  # By partition


@dataclass(frozen=True)
class WorkDirectory:
    path: str

    def write_table(self, kind: WorkFile, table: pa.Table, shard: str = "") -> None:
        # Without dictionaries, these mostly unique values are smaller and are read twice as fast.
        parquet_files.write_table(
            self.get_table_path(kind, shard), table, True, use_dictionary=False, write_statistics=False
        )

    def read_table(self, kind: WorkFile, shard: str = "", columns: list[str] | None = None) -> pa.Table:
        return parquet_files.read_table(self.get_table_path(kind, shard), columns)

    def get_table_path(self, kind: WorkFile, shard: str = "") -> str:
        return f"{self._get_stem(kind, shard)}.parquet"

    def write_matrix(self, kind: WorkFile, row_groups: Iterable[np.ndarray], shard: str = "") -> None:
        """Write the concatenation of `row_groups` as raw little-endian float32 values."""
        with filesystem.open_atomic(f"{self._get_stem(kind, shard)}.f32", private=True) as file:
            for rows in row_groups:
                file.write(np.ascontiguousarray(rows, "<f4").data)

    def read_matrix(self, kind: WorkFile, dimension: int, shard: str = "") -> np.ndarray:
        return np.frombuffer(filesystem.read_bytes(f"{self._get_stem(kind, shard)}.f32"), "<f4").reshape(-1, dimension)

    def write_records(self, kind: WorkFile, records: np.ndarray, shard: str) -> None:
        """Write a structured array, of which `read_records` can read any range."""
        filesystem.write_bytes(f"{self._get_stem(kind, shard)}.bin", records.tobytes(), private=True)

    def read_records(self, kind: WorkFile, dtype: npt.DTypeLike, shard: str, start: int, stop: int) -> np.ndarray:
        if start == stop:
            return np.empty(0, dtype)
        size = np.dtype(dtype).itemsize
        data = filesystem.read_bytes(f"{self._get_stem(kind, shard)}.bin", start * size, (stop - start) * size)
        return np.frombuffer(data, dtype)

    def write_partitions(self, partitions: Iterable[Partition]) -> None:
        document = [
            [
                partition.name,
                partition.row_count,
                [[block.name, block.row_count, block.other_faces, block.replaced_rows] for block in partition.blocks],
            ]
            for partition in partitions
        ]
        filesystem.write_bytes(f"{self.path}/parts.json", json.dumps(document).encode(), private=True)

    def read_partitions(self) -> list[Partition]:
        document = json.loads(filesystem.read_bytes(f"{self.path}/parts.json"))
        return [Partition.from_block_sizes(name, block_sizes) for name, _, block_sizes in document]

    def compute_checksums(self, names: Iterable[str]) -> dict[str, str]:
        """Return the checksum of each retained file. Raises FileNotFoundError."""
        checksums = {}
        for name in names:
            with filesystem.open_file(f"{self.path}/{name}") as file:
                checksums[name] = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[call-overload]
        return checksums

    def _get_stem(self, kind: WorkFile, shard: str) -> str:
        return f"{self.path}/{kind}/{shard}" if shard else f"{self.path}/{kind}"


def get_work_directory(output_directory: str, run_id: str) -> str:
    return f"{output_directory}/embeddings/runs/{run_id}"


def open_work_directory(job: Job) -> WorkDirectory:
    return WorkDirectory(job.work_directory)


def open_retained_files(
    output_directory: str, run: Run, required_by: str, names: Iterable[str] | None = None
) -> WorkDirectory:
    """Open a run's work directory, and verify the retained files `names`, or all.

    Raises:
        FaceworthError: If one is missing or corrupt. The message names `required_by`.
    """
    work_directory = WorkDirectory(get_work_directory(output_directory, run.id))
    remedy = "rerun `faceworth label` to restore it"
    try:
        checksums = work_directory.compute_checksums(names or list_retained_files(run.has_labels))
    except FileNotFoundError:
        raise FaceworthError(
            f"{required_by} requires {output_directory}/embeddings, which is missing; {remedy}"
        ) from None
    for name, checksum in checksums.items():
        if run.checksums.get(name, checksum) != checksum:
            raise CorruptFileError(f"{required_by} requires {work_directory.path}/{name}, which is corrupt; {remedy}")
    return work_directory


def list_retained_files(has_references: bool) -> tuple[str, ...]:
    return RETAINED_FILES if has_references else (PARTITIONS_FILE,)
