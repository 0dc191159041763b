"""The stored faces and embeddings in `<output>/embeddings`, readable only by their owner.

A table is a directory whose name is a fingerprint of everything that determined its rows. It has one Parquet shard
for each block. The other faces of a block's group photos are a block of their own, whose rows can replace its rows.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from faceworth import filesystem
from faceworth.filesystem import parquet_files
from faceworth.filesystem.directories import list_files
from faceworth.filesystem.prefetch import prefetch
from faceworth.schemas.columns import STORED_FACE_SCHEMA, STORED_QUALITIES, cast_to_schema
from faceworth.schemas.errors import CorruptFileError, FaceworthError
from faceworth.schemas.job import FACE_TABLE, OTHER_FACES_PREFIX, VARIANTS_PREFIX, Block, Partition, Runtime
from faceworth.schemas.stages import Plan
from faceworth.scoring.embeddings import has_embedding, split_by_comparator

_match_shard = re.compile(
    rf"[^/]+-[^/]+/((?:{OTHER_FACES_PREFIX}|{VARIANTS_PREFIX})?[0-9a-f]{{24}})\.parquet"
).fullmatch


@dataclass(frozen=True)
class EmbeddingStore:
    """The tables of one configuration. A `table` argument is FACE_TABLE or a comparator's name."""

    output_directory: str
    table_names: dict[str, str]

    @property
    def _root(self) -> str:
        return f"{self.output_directory}/embeddings"

    @property
    def io_concurrency(self) -> int:
        return filesystem.get_io_concurrency(self.output_directory)

    def has_intact_shard(self, table: str, block_name: str) -> bool:
        try:
            self.read_faces(block_name) if table == FACE_TABLE else self.read_embeddings(table, block_name)
        except CorruptFileError:
            return False
        return True

    def list_blocks(self, table: str) -> set[str]:
        return {name.removesuffix(".parquet") for name in list_files(f"{self._root}/{self.table_names[table]}")}

    def record_runtime(self, table: str, runtime: Runtime) -> None:
        """Record that some of the table's rows were computed with `runtime`. Workers and resumed runs may differ."""
        path = f"{self._root}/runtimes/{self.table_names[table]}/{runtime.backend}.{runtime.precision}"
        filesystem.write_bytes(path, b"", private=True)

    def list_runtimes(self, table: str) -> list[Runtime]:
        return [Runtime(*name.split(".")) for name in list_files(f"{self._root}/runtimes/{self.table_names[table]}")]

    def write_faces(self, block_name: str, faces: pa.Table) -> None:
        parquet_files.write_table(self._get_shard_path(FACE_TABLE, block_name), faces, private=True)

    def read_faces(self, block_name: str, columns: list[str] | None = None) -> pa.Table:
        """Measures that format 1 did not store are null."""
        schema = pa.schema(map(STORED_FACE_SCHEMA.field, columns or STORED_FACE_SCHEMA.names))
        return cast_to_schema(self._read_shard(FACE_TABLE, block_name, columns), schema)

    def read_partition_faces(self, partition: Partition, columns: list[str] | None = None) -> pa.Table:
        def read_block(block: Block) -> pa.Table:
            faces = self.read_faces(block.name, columns)
            if not block.replaced_rows:
                return faces
            rows, other_rows = np.array(block.replaced_rows).T
            return replace_rows(faces, rows, self.read_faces(block.other_faces, columns).take(other_rows))

        return pa.concat_tables(prefetch(read_block, partition.blocks, self.io_concurrency))

    def write_embeddings(self, table: str, block_name: str, embeddings: np.ndarray, qualities: np.ndarray) -> None:
        """Write raw little-endian float32 values, which are read several times faster than Parquet's lists.

        `qualities` has a column for each of STORED_QUALITIES.
        """
        mask = has_embedding(embeddings)
        offsets = np.concatenate([[0], np.cumsum(mask) * 4 * embeddings.shape[1]]).astype(np.int32)
        values = np.ascontiguousarray(embeddings if mask.all() else embeddings[mask], "<f4")
        column = pa.Array.from_buffers(pa.binary(), len(mask), [None, pa.py_buffer(offsets), pa.py_buffer(values)])
        shard = pa.table(
            {"embedding": column, **dict(zip(STORED_QUALITIES, qualities.T.astype(np.float32), strict=True))}
        )
        options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        parquet_files.write_table(self._get_shard_path(table, block_name), shard, True, **options)

    def read_embeddings(self, table: str, block_name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the embeddings and qualities. A missing embedding is zero; if all are, the dimension is 0."""
        shard = self._read_shard(table, block_name)
        _, offsets, data = shard["embedding"].combine_chunks().buffers()
        lengths = np.diff(np.frombuffer(offsets, np.int32, len(shard) + 1)) // 4
        embeddings = np.frombuffer(data, "<f4", lengths.sum())
        is_valid = len(embeddings) == np.count_nonzero(lengths) * lengths.max()
        if is_valid:
            embeddings = embeddings.reshape(np.count_nonzero(lengths), lengths.max())
        # Format 1 has no checksums, but corruption rarely leaves unit vectors.
        if not (is_valid and (np.abs(np.einsum("ij,ij->i", embeddings, embeddings) - 1) < 1e-3).all()):
            raise parquet_files.create_corruption_error(self._get_shard_path(table, block_name))
        if len(embeddings) < len(shard):
            values = embeddings
            embeddings = np.zeros((len(shard), lengths.max()), np.float32)
            embeddings[lengths > 0] = values
        qualities = cast_to_schema(
            shard, pa.schema(dict.fromkeys(STORED_QUALITIES, pa.float32()))
        )  # Format 1 has no norm.
        return embeddings, np.column_stack([column.to_numpy() for column in qualities.columns])

    def read_partition_embeddings(
        self, partition: Partition, dimensions: Mapping[str, int], row_indices: np.ndarray | None = None
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the concatenated embeddings of the comparators in `dimensions`, and each one's qualities.

        With the ascending `row_indices`, return only those rows, and read only the blocks that contain one.
        """
        rows = np.arange(partition.row_count) if row_indices is None else row_indices
        bounds = np.searchsorted(rows, [*(block.offset for block in partition.blocks), partition.row_count])
        spans = {block: slice(*span) for block, span in zip(partition.blocks, pairwise(bounds), strict=True)}
        blocks = [block for block, span in spans.items() if span.start < span.stop]
        matrix = np.zeros((len(rows), sum(dimensions.values())), np.float32)
        all_qualities = {name: np.empty((len(rows), len(STORED_QUALITIES))) for name in dimensions}
        for name, view in split_by_comparator(matrix, dimensions).items():
            shards = prefetch(partial(self._read_block_embeddings, name), blocks, self.io_concurrency)
            for block, (embeddings, qualities) in zip(blocks, shards, strict=True):
                if embeddings.shape[1] not in (0, dimensions[name]):
                    raise create_dimension_error(name, dimensions[name], embeddings.shape[1])
                block_rows = _convert_to_slice(rows[spans[block]] - block.offset)
                view[spans[block], : embeddings.shape[1]] = embeddings[block_rows]
                all_qualities[name][spans[block]] = qualities[block_rows]
        return matrix, all_qualities

    def take_embeddings(
        self, table: str, dimension: int, blocks: Sequence[Block], row_indices: np.ndarray
    ) -> np.ndarray:
        """Return the given rows of the concatenation of `blocks`, reading only the blocks that contain one."""
        offsets = np.cumsum([0, *(block.row_count for block in blocks)])
        block_indices = np.searchsorted(offsets, row_indices, "right") - 1
        selected = np.zeros((len(row_indices), dimension), np.float32)

        def copy_rows(block_index: int) -> None:
            embeddings = self._read_block_embeddings(table, blocks[block_index])[0]
            mask = block_indices == block_index
            selected[mask, : embeddings.shape[1]] = embeddings[row_indices[mask] - offsets[block_index]]

        list(prefetch(copy_rows, np.unique(block_indices).tolist(), max(self.io_concurrency, 2)))
        return selected

    def list_stale_shards(self, partitions: Iterable[Partition]) -> list[str]:
        """Return the shards of all tables, also of other configurations, whose block is in none of `partitions`."""
        current_names = {name for p in partitions for block in p.blocks for name in (block.name, block.other_faces)}
        shards = _list_shards(self.output_directory)
        return [f"{self._root}/{path}" for path, block_name in shards if block_name not in current_names]

    def _read_block_embeddings(self, table: str, block: Block) -> tuple[np.ndarray, np.ndarray]:
        arrays = self.read_embeddings(table, block.name)
        if block.replaced_rows:
            arrays = (arrays[0].copy(), arrays[1].copy())
            rows, other_rows = np.array(block.replaced_rows).T
            for array, other in zip(arrays, self.read_embeddings(table, block.other_faces), strict=True):
                array[rows] = other[other_rows]
        return arrays

    def _get_shard_path(self, table: str, block_name: str) -> str:
        return f"{self._root}/{self.table_names[table]}/{block_name}.parquet"

    def _read_shard(self, table: str, block_name: str, columns: list[str] | None = None) -> pa.Table:
        path = self._get_shard_path(table, block_name)
        try:
            return parquet_files.read_table(path, columns)
        except FileNotFoundError:
            raise CorruptFileError(f"{path} is missing; rerun `faceworth label` to recompute it") from None


def _convert_to_slice(indices: np.ndarray) -> slice | np.ndarray:
    """Return ascending `indices` as a slice if they are consecutive, because slicing does not copy."""
    is_consecutive = indices[-1] - indices[0] + 1 == len(indices)
    return slice(indices[0], indices[-1] + 1) if is_consecutive else indices


def open_embedding_store(plan: Plan) -> EmbeddingStore:
    return EmbeddingStore(plan.job.output_directory, plan.table_names)


def read_stored_keys(output_directory: str) -> Iterator[np.ndarray]:
    """Yield the keys of the images with a stored face, under any configuration."""
    paths = (path for path, name in _list_shards(output_directory) if "-" not in name)

    def read_keys(path: str) -> np.ndarray:
        with suppress(CorruptFileError):
            faces = parquet_files.read_table(f"{output_directory}/embeddings/{path}", ["key", "error"])
            if faces.num_columns:  # A comparator may also be named `faces`.
                return faces["key"].filter(faces["error"].is_null()).to_numpy()
        return np.zeros(0, np.uint64)

    face_paths = (path for path in paths if path.startswith("faces-"))
    return prefetch(read_keys, face_paths, filesystem.get_io_concurrency(output_directory))


def copy_missing_shards(source_directory: str, target_directory: str) -> None:
    """Give the run in `target_directory` the shards that only the run in `source_directory` has."""
    paths = [path for path, _ in set(_list_shards(source_directory)) - set(_list_shards(target_directory))]
    filesystem.copy_files(
        *([f"{directory}/embeddings/{path}" for path in paths] for directory in (source_directory, target_directory))
    )


def _list_shards(output_directory: str) -> list[tuple[str, str]]:
    """Return each shard's path below embeddings/ and its block's name."""
    return [(path, match[1]) for path in list_files(f"{output_directory}/embeddings") if (match := _match_shard(path))]


def find_unmeasured_faces(faces: pa.Table) -> np.ndarray:
    """Return a mask of the faces that lack the measures that were added after format 1."""
    return np.asarray(faces["sharpness"].is_valid()) & np.asarray(faces["occlusion"].is_null())


def replace_rows(table: pa.Table, indices: np.ndarray, replacements: pa.Table) -> pa.Table:
    order = np.arange(len(table))
    order[indices] = len(table) + np.arange(len(indices))
    return pa.concat_tables([table, replacements]).take(order)


def create_dimension_error(comparator_name: str, first: int, second: int) -> FaceworthError:
    return FaceworthError(f"embedding_{comparator_name} has {first} dimensions in some rows and {second} in others")
