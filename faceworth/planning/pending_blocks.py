"""Finding the blocks that must be embedded, and the stale blocks whose stored rows they can reuse."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from faceworth.filesystem.prefetch import prefetch
from faceworth.planning.removal_checks import list_removed_datasets
from faceworth.schemas.errors import CorruptFileError
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.job import FACE_TABLE, Block, Job, Partition, PartitionKind
from faceworth.storage.embedding_store import EmbeddingStore
from faceworth.storage.work_directory import WorkFile, open_work_directory


def list_block_names(partitions: Iterable[Partition]) -> list[str]:
    """Return the names of all blocks of `partitions`, in order."""
    return [block.name for partition in partitions for block in partition.blocks]


def find_pending_blocks(
    job: Job, partitions: Sequence[Partition], store: EmbeddingStore, kind: PartitionKind
) -> Iterator[Block]:
    """Yield the blocks that lack a shard, each with the stale blocks of this `kind` that have some of its samples."""
    stored_names = {table: store.list_blocks(table) for table in store.table_names}
    complete_names = set.intersection(*stored_names.values())
    unused_names = stored_names[FACE_TABLE] - set(list_block_names(partitions))
    stale_names = sorted(filter(kind.has_block_name, unused_names))
    stale_index = _StaleBlockIndex(store, stale_names)
    removed_datasets = list_removed_datasets(job)

    for partition in partitions:
        pending_blocks = [block for block in partition.blocks if block.name not in complete_names]
        if not pending_blocks or not stale_names:
            yield from pending_blocks
            continue
        samples = open_work_directory(job).read_table(WorkFile.SAMPLES, partition.name, ["key", "sample_id"])
        keys = _list_possible_keys(samples, removed_datasets)
        for block in pending_blocks:
            block_keys = keys[block.offset : block.offset + block.row_count]
            yield replace(block, reusable_blocks=stale_index.find_blocks(block_keys.ravel()))


class _StaleBlockIndex:
    """Maps the key of a sample to the stale blocks that contain it."""

    def __init__(self, store: EmbeddingStore, block_names: list[str]) -> None:
        keys_by_block = list(prefetch(partial(_read_keys, store), block_names, store.io_concurrency))
        keys = np.concatenate([np.zeros(0, np.uint64), *keys_by_block])
        row_counts = [len(block_keys) for block_keys in keys_by_block]
        block_indices = np.repeat(np.arange(len(block_names)), row_counts)
        order = np.argsort(keys)
        self._block_names = block_names
        self._sorted_keys = keys[order]
        self._block_indices = block_indices[order]

    def find_blocks(self, keys: np.ndarray) -> tuple[str, ...]:
        """Return the sorted names of the blocks that contain any of `keys`."""
        starts = np.searchsorted(self._sorted_keys, keys, "left")
        stops = np.searchsorted(self._sorted_keys, keys, "right")
        block_indices = set()
        for start, stop in zip(starts, stops, strict=True):
            block_indices.update(self._block_indices[start:stop].tolist())
        return tuple(self._block_names[index] for index in sorted(block_indices))


def _list_possible_keys(samples: pa.Table, removed_datasets: list[str]) -> np.ndarray:
    """Return a row for each sample: its key, and the key that it had if its data set is a renamed one."""
    columns = [samples["key"].to_numpy()]
    for dataset in removed_datasets:
        columns.append(hash_keys(dataset, samples["sample_id"].to_pylist()))
    return np.column_stack(columns)


def _read_keys(store: EmbeddingStore, block_name: str) -> np.ndarray:
    try:
        return store.read_faces(block_name, ["key"])["key"].to_numpy()
    except CorruptFileError:
        return np.zeros(0, np.uint64)
