"""A run's gallery: its subjects, references and centroids. It is retained, so that the run can be a `--calibration`.

References and centroids are in numbered shards, one for each range of subjects, after those that are inherited.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from faceworth.filesystem import parquet_files
from faceworth.filesystem.prefetch import prefetch
from faceworth.schemas.columns import REFERENCE_SCHEMA
from faceworth.scoring.gallery import AnchorMoments, GalleryMoments
from faceworth.scoring.identity import IdentityModel
from faceworth.scoring.image_rows import ImageRows
from faceworth.scoring.matching import Targets
from faceworth.storage.work_directory import WorkDirectory, WorkFile


class GalleryTable(StrEnum):
    """The tables that describe the whole gallery. The names are part of the storage format."""

    MODEL = "model"  # The IdentityModel
    PEOPLE = "people"  # In PEOPLE_SCHEMA
    SHARDS = "shards"  # The `centroid_count` of each shard
    INDEX = "index"  # The subject_key, digest and shard_index of each reference, sorted by subject_key
    MOMENTS = "moments"  # The AnchorMoments of each comparator


class ShardKind(StrEnum):
    """Each shard is a table and a matrix. The table has a checksum of each row of the matrix."""

    REFERENCES = "references"  # In REFERENCE_SCHEMA
    CENTROIDS = "centroids"  # From `compute_centroids`


@dataclass(frozen=True)
class GalleryStore:
    """The gallery in a work directory. With WorkFile.INHERITED as `tables`, it is the part from `--calibration`."""

    work_directory: WorkDirectory
    tables: WorkFile = WorkFile.GALLERY

    def write_table(self, name: GalleryTable, table: pa.Table) -> None:
        """Write one of the tables that describe the whole gallery."""
        self.work_directory.write_table(self.tables, table, name)

    def read_table(self, name: GalleryTable, columns: list[str] | None = None) -> pa.Table:
        """Return `columns`, or all, of one of the tables that describe the whole gallery."""
        return self.work_directory.read_table(self.tables, name, columns)

    def write_model(self, model: IdentityModel) -> None:
        """Write GalleryTable.MODEL."""
        self.write_table(GalleryTable.MODEL, pa.table({"json": [model.to_json()]}))

    @cached_property
    def model(self) -> IdentityModel:
        """The run's identity model."""
        return IdentityModel.from_json(self.read_table(GalleryTable.MODEL)["json"][0].as_py())

    def write_moments(self, moments: GalleryMoments) -> None:
        """Write GalleryTable.MOMENTS."""
        rows = [
            {"comparator": name, "count": item.count, "sum": item.scaled_sum, "gram": item.scaled_gram.ravel()}
            for name, item in moments.by_comparator.items()
        ]
        self.write_table(GalleryTable.MOMENTS, pa.Table.from_pylist(rows))

    @cached_property
    def moments(self) -> GalleryMoments:
        """The moments of all anchors."""
        table = self.read_table(GalleryTable.MOMENTS)
        by_comparator = {}
        for row, name in enumerate(table["comparator"].to_pylist()):
            scaled_sum = table["sum"][row].values.to_numpy()
            scaled_gram = table["gram"][row].values.to_numpy().reshape(len(scaled_sum), len(scaled_sum))
            by_comparator[name] = AnchorMoments(table["count"][row].as_py(), scaled_sum, scaled_gram)
        return GalleryMoments(by_comparator)

    @cached_property
    def people(self) -> pa.Table:
        """All subjects, in PEOPLE_SCHEMA."""
        return self.read_table(GalleryTable.PEOPLE).combine_chunks()

    @cached_property
    def centroid_counts(self) -> list[int]:
        """The number of centroids in each shard."""
        return self.read_table(GalleryTable.SHARDS)["centroid_count"].to_pylist()

    def write_shard(self, kind: ShardKind, shard_index: int, rows: ImageRows) -> None:
        """Write the table and the matrix of one shard."""
        name = _format_shard_name(kind, shard_index)
        table = rows.table.append_column("checksum", pa.array(_compute_checksums(rows.embeddings)))
        self.work_directory.write_matrix(WorkFile.GALLERY, rows.embeddings, name)
        self.work_directory.write_table(WorkFile.GALLERY, table, name)

    def read_shard(self, kind: ShardKind, shard_index: int) -> ImageRows:
        """Return one shard with all its embeddings. Raises CorruptFileError."""
        shard = self.open_shard(kind, shard_index)
        return ImageRows(shard.table, shard.read_embeddings(np.arange(len(shard.table))))

    def open_shard(self, kind: ShardKind, shard_index: int) -> Targets:
        """Read a shard's table, and leave its embeddings to be read on demand."""
        name = _format_shard_name(kind, shard_index)
        table = self.work_directory.read_table(WorkFile.GALLERY, name)
        return Targets(table.drop_columns("checksum"), partial(self._read_embeddings, name, table["checksum"]))

    def list_shard_paths(self) -> list[str]:
        """Return the paths of the table and the matrix of every shard."""
        paths = []
        for kind in ShardKind:
            for shard_index in range(len(self.centroid_counts)):
                name = _format_shard_name(kind, shard_index)
                paths.append(self.work_directory.get_table_path(WorkFile.GALLERY, name))
                paths.append(self.work_directory.get_matrix_path(WorkFile.GALLERY, name))
        return paths

    def write_index(self) -> pa.Table:
        """Write and return GalleryTable.INDEX."""

        def read_entries(shard_index: int) -> pa.Table:
            name = _format_shard_name(ShardKind.REFERENCES, shard_index)
            entries = self.work_directory.read_table(WorkFile.GALLERY, name, ["subject_key", "digest"])
            return entries.append_column("shard_index", pa.array(np.full(len(entries), shard_index, np.int32)))

        tables = prefetch(read_entries, range(len(self.centroid_counts)), self.work_directory.io_concurrency)
        index = pa.concat_tables(tables).sort_by("subject_key")
        self.write_table(GalleryTable.INDEX, index)
        return index

    def read_references(self, subject_keys: np.ndarray) -> ImageRows:
        """Return the references of the given subjects, reading only their embeddings."""
        indexed_keys, shard_indices = self._shards_by_subject
        positions = np.searchsorted(indexed_keys, subject_keys).clip(max=len(indexed_keys) - 1)
        positions = positions[indexed_keys[positions] == subject_keys]

        def read_from_shard(shard_index: int) -> ImageRows:
            shard = self.open_shard(ShardKind.REFERENCES, shard_index)
            rows = np.flatnonzero(np.isin(shard.table["subject_key"], subject_keys))
            return ImageRows(shard.table.take(rows), shard.read_embeddings(rows))

        needed_shards = np.unique(shard_indices[positions]).tolist()
        parts = list(prefetch(read_from_shard, needed_shards, self.work_directory.io_concurrency))
        if not parts:
            return ImageRows(REFERENCE_SCHEMA.empty_table(), np.zeros((0, self._dimension), np.float32))
        return ImageRows.concatenate(parts)

    def iter_references(self) -> Iterator[ImageRows]:
        """Yield all references, one shard at a time."""
        for shard_index in range(len(self.centroid_counts)):
            yield self.read_shard(ShardKind.REFERENCES, shard_index)

    def has_reference_digest(self, digests: pa.ChunkedArray) -> np.ndarray:
        """Return a mask of the `digests` that are those of a reference of any subject."""
        if digests.null_count == len(digests) or len(self._sorted_digests) == 0:
            return np.zeros(len(digests), bool)
        values = digests.fill_null(0).to_numpy()
        positions = np.searchsorted(self._sorted_digests, values).clip(max=len(self._sorted_digests) - 1)
        return self._sorted_digests[positions] == values

    def verify_files(self) -> None:
        """Raise CorruptFileError or FileNotFoundError unless every file is intact."""
        for name in GalleryTable:
            self.read_table(name, [])
        for kind in ShardKind:
            for shard_index in range(len(self.centroid_counts)):
                self.read_shard(kind, shard_index)

    @cached_property
    def _shards_by_subject(self) -> tuple[np.ndarray, np.ndarray]:
        index = self.read_table(GalleryTable.INDEX, ["subject_key", "shard_index"])
        return index["subject_key"].to_numpy(), index["shard_index"].to_numpy()

    @cached_property
    def _sorted_digests(self) -> np.ndarray:
        digests = self.read_table(GalleryTable.INDEX, ["digest"])["digest"]
        return np.sort(digests.drop_null().to_numpy())

    @property
    def _dimension(self) -> int:
        return sum(self.model.dimensions.values())

    def _read_embeddings(self, name: str, checksums: pa.ChunkedArray, row_indices: np.ndarray) -> np.ndarray:
        embeddings = self.work_directory.read_matrix_rows(WorkFile.GALLERY, self._dimension, row_indices, name)
        if (_compute_checksums(embeddings) != checksums.to_numpy()[row_indices]).any():
            raise parquet_files.create_corruption_error(self.work_directory.get_matrix_path(WorkFile.GALLERY, name))
        return embeddings


def _format_shard_name(kind: ShardKind, shard_index: int) -> str:
    return f"{kind}-{shard_index:05d}"


def _compute_checksums(embeddings: np.ndarray) -> np.ndarray:
    """Return the wrapping sum of each row's 32-bit words."""
    return np.ascontiguousarray(embeddings, "<f4").view("<u4").sum(axis=1, dtype=np.uint32)
