"""A run's intermediate files in `<output>/embeddings/runs/<id>`, readable only by their owner."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import pyarrow as pa
import xxhash

from faceworth import filesystem
from faceworth.filesystem import parquet_files
from faceworth.filesystem.prefetch import prefetch
from faceworth.schemas.errors import CorruptFileError, FaceworthError
from faceworth.schemas.job import Job, Partition, PartitionKind
from faceworth.schemas.run import Run

# Part of the storage format
PARTITIONS_FILE = "parts.json"
CORRECTIONS_FILE = "corrections.parquet"
GALLERY_DIRECTORY = "gallery"
LEGACY_GALLERY_FILES = ("references.parquet", "references.f32")  # Formats 1 and 2
RETAINED_NAMES = (PARTITIONS_FILE, CORRECTIONS_FILE, GALLERY_DIRECTORY, *LEGACY_GALLERY_FILES)

_MAX_SKIPPED_BYTES = 1 << 18  # Reading that much costs less than another request.
_FLOAT32_BYTES = 4
_OFFSET_BYTES = 8  # Of each entry in the header of a file of segments


class WorkFile(StrEnum):
    """The kinds of intermediate files. Each is a Parquet table, a raw array or segments, and may have shards."""

    LISTING = "listing"  # The samples of one listing task, before they are divided into partitions
    SAMPLES = "samples"  # By partition, in SAMPLE_SCHEMA
    CANDIDATE_IMAGES = "candidate_images"  # By partition: the images that a row of `--corrections` may mean
    CANDIDATE_SUBJECTS = "candidate_subjects"  # Likewise, the subjects
    CORRECTED_ROWS = "corrected_rows"  # A segment for each partition: the corrections of its images
    CORRECTIONS = "corrections"  # In STORED_CORRECTION_SCHEMA
    SUBJECTS = "subjects"  # One row for each subject, sorted by key
    RANGES = "ranges"  # One row for each range of subjects
    SUBJECT_RANGES = "subject_ranges"  # The range of each subject
    FOREIGN_ROWS = "foreign_rows"  # By partition, a segment for each other range: its rows with their embeddings
    GROUP_PHOTOS = "group_photos"  # By range, a segment for each partition: the photos whose other faces are tried
    IDENTITY_CHECKS = "identity_checks"  # By range
    OUTLIERS = "outliers"  # By range: the images that are searched for among the other subjects
    MATCHES = "matches"  # By range: the outliers that resemble another subject
    ROLES = "roles"  # By range
    MEAN_SCORES = "mean_scores"  # By range, a segment for each partition
    POOL_MEANS = "pool_means"  # Likewise, with --augment: the vector that gives each probe its `pooled_label`
    VARIANT_SCORES = "variant_scores"  # By partition of variants
    INHERITED = "inherited"  # The gallery tables of `--calibration`
    GALLERY = GALLERY_DIRECTORY
    LEGACY_REFERENCES = "references"  # The gallery of formats 1 and 2


@dataclass(frozen=True)
class WorkDirectory:
    """Reads and writes the files below `path`. A `shard` is one of several files of a kind, such as a partition's."""

    path: str

    @property
    def io_concurrency(self) -> int:
        """The number of files to read or write at once."""
        return filesystem.get_io_concurrency(self.path)

    def write_table(self, kind: WorkFile, table: pa.Table, shard: str = "") -> None:
        """Write `table` as Parquet, atomically and with a checksum."""
        path = self.get_table_path(kind, shard)
        # Without dictionaries, these mostly unique values are smaller and are read twice as fast.
        parquet_files.write_table(path, table, private=True, use_dictionary=False, write_statistics=False)

    def read_table(self, kind: WorkFile, shard: str = "", columns: list[str] | None = None) -> pa.Table:
        """Return those of `columns` that the table has, or all. Raises CorruptFileError."""
        return parquet_files.read_table(self.get_table_path(kind, shard), columns)

    def get_table_path(self, kind: WorkFile, shard: str = "") -> str:
        """Return the path of the file that `write_table` writes."""
        return f"{self._get_stem(kind, shard)}.parquet"

    def write_matrix(self, kind: WorkFile, matrix: np.ndarray, shard: str = "") -> None:
        """Write raw little-endian float32 values."""
        with filesystem.open_atomic(self.get_matrix_path(kind, shard), private=True) as file:
            file.write(np.ascontiguousarray(matrix, "<f4").ravel().data)

    def read_matrix_rows(self, kind: WorkFile, dimension: int, row_indices: np.ndarray, shard: str = "") -> np.ndarray:
        """Return the rows at the ascending `row_indices`, with one request for each cluster of them."""
        path = self.get_matrix_path(kind, shard)
        row_bytes = _FLOAT32_BYTES * dimension

        def read_cluster(indices: np.ndarray) -> np.ndarray:
            row_count = int(indices[-1] - indices[0]) + 1
            data = filesystem.read_bytes(path, int(indices[0]) * row_bytes, row_count * row_bytes)
            if len(data) != row_count * row_bytes:
                raise parquet_files.create_corruption_error(path)
            rows = np.frombuffer(data, "<f4").reshape(row_count, dimension)
            return rows if row_count == len(indices) else rows[indices - indices[0]]

        if len(row_indices) == 0:
            return np.zeros((0, dimension), np.float32)
        gaps = np.flatnonzero(np.diff(row_indices) * row_bytes > _MAX_SKIPPED_BYTES)
        clusters = list(prefetch(read_cluster, np.split(row_indices, gaps + 1), self.io_concurrency))
        return clusters[0] if len(clusters) == 1 else np.concatenate(clusters)

    def get_matrix_path(self, kind: WorkFile, shard: str = "") -> str:
        """Return the path of the file that `write_matrix` writes."""
        return f"{self._get_stem(kind, shard)}.f32"

    def write_segments(self, kind: WorkFile, shard: str, tables: Mapping[int, pa.Table], segment_count: int) -> None:
        """Write tables that `read_segment` reads one at a time: their offsets, followed by an Arrow stream for each."""
        streams = {index: _serialize_table(table) for index, table in sorted(tables.items())}
        sizes = np.zeros(segment_count + 1, "<i8")
        sizes[0] = sizes.nbytes
        for index, stream in streams.items():
            sizes[index + 1] = stream.size
        with filesystem.open_atomic(f"{self._get_stem(kind, shard)}.segments", private=True) as file:
            file.writelines([sizes.cumsum().tobytes(), *streams.values()])

    def read_segment(self, kind: WorkFile, shard: str, index: int) -> pa.Table | None:
        """Return the table that was written under `index`, or None."""
        path = f"{self._get_stem(kind, shard)}.segments"
        offset_data = filesystem.read_bytes(path, _OFFSET_BYTES * index, 2 * _OFFSET_BYTES)
        start, stop = np.frombuffer(offset_data, "<i8").tolist()
        if start == stop:
            return None
        return pa.ipc.open_stream(filesystem.read_bytes(path, start, stop - start)).read_all()

    def write_partitions(self, partitions: Iterable[Partition]) -> None:
        """Write PARTITIONS_FILE, which maps the rows of the labels to the stored blocks."""
        document = []
        for partition in partitions:
            blocks = [
                [block.name, block.row_count, block.other_faces, block.replaced_rows] for block in partition.blocks
            ]
            document.append([partition.name, partition.row_count, blocks])
        filesystem.write_bytes(f"{self.path}/{PARTITIONS_FILE}", json.dumps(document).encode(), private=True)

    def read_partitions(self) -> list[Partition]:
        """Return the partitions in PARTITIONS_FILE. The file stores their kind only in the names of the blocks."""
        document = json.loads(filesystem.read_bytes(f"{self.path}/{PARTITIONS_FILE}"))
        partitions = []
        for name, _, block_sizes in document:
            first_block_name = block_sizes[0][0]
            has_variants = PartitionKind.VARIANTS.has_block_name(first_block_name)
            kind = PartitionKind.VARIANTS if has_variants else PartitionKind.IMAGES
            partitions.append(Partition.from_block_sizes(name, block_sizes, kind))
        return partitions

    def compute_checksums(self, names: Iterable[str]) -> dict[str, str]:
        """Return the checksum of each retained file. Raises FileNotFoundError."""
        checksums = {}
        for name in names:
            with filesystem.open_file(f"{self.path}/{name}") as file:
                checksums[name] = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[call-overload]
        return checksums

    def _get_stem(self, kind: WorkFile, shard: str) -> str:
        return f"{self.path}/{kind}/{shard}" if shard else f"{self.path}/{kind}"


def split_table(table: pa.Table, segment_indices: np.ndarray) -> dict[int, pa.Table]:
    """Return the rows of `table` for each of their distinct `segment_indices`, as `write_segments` takes them."""
    sorted_table = table.take(np.argsort(segment_indices, kind="stable")).combine_chunks()
    distinct_indices, row_counts = np.unique(segment_indices, return_counts=True)
    segments = {}
    offset = 0
    for segment_index, row_count in zip(distinct_indices.tolist(), row_counts.tolist(), strict=True):
        segments[segment_index] = sorted_table.slice(offset, row_count)
        offset += row_count
    return segments


def _serialize_table(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def get_work_directory(output_directory: str, run_id: str) -> str:
    """Return the path of a run's work directory."""
    return f"{output_directory}/embeddings/runs/{run_id}"


def open_work_directory(job: Job) -> WorkDirectory:
    """Return the work directory of `job`."""
    return WorkDirectory(job.work_directory)


def open_retained_files(
    output_directory: str, run: Run, required_by: str, names: Iterable[str] = (PARTITIONS_FILE,)
) -> WorkDirectory:
    """Open a run's work directory, and verify the retained files `names`.

    Raises:
        FaceworthError: If one is missing or corrupt. The message names `required_by`.
    """
    work_directory = WorkDirectory(get_work_directory(output_directory, run.id))
    remedy = "rerun `faceworth label` to restore it"
    try:
        checksums = work_directory.compute_checksums(names)
    except FileNotFoundError:
        raise FaceworthError(
            f"{required_by} requires {output_directory}/embeddings, which is missing; {remedy}"
        ) from None
    for name, checksum in checksums.items():
        if run.checksums.get(name, checksum) != checksum:
            raise CorruptFileError(f"{required_by} requires {work_directory.path}/{name}, which is corrupt; {remedy}")
    return work_directory
