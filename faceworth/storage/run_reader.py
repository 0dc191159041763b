"""Reading a run's labels together with its embeddings, in samples that fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth import filesystem
from faceworth.filesystem import parquet_files
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.options import PathLike
from faceworth.schemas.run import Run
from faceworth.scoring.label_columns import format_digests
from faceworth.storage.embedding_store import EmbeddingStore
from faceworth.storage.labels import iter_labels, list_label_files, list_part_files, read_run
from faceworth.storage.work_directory import WorkDirectory, get_work_directory, open_retained_files


@dataclass(frozen=True)
class RunReader:
    output_directory: str
    run: Run
    labels_directory: str  # In the staging directory, until the run is published

    @classmethod
    def open(cls, output_directory: PathLike, required_by: str) -> "RunReader":
        """Raises FaceworthError, naming `required_by`, if the labels or the embeddings are missing."""
        directory = filesystem.normalize_path(output_directory)
        run = read_run(output_directory)
        labels_directory = list_label_files(directory)[0].rpartition("/")[0]
        open_retained_files(directory, run, required_by)
        return cls(directory, run, labels_directory)

    def iter_tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield each file of labels, with the added column `_row`: the row's index in the run."""
        offset = 0
        for path in list_part_files(self.labels_directory, self.run.id):
            table = parquet_files.read_table(path, list(dict.fromkeys(columns)) if columns else None)
            yield table.append_column("_row", pa.array(np.arange(offset, offset + len(table))))
            offset += len(table)

    def sample_subjects(
        self,
        columns: Sequence[str],
        predicate: Callable[[pa.Table], np.ndarray],
        *,
        max_rows: int,
        max_per_subject: int,
        seed: int,
    ) -> tuple[pa.Table, int]:
        """Return a seeded sample of subjects' rows that satisfy `predicate`, and the number of all rows that do.

        The sample is sorted by the added column `_subject`, a seeded hash.
        """
        sample: list[pa.Table] = []
        match_count = 0
        random = np.random.default_rng(seed)
        for table in self.iter_tables(["dataset", "subject", *columns]):
            table = table.filter(predicate(table))
            match_count += len(table)
            table = table.append_column("_subject", pa.array(hash_subjects(table, seed)))
            table = pa.concat_tables([*sample, table.append_column("_priority", pa.array(random.random(len(table))))])
            order = np.lexsort((table["_priority"].to_numpy(), table["_subject"].to_numpy()))
            subjects = table["_subject"].to_numpy()[order]
            rank_in_subject = np.arange(len(order)) - np.searchsorted(subjects, subjects)
            sample = [table.take(order[rank_in_subject < max_per_subject][:max_rows])]
        return sample[0], match_count

    def read_embeddings(self, comparator_name: str, row_indices: np.ndarray) -> np.ndarray:
        partitions = WorkDirectory(get_work_directory(self.output_directory, self.run.id)).read_partitions()
        blocks = [block for partition in partitions for block in partition.blocks]
        store = EmbeddingStore(self.output_directory, self.run.tables)
        return store.take_embeddings(comparator_name, self.run.dimensions[comparator_name], blocks, row_indices)


def iter_labels_with_digests(output_directory: PathLike) -> Iterator[pa.Table]:
    """Yield each file of labels. For format 1, `image_digest` comes from the stored faces, unless they were deleted."""
    directory = filesystem.normalize_path(output_directory)
    run = read_run(output_directory)
    partitions = []
    if run.format_version == 1:
        with suppress(FileNotFoundError):
            partitions = WorkDirectory(get_work_directory(directory, run.id)).read_partitions()
    for index, labels in enumerate(iter_labels(directory)):
        if partitions:
            faces = EmbeddingStore(directory, run.tables).read_partition_faces(partitions[index], ["digest"])
            labels = labels.append_column("image_digest", format_digests(faces["digest"]))
        yield labels


def hash_subjects(labels: pa.Table, seed: int) -> np.ndarray:
    names = pc.binary_join_element_wise(labels["dataset"], labels["subject"].fill_null(""), "\0")
    encoded = names.combine_chunks().dictionary_encode()
    return hash_keys(str(seed), encoded.dictionary.to_pylist())[encoded.indices]
