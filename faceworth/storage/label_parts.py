"""A finished run's label files, as descriptors that parallel tasks read independently."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from faceworth import filesystem
from faceworth.filesystem import parquet_files
from faceworth.schemas.errors import FaceworthError
from faceworth.schemas.job import Partition
from faceworth.schemas.options import PathLike
from faceworth.scoring.label_columns import format_digests
from faceworth.storage.embedding_store import EmbeddingStore
from faceworth.storage.labels import list_label_files, read_run
from faceworth.storage.work_directory import WorkDirectory, get_work_directory


@dataclass(frozen=True)
class StoredDigests:
    """The stored faces of one partition of format 1, whose labels lack the column `image_digest`."""

    output_directory: str
    table_names: dict[str, str]
    partition: Partition

    def read_digests(self) -> pa.Array:
        """Return the values of `image_digest` for the partition's rows."""
        store = EmbeddingStore(self.output_directory, self.table_names)
        faces = store.read_partition_faces(self.partition, ["digest"])
        return format_digests(faces["digest"])


@dataclass(frozen=True)
class LabelPart:
    """One file of labels."""

    path: str
    stored_digests: StoredDigests | None = None

    def read_rows(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Return those of `columns` that the file has, or all of its columns.

        Raises:
            FaceworthError: If the file is corrupt, or a rerun has deleted it.
        """
        try:
            labels = parquet_files.read_table(self.path, None if columns is None else list(columns))
        except FileNotFoundError:
            raise FaceworthError(f"{self.path} no longer exists, because its run was replaced or deleted") from None
        needs_digests = columns is None or "image_digest" in columns
        if self.stored_digests and needs_digests:
            labels = labels.append_column("image_digest", self.stored_digests.read_digests())
        return labels


def list_label_parts(output_directory: PathLike) -> list[LabelPart]:
    """Return the label files of the published run, in input order. Raises FaceworthError if one is missing."""
    directory = filesystem.normalize_path(output_directory)
    run = read_run(output_directory)
    paths = list_label_files(output_directory)
    if run.format_version > 1:
        return [LabelPart(path) for path in paths]
    try:
        partitions = WorkDirectory(get_work_directory(directory, run.id)).read_partitions()
    except FileNotFoundError:  # The user has deleted embeddings/, so the images cannot be verified.
        return [LabelPart(path) for path in paths]
    return [
        LabelPart(path, StoredDigests(directory, run.tables, partition))
        for path, partition in zip(paths, partitions, strict=True)
    ]


def iter_sample_uris(parts: Sequence[LabelPart]) -> Iterator[str]:
    """Yield the image URIs of the first and the last of `parts`, which show on what storage the images are."""
    for part in (parts[0], parts[-1]):
        uris = part.read_rows(["uri"])["uri"]
        yield from uris.drop_null().to_pylist()
