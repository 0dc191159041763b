"""The stored other faces of group photos, which a rerun reuses when it tries those of a different set of photos.

A block of other faces has, for each of its photos, one row for each face besides the primary one, in order of rank.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth.schemas.errors import FaceworthError, StorageError
from faceworth.schemas.fingerprints import compute_fingerprint
from faceworth.schemas.job import Partition, PartitionKind
from faceworth.scoring.embeddings import split_by_comparator
from faceworth.storage.embedding_store import EmbeddingStore
from faceworth.storage.labels import read_run
from faceworth.storage.partitions import read_published_partitions


def format_other_faces_name(faces: pa.Table) -> str:
    """Return the name of the block that stores `faces`, which have their photo's `digest` and their `rank`."""
    fingerprint = compute_fingerprint(faces["digest"].to_pylist(), faces["rank"].to_pylist())
    return PartitionKind.OTHER_FACES.format_block_name(fingerprint)


def read_published_other_faces(output_directory: str) -> dict[str, str]:
    """Return the name of the other faces of each block of the published run that has any."""
    try:
        partitions = read_published_partitions(output_directory, read_run(output_directory))
    except StorageError:
        raise
    except (FaceworthError, ValueError):  # Format 1 has no checksums, so its JSON may be invalid.
        return {}
    blocks = (block for partition in partitions for block in partition.blocks)
    return {block.name: block.other_faces for block in blocks if block.other_faces}


def is_block_stored(store: EmbeddingStore, block_name: str) -> bool:
    """Return whether every table of `store` has an intact shard of the block."""
    return all(store.has_intact_shard(table, block_name) for table in store.table_names)


def find_stored_faces(store: EmbeddingStore, block_names: Sequence[str], faces: pa.Table) -> np.ndarray:
    """Return a mask of the `faces` whose photo is in one of the blocks."""
    is_stored = np.zeros(len(faces), bool)
    for name in block_names:
        is_stored |= np.isin(faces["digest"], store.read_faces(name, ["digest"])["digest"])
    return is_stored


def assemble_other_faces(
    store: EmbeddingStore, source_names: Sequence[str], faces: pa.Table, dimensions: Mapping[str, int]
) -> None:
    """Write the block of `faces` from the rows of the stored blocks `source_names`, which have all their photos."""
    tables = [store.read_faces(name) for name in source_names]
    block_sizes = [(name, len(table)) for name, table in zip(source_names, tables, strict=True)]
    sources = Partition.from_block_sizes("", block_sizes, PartitionKind.OTHER_FACES)
    stored_faces = pa.concat_tables(tables)
    first_rows = pc.index_in(faces["digest"], stored_faces["digest"]).to_numpy()
    rows = first_rows + faces["rank"].to_numpy() - 1

    block_name = format_other_faces_name(faces)
    store.write_faces(block_name, stored_faces.take(rows))
    embeddings, qualities = store.read_partition_embeddings(sources, dimensions)
    for comparator_name, view in split_by_comparator(embeddings, dimensions).items():
        store.write_embeddings(comparator_name, block_name, view[rows], qualities[comparator_name][rows])
