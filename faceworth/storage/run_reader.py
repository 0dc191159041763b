"""Reading a run's labels together with its embeddings, in samples that fit in memory."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from faceworth import filesystem
from faceworth.filesystem import parquet_files
from faceworth.schemas.fingerprints import hash_keys
from faceworth.schemas.job import Block
from faceworth.schemas.options import PathLike
from faceworth.schemas.run import Run
from faceworth.storage.embedding_store import EmbeddingStore
from faceworth.storage.label_parts import list_label_parts
from faceworth.storage.labels import find_excluded_rows, list_label_files, list_part_files, read_run
from faceworth.storage.work_directory import WorkDirectory, get_work_directory, open_retained_files


@dataclass(frozen=True)
class RunReader:
    """Reads the labels and the embeddings of one run.

    Attributes:
        output_directory: The run's output directory.
        run: Its run.json.
        labels_directory: The directory of its label files, which is a staging directory until the run is published.
    """

    output_directory: str
    run: Run
    labels_directory: str

    @classmethod
    def open(cls, output_directory: PathLike, required_by: str) -> "RunReader":
        """Open a finished run. Raises FaceworthError, naming `required_by`, if labels or embeddings are missing."""
        directory = filesystem.normalize_path(output_directory)
        run = read_run(output_directory)
        label_paths = list_label_files(directory)
        labels_directory = posixpath.dirname(label_paths[0])
        open_retained_files(directory, run, required_by)
        return cls(directory, run, labels_directory)

    def iter_tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield each file of labels, with the added column `_row`: the row's index in the run."""
        distinct_columns = list(dict.fromkeys(columns)) if columns else None
        offset = 0
        for path in list_part_files(self.labels_directory, self.run.id):
            table = parquet_files.read_table(path, distinct_columns)
            row_indices = np.arange(offset, offset + len(table))
            yield table.append_column("_row", pa.array(row_indices))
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

        The sample is sorted by the added column `_subject`, a seeded hash. It never has a row that is `excluded`.
        """
        sample = None
        match_count = 0
        random = np.random.default_rng(seed)
        for labels in self.iter_tables(["dataset", "subject", "status", *columns]):
            rows = labels.filter(predicate(labels) & ~find_excluded_rows(labels))
            match_count += len(rows)
            rows = rows.append_column("_subject", pa.array(hash_subjects(rows, seed)))
            rows = rows.append_column("_priority", pa.array(random.random(len(rows))))
            if sample is not None:
                rows = pa.concat_tables([sample, rows])
            sample = take_by_priority(rows, max_rows=max_rows, max_per_subject=max_per_subject)
        return sample, match_count

    def read_embeddings(self, comparator_name: str, row_indices: np.ndarray) -> np.ndarray:
        """Return one comparator's embedding of each of `row_indices`, which are values of `_row`."""
        work_directory = WorkDirectory(get_work_directory(self.output_directory, self.run.id))
        blocks: list[Block] = []
        for partition in work_directory.read_partitions():
            blocks += partition.blocks
        store = EmbeddingStore(self.output_directory, self.run.tables)
        return store.take_embeddings(comparator_name, self.run.dimensions[comparator_name], blocks, row_indices)


def iter_labels_with_digests(output_directory: PathLike) -> Iterator[pa.Table]:
    """Yield each file of labels. For format 1, `image_digest` comes from the stored faces, unless they were deleted."""
    for part in list_label_parts(output_directory):
        yield part.read_rows()


def list_digest_columns(run: Run) -> list[str]:
    """Return `image_digest` if the run's label files have that column, as those of format 1 do not."""
    return ["image_digest"] if run.format_version > 1 else []


def hash_subjects(labels: pa.Table, seed: int | str) -> np.ndarray:
    """Return a 64-bit hash of each row's `dataset` and `subject`. Each `seed` gives independent hashes."""
    names = pc.binary_join_element_wise(labels["dataset"], labels["subject"].fill_null(""), "\0")
    encoded_names = names.combine_chunks().dictionary_encode()
    distinct_hashes = hash_keys(str(seed), encoded_names.dictionary.to_pylist())
    return distinct_hashes[encoded_names.indices]


def take_by_priority(rows: pa.Table, *, max_rows: int, max_per_subject: int) -> pa.Table:
    """Return the first `max_rows` in the order of `_subject` and `_priority`, with `max_per_subject` of a subject."""
    subjects = rows["_subject"].to_numpy()
    order = np.lexsort((rows["_priority"].to_numpy(), subjects))
    sorted_subjects = subjects[order]
    subject_starts = np.searchsorted(sorted_subjects, sorted_subjects)
    ranks_in_subject = np.arange(len(order)) - subject_starts
    indices = order[ranks_in_subject < max_per_subject]
    return rows.take(indices[:max_rows])
