"""The stored faces, embeddings and quality scores in `<output>/embeddings`, readable only by their owner.

A table is a directory whose name is a fingerprint of everything that determined its rows. It has one Parquet shard
for each block. The other faces of a block's group photos are a block of their own, whose rows can replace its rows.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from faceworth import filesystem
from faceworth.filesystem import parquet_files
from faceworth.filesystem.directories import list_files
from faceworth.filesystem.prefetch import prefetch
from faceworth.schemas.columns import STORED_FACE_SCHEMA, STORED_QUALITIES, cast_to_schema
from faceworth.schemas.errors import CorruptFileError, FaceworthError
from faceworth.schemas.job import FACE_TABLE, Block, Partition, PartitionKind, Runtime
from faceworth.schemas.stages import Plan
from faceworth.scoring.embeddings import has_embedding, split_by_comparator

_BLOCK_PREFIXES = f"{PartitionKind.OTHER_FACES}|{PartitionKind.VARIANTS}"
_SHARD_PATTERN = re.compile(rf"[^/]+-[^/]+/(?P<block_name>(?P<prefix>{_BLOCK_PREFIXES})?[0-9a-f]{{24}})\.parquet")
_EMBEDDING_TYPE = np.dtype("<f4")
_MAX_SQUARED_LENGTH_ERROR = 1e-3  # Of a unit vector in float32, whose rounding causes far less
_MIN_READ_THREADS = 2  # One reads a shard while another copies rows.
_SCORE_COLUMN = "score"
# Earlier versions stored a quality model's table like a comparator's, with score / 100 in the column of SER-FIQ.
_LEGACY_SCORE_COLUMN = "serfiq"
_LEGACY_SCORE_SCALE = 100


class _Shard(NamedTuple):
    """A file of any table of any configuration."""

    path: str  # Below embeddings/
    block_name: str
    has_listed_images: bool  # False for variants and for the other faces of group photos


@dataclass(frozen=True)
class EmbeddingStore:
    """The tables of one configuration. A `table` argument is a key of `table_names`.

    Attributes:
        output_directory: The run's directory.
        table_names: The directory in embeddings/ of FACE_TABLE, of each comparator and of each quality model.
        score_tables: Those keys of `table_names` that are quality models.
    """

    output_directory: str
    table_names: dict[str, str]
    score_tables: frozenset[str] = frozenset()

    @property
    def io_concurrency(self) -> int:
        """The number of shards to read at once."""
        return filesystem.get_io_concurrency(self.output_directory)

    def has_intact_shard(self, table: str, block_name: str) -> bool:
        """Return whether the block's shard of `table` exists and passes its checks."""
        try:
            if table == FACE_TABLE:
                self.read_faces(block_name)
            elif table in self.score_tables:
                self.read_scores(table, block_name)
            else:
                self.read_embeddings(table, block_name)
        except CorruptFileError:
            return False
        return True

    def list_blocks(self, table: str) -> set[str]:
        """Return the names of the blocks that `table` has a shard of."""
        return {name.removesuffix(".parquet") for name in list_files(self._get_table_directory(table))}

    def record_runtime(self, table: str, runtime: Runtime) -> None:
        """Record that some of the table's rows were computed with `runtime`. Workers and resumed runs may differ."""
        path = f"{self._get_runtime_directory(table)}/{runtime.backend}.{runtime.precision}"
        filesystem.write_bytes(path, b"", private=True)

    def list_runtimes(self, table: str) -> list[Runtime]:
        """Return every runtime that `record_runtime` has recorded for `table`."""
        runtimes = []
        for file_name in list_files(self._get_runtime_directory(table)):
            backend, precision = file_name.split(".")
            runtimes.append(Runtime(backend, precision))
        return runtimes

    def write_faces(self, block_name: str, faces: pa.Table) -> None:
        """Write a block's rows of STORED_FACE_SCHEMA."""
        parquet_files.write_table(self._get_shard_path(FACE_TABLE, block_name), faces, private=True)

    def read_faces(self, block_name: str, columns: list[str] | None = None) -> pa.Table:
        """Return `columns`, or all, of a block's faces. Measures that format 1 did not store are null."""
        fields = [STORED_FACE_SCHEMA.field(name) for name in columns or STORED_FACE_SCHEMA.names]
        return cast_to_schema(self._read_shard(FACE_TABLE, block_name, columns), pa.schema(fields))

    def read_partition_faces(self, partition: Partition, columns: list[str] | None = None) -> pa.Table:
        """Return `columns`, or all, of a partition's faces. A group photo's row has the face of its subject."""

        def read_block(block: Block) -> pa.Table:
            faces = self.read_faces(block.name, columns)
            if not block.replaced_rows:
                return faces
            rows, other_rows = np.array(block.replaced_rows).T
            replacements = self.read_faces(block.other_faces, columns).take(other_rows)
            return replace_rows(faces, rows, replacements)

        return pa.concat_tables(prefetch(read_block, partition.blocks, self.io_concurrency))

    def write_scores(self, table: str, block_name: str, scores: np.ndarray) -> None:
        """Write a quality model's score of each row of a block, with NaN for a row without a face."""
        shard = pa.table({_SCORE_COLUMN: pa.array(scores, pa.float64())})
        parquet_files.write_table(self._get_shard_path(table, block_name), shard, private=True)

    def read_scores(self, table: str, block_name: str) -> np.ndarray:
        """Return the scores that `write_scores` or an earlier version stored. Raises CorruptFileError."""
        shard = self._read_shard(table, block_name)
        if _SCORE_COLUMN in shard.column_names:
            return shard[_SCORE_COLUMN].to_numpy()
        if _LEGACY_SCORE_COLUMN in shard.column_names:
            return shard[_LEGACY_SCORE_COLUMN].to_numpy().astype(np.float64) * _LEGACY_SCORE_SCALE
        raise parquet_files.create_corruption_error(self._get_shard_path(table, block_name))

    def read_partition_scores(self, table: str, partition: Partition) -> np.ndarray:
        """Return a quality model's score of the primary face in each row of `partition`."""
        block_names = [block.name for block in partition.blocks]
        block_scores = prefetch(partial(self.read_scores, table), block_names, self.io_concurrency)
        return np.concatenate(list(block_scores))

    def write_embeddings(self, table: str, block_name: str, embeddings: np.ndarray, qualities: np.ndarray) -> None:
        """Write a comparator's embeddings of a block, and `qualities`, which has the columns STORED_QUALITIES."""
        columns = {"embedding": _encode_embeddings(embeddings)}
        for name, values in zip(STORED_QUALITIES, qualities.T, strict=True):
            columns[name] = values.astype(np.float32)
        parquet_files.write_table(
            self._get_shard_path(table, block_name),
            pa.table(columns),
            private=True,
            compression="none",
            use_dictionary=False,
            write_statistics=False,
        )

    def read_embeddings(self, table: str, block_name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the embeddings and qualities. A missing embedding is zero; if all are, the dimension is 0."""
        shard = self._read_shard(table, block_name)
        embeddings = _decode_embeddings(shard["embedding"].combine_chunks())
        if embeddings is None:
            raise parquet_files.create_corruption_error(self._get_shard_path(table, block_name))
        quality_schema = pa.schema(dict.fromkeys(STORED_QUALITIES, pa.float32()))
        qualities = cast_to_schema(shard, quality_schema)  # Format 1 has no norm.
        return embeddings, np.column_stack([column.to_numpy() for column in qualities.columns])

    def read_partition_embeddings(
        self, partition: Partition, dimensions: Mapping[str, int], row_indices: np.ndarray | None = None
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the concatenated embeddings of the comparators in `dimensions`, and each one's qualities.

        With the ascending `row_indices`, return only those rows, and read only the blocks that contain one.
        """
        rows = np.arange(partition.row_count) if row_indices is None else row_indices
        spans = _find_block_spans(partition, rows)
        matrix = np.zeros((len(rows), sum(dimensions.values())), np.float32)
        qualities_by_comparator = {name: np.empty((len(rows), len(STORED_QUALITIES))) for name in dimensions}
        for name, view in split_by_comparator(matrix, dimensions).items():
            shards = prefetch(partial(self._read_block_embeddings, name), list(spans), self.io_concurrency)
            for (block, span), (embeddings, qualities) in zip(spans.items(), shards, strict=True):
                stored_dimension = embeddings.shape[1]
                if stored_dimension not in (0, dimensions[name]):
                    raise create_dimension_error(name, dimensions[name], stored_dimension)
                block_rows = _convert_to_slice(rows[span] - block.offset)
                view[span, :stored_dimension] = embeddings[block_rows]
                qualities_by_comparator[name][span] = qualities[block_rows]
        return matrix, qualities_by_comparator

    def take_embeddings(
        self, table: str, dimension: int, blocks: Sequence[Block], row_indices: np.ndarray
    ) -> np.ndarray:
        """Return the given rows of the concatenation of `blocks`, reading only the blocks that contain one."""
        offsets = np.cumsum([0, *(block.row_count for block in blocks)])
        block_indices = np.searchsorted(offsets, row_indices, "right") - 1
        selected = np.zeros((len(row_indices), dimension), np.float32)

        def copy_rows(block_index: int) -> None:
            embeddings, _ = self._read_block_embeddings(table, blocks[block_index])
            is_in_block = block_indices == block_index
            block_rows = row_indices[is_in_block] - offsets[block_index]
            selected[is_in_block, : embeddings.shape[1]] = embeddings[block_rows]

        thread_count = max(self.io_concurrency, _MIN_READ_THREADS)
        for _ in prefetch(copy_rows, np.unique(block_indices).tolist(), thread_count):
            pass  # Each call writes into `selected`.
        return selected

    def list_stale_shards(self, partitions: Iterable[Partition]) -> list[str]:
        """Return the shards of all tables, also of other configurations, whose block is in none of `partitions`."""
        current_names = set()
        for partition in partitions:
            for block in partition.blocks:
                current_names.add(block.name)
                current_names.add(block.other_faces)
        root = _get_root(self.output_directory)
        shards = _list_shards(self.output_directory)
        return [f"{root}/{shard.path}" for shard in shards if shard.block_name not in current_names]

    def _read_block_embeddings(self, table: str, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Return a block's embeddings and qualities. A group photo's row has those of its subject's face."""
        embeddings, qualities = self.read_embeddings(table, block.name)
        if not block.replaced_rows:
            return embeddings, qualities
        rows, other_rows = np.array(block.replaced_rows).T
        other_embeddings, other_qualities = self.read_embeddings(table, block.other_faces)
        embeddings = embeddings.copy()  # It may be a view of the file's bytes.
        embeddings[rows] = other_embeddings[other_rows]
        qualities[rows] = other_qualities[other_rows]
        return embeddings, qualities

    def _get_table_directory(self, table: str) -> str:
        return f"{_get_root(self.output_directory)}/{self.table_names[table]}"

    def _get_runtime_directory(self, table: str) -> str:
        return f"{_get_root(self.output_directory)}/runtimes/{self.table_names[table]}"

    def _get_shard_path(self, table: str, block_name: str) -> str:
        return f"{self._get_table_directory(table)}/{block_name}.parquet"

    def _read_shard(self, table: str, block_name: str, columns: list[str] | None = None) -> pa.Table:
        path = self._get_shard_path(table, block_name)
        try:
            return parquet_files.read_table(path, columns)
        except FileNotFoundError:
            raise CorruptFileError(f"{path} is missing; rerun `faceworth label` to recompute it") from None


def open_embedding_store(plan: Plan) -> EmbeddingStore:
    """Return the tables of `plan`."""
    return EmbeddingStore(plan.job.output_directory, plan.table_names, frozenset(plan.job.quality_model_names))


def read_stored_keys(output_directory: str) -> Iterator[np.ndarray]:
    """Yield the keys of the images with a stored face, under any configuration."""

    def read_keys(shard: _Shard) -> np.ndarray:
        try:
            faces = parquet_files.read_table(f"{_get_root(output_directory)}/{shard.path}", ["key", "error"])
        except CorruptFileError:
            return np.zeros(0, np.uint64)
        if faces.num_columns == 0:  # The table of a comparator that is named `faces`
            return np.zeros(0, np.uint64)
        return faces["key"].filter(faces["error"].is_null()).to_numpy()

    shards = _list_shards(output_directory)
    face_shards = [shard for shard in shards if shard.has_listed_images and shard.path.startswith("faces-")]
    return prefetch(read_keys, face_shards, filesystem.get_io_concurrency(output_directory))


def copy_missing_shards(source_directory: str, target_directory: str) -> None:
    """Give the run in `target_directory` the shards that only the run in `source_directory` has."""
    missing_shards = list(set(_list_shards(source_directory)) - set(_list_shards(target_directory)))
    source_paths = [f"{_get_root(source_directory)}/{shard.path}" for shard in missing_shards]
    target_paths = [f"{_get_root(target_directory)}/{shard.path}" for shard in missing_shards]
    filesystem.copy_files(source_paths, target_paths)


def find_unmeasured_faces(faces: pa.Table) -> np.ndarray:
    """Return a mask of the faces that lack the measures that were added after format 1."""
    return np.asarray(faces["sharpness"].is_valid()) & np.asarray(faces["occlusion"].is_null())


def replace_rows(table: pa.Table, indices: np.ndarray, replacements: pa.Table) -> pa.Table:
    """Return `table` with its rows at `indices` replaced by those of `replacements`."""
    order = np.arange(len(table))
    order[indices] = len(table) + np.arange(len(indices))
    return pa.concat_tables([table, replacements]).take(order)


def create_dimension_error(comparator_name: str, first: int, second: int) -> FaceworthError:
    """Return the error for given embeddings that have both the dimensions `first` and `second`."""
    return FaceworthError(f"embedding_{comparator_name} has {first} dimensions in some rows and {second} in others")


def _get_root(output_directory: str) -> str:
    return f"{output_directory}/embeddings"


def _list_shards(output_directory: str) -> list[_Shard]:
    shards = []
    for path in list_files(_get_root(output_directory)):
        match = _SHARD_PATTERN.fullmatch(path)
        if match:
            shards.append(_Shard(path, match["block_name"], has_listed_images=not match["prefix"]))
    return shards


def _encode_embeddings(embeddings: np.ndarray) -> pa.Array:
    """Return each row's raw bytes, which are read several times faster than Parquet's lists. A zero row is empty."""
    is_present = has_embedding(embeddings)
    row_bytes = _EMBEDDING_TYPE.itemsize * embeddings.shape[1]
    offsets = np.concatenate([[0], np.cumsum(is_present) * row_bytes]).astype(np.int32)
    present_rows = embeddings if is_present.all() else embeddings[is_present]
    values = np.ascontiguousarray(present_rows, _EMBEDDING_TYPE)
    return pa.Array.from_buffers(pa.binary(), len(embeddings), [None, pa.py_buffer(offsets), pa.py_buffer(values)])


def _decode_embeddings(column: pa.Array) -> np.ndarray | None:
    """Return the matrix that `_encode_embeddings` encoded, or None unless its rows are unit vectors of one length."""
    _, offset_buffer, value_buffer = column.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(column) + 1)
    lengths = np.diff(offsets) // _EMBEDDING_TYPE.itemsize
    present_count = np.count_nonzero(lengths)
    dimension = lengths.max()
    values = np.frombuffer(value_buffer, _EMBEDDING_TYPE, lengths.sum())
    if len(values) != present_count * dimension:
        return None
    present_rows = values.reshape(present_count, dimension)
    # Format 1 has no checksums, but corruption rarely leaves unit vectors.
    squared_lengths = np.einsum("ij,ij->i", present_rows, present_rows)
    if not (np.abs(squared_lengths - 1) < _MAX_SQUARED_LENGTH_ERROR).all():
        return None
    if present_count == len(column):
        return present_rows
    embeddings = np.zeros((len(column), dimension), np.float32)
    embeddings[lengths > 0] = present_rows
    return embeddings


def _find_block_spans(partition: Partition, rows: np.ndarray) -> dict[Block, slice]:
    """Return each block that contains some of the ascending `rows`, with the slice of `rows` that lies in it."""
    block_offsets = [block.offset for block in partition.blocks]
    bounds = np.searchsorted(rows, [*block_offsets, partition.row_count])
    spans = {}
    for block, start, stop in zip(partition.blocks, bounds[:-1], bounds[1:], strict=True):
        if start < stop:
            spans[block] = slice(start, stop)
    return spans


def _convert_to_slice(indices: np.ndarray) -> slice | np.ndarray:
    """Return ascending `indices` as a slice if they are consecutive, because slicing does not copy."""
    is_consecutive = indices[-1] - indices[0] + 1 == len(indices)
    return slice(indices[0], indices[-1] + 1) if is_consecutive else indices
