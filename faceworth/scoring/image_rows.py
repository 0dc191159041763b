"""A table of images together with their embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

_EMBEDDING_COLUMN = "embedding"


@dataclass(frozen=True)
class ImageRows:
    """Each row of `table` describes the same row of `embeddings`, in which all comparators' are concatenated."""

    table: pa.Table
    embeddings: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence["ImageRows"]) -> "ImageRows":
        """Join `parts`. A column that a part lacks is null there."""
        if len(parts) == 1:
            return parts[0]
        table = pa.concat_tables([part.table for part in parts], promote_options="default")
        return cls(table.combine_chunks(), np.concatenate([part.embeddings for part in parts]))

    @classmethod
    def from_table(cls, table: pa.Table) -> "ImageRows":
        """Return the rows of a table from `to_table`."""
        lists = table[_EMBEDDING_COLUMN].combine_chunks()
        embeddings = lists.flatten().to_numpy().reshape(len(table), lists.type.list_size)
        return cls(table.drop_columns(_EMBEDDING_COLUMN), embeddings)

    def to_table(self) -> pa.Table:
        """Return the table with the embeddings as a column."""
        lists = pa.FixedSizeListArray.from_arrays(self.embeddings.ravel(), self.embeddings.shape[1])
        return self.table.append_column(_EMBEDDING_COLUMN, lists)

    def __len__(self) -> int:
        return len(self.embeddings)

    def take(self, row_indices: np.ndarray) -> "ImageRows":
        """Return the rows at `row_indices`."""
        return ImageRows(self.table.take(row_indices), self.embeddings[row_indices])

    def get_values(self, column: str) -> np.ndarray:
        """Return a column as an array, in which a null number is NaN."""
        return self.table[column].to_numpy()

    def get_mask(self, column: str) -> np.ndarray:
        """Return a boolean column. It is false for nulls, and everywhere if the table lacks it."""
        if column not in self.table.column_names:
            return np.zeros(len(self), bool)
        return np.asarray(self.table[column].fill_null(False))

    @cached_property
    def subject_keys(self) -> np.ndarray:
        """The distinct subjects, sorted."""
        return np.unique(self.get_values("subject_key"))

    @cached_property
    def subject_indices(self) -> np.ndarray:
        """Each row's index in `subject_keys`."""
        return np.searchsorted(self.subject_keys, self.get_values("subject_key"))

    def count_by_subject(self, mask: np.ndarray) -> np.ndarray:
        """Return for each of `subject_keys` the number of its rows for which `mask` is true."""
        return np.bincount(self.subject_indices[mask], minlength=len(self.subject_keys))

    def count_in_subject(self, mask: np.ndarray) -> np.ndarray:
        """Return for each row the number of its subject's rows for which `mask` is true."""
        return self.count_by_subject(mask)[self.subject_indices]
