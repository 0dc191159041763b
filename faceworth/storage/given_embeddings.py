"""Storing the embeddings that a manifest provides, in the format of computed ones."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth import filesystem
from faceworth.schemas.columns import EMBEDDING_PREFIX, STORED_FACE_SCHEMA, cast_to_schema
from faceworth.schemas.fingerprints import compute_fingerprint
from faceworth.schemas.job import FACE_TABLE, Job, Partition
from faceworth.scoring.embeddings import has_embedding, l2_normalize
from faceworth.storage.embedding_store import EmbeddingStore, create_dimension_error
from faceworth.storage.labels import find_run
from faceworth.storage.partitions import fingerprint_columns, write_samples
from faceworth.storage.work_directory import WorkDirectory, get_work_directory


def get_given_table_names(job: Job) -> dict[str, str]:
    """Return the directory in the store of the faces and of each comparator's given embeddings."""
    table_names = {FACE_TABLE: f"faces-given-{compute_fingerprint(job.comparator_names)}"}
    for name in job.comparator_names:
        table_names[name] = f"{name}-given"
    return table_names


def import_partition(job: Job, partition_name: str, samples: pa.Table, path: str, change_token: str) -> Partition:
    """Write `samples` to the work directory, and their `embedding_<name>` columns to the store as one block.

    `change_token` must change whenever the embeddings at `path` do.
    """
    block_name = compute_fingerprint(path, change_token, fingerprint_columns(samples, ["key"]))
    _store_block(job, block_name, samples)
    write_samples(job, partition_name, samples)
    return Partition.from_block_sizes(partition_name, [(block_name, len(samples))])


def delete_unpublished_blocks(job: Job, partitions: Iterable[Partition]) -> None:
    """Undo the import of a rejected input, except for the blocks that the published run also has."""
    block_names = {block.name for partition in partitions for block in partition.blocks}
    store = EmbeddingStore(job.output_directory, get_given_table_names(job))
    published_partitions = []
    with suppress(FileNotFoundError, ValueError):
        run = find_run(job.output_directory)
        if run is not None:
            published_partitions = WorkDirectory(get_work_directory(job.output_directory, run.id)).read_partitions()
    stale_paths = store.list_stale_shards(published_partitions)
    filesystem.delete_files([path for path in stale_paths if PurePath(path).stem in block_names])


def _store_block(job: Job, block_name: str, samples: pa.Table) -> None:
    store = EmbeddingStore(job.output_directory, get_given_table_names(job))
    if all(store.has_intact_shard(table, block_name) for table in store.table_names):
        return
    has_any_embedding = np.zeros(len(samples), bool)
    for name in job.comparator_names:
        embeddings, norms = _convert_to_unit_matrix(samples[EMBEDDING_PREFIX + name], name)
        has_any_embedding |= has_embedding(embeddings)
        serfiq = np.full(len(samples), np.nan)
        store.write_embeddings(name, block_name, embeddings, np.column_stack([serfiq, norms]))
    faces = {
        "key": samples["key"],
        "status": np.where(has_any_embedding, "ok", "no_face"),
        "error": pa.array(np.full(len(samples), "no embedding was given"), mask=has_any_embedding),
        "box": samples["box"],
        "landmarks": samples["landmarks"],
    }
    store.write_faces(block_name, cast_to_schema(pa.table(faces), STORED_FACE_SCHEMA))


def _convert_to_unit_matrix(lists: pa.ChunkedArray, comparator_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the normalised embeddings and their norms. A null gives a row of zeros, and the norm NaN."""
    dimensions = pc.unique(pc.list_value_length(lists)).drop_null().to_pylist()
    if len(dimensions) > 1:
        raise create_dimension_error(comparator_name, dimensions[0], dimensions[1])
    dimension = dimensions[0] if dimensions else 0
    matrix = np.zeros((len(lists), dimension), np.float32)
    offset = 0
    norms = np.full(len(lists), np.nan)
    for chunk in lists.chunks:
        values = np.asarray(chunk.flatten()).reshape(len(chunk) - chunk.null_count, dimension)
        rows = offset + np.flatnonzero(chunk.is_valid())
        matrix[rows] = l2_normalize(values)
        norms[rows] = np.sqrt(np.einsum("ij,ij->i", values, values))
        offset += len(chunk)
    return matrix, norms
