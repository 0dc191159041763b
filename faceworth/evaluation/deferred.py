"""An evaluation in two steps, for a caller that runs the quality model itself between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from faceworth.evaluation.image_selection import ImageSelection
from faceworth.evaluation.image_selector import ImageSelector
from faceworth.evaluation.qualities import evaluate_selections
from faceworth.evaluation.results import Evaluation
from faceworth.evaluation.sources import ExternalScores, list_crop_columns
from faceworth.evaluation.training_digest import TrainingDigest
from faceworth.schemas.errors import FaceworthError
from faceworth.storage.run_reader import RunReader


@dataclass(frozen=True)
class DeferredEvaluation:
    """The images that `evaluate --model` would run a model on, and the evaluation of their scores."""

    reader: RunReader
    selections: Sequence[ImageSelection]
    seed: int

    @classmethod
    def select(
        cls, reader: RunReader, *, split: str | None, seed: int, training_digest: TrainingDigest | None = None
    ) -> "DeferredEvaluation":
        """Select the images from the labels alone. The subjects in `training_digest` are left out."""
        digests = [training_digest] if training_digest else []
        columns = list_crop_columns(reader.run)
        selector = ImageSelector(reader, split=split, seed=seed, training_digests=digests, extra_columns=columns)
        return cls(reader, selector.select_images(), seed)

    @cached_property
    def rows(self) -> pa.Table:
        """Each row that needs a score, once and in the run's order, with `_row` and the columns of `read_crops`."""
        columns = ["_row", "dataset", *list_crop_columns(self.reader.run)]
        rows = pa.concat_tables(selection.images.select(columns) for selection in self.selections)
        _, first_indices = np.unique(rows["_row"].to_numpy(), return_index=True)
        return rows.take(first_indices)

    @property
    def row_indices(self) -> np.ndarray:
        """The `_row` of each of `rows`, in ascending order."""
        return self.rows["_row"].to_numpy()

    def evaluate(self, name: str, row_indices: np.ndarray, scores: np.ndarray) -> Evaluation:
        """Evaluate a model's scores beside the run's own qualities.

        Args:
            name: The name of the model's quality in the result.
            row_indices: The `_row` of each score, in any order. Those that are not in `rows` are ignored.
            scores: The model's output.

        Raises:
            FaceworthError: If one of `rows` has no score, or NaN.
        """
        is_needed = np.isin(row_indices, self.row_indices)
        values = np.full(self.row_indices.max(initial=-1) + 1, np.nan)
        values[row_indices[is_needed].astype(np.int64)] = scores[is_needed]
        is_missing = np.isnan(values[self.row_indices])
        if is_missing.any():
            sample_id = self.rows["sample_id"][np.argmax(is_missing)]
            raise FaceworthError(f"{name} has no score for {sample_id} of {self.reader.output_directory}")
        return evaluate_selections(self.reader, self.selections, {name: ExternalScores(values)}, self.seed)
