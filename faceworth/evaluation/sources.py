"""The qualities that are not columns of the evaluated run: other algorithms' scores, and quality models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from faceworth.evaluation.training_digest import TrainingDigest
from faceworth.schemas.run import Run
from faceworth.storage.run_reader import list_digest_columns


class QualitySource(Protocol):
    """What an evaluation needs of a `--quality` or a `--model`."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of its results must know."""

    @property
    def training_digest(self) -> TrainingDigest | None:
        """The subjects that it was trained on, if they are known."""

    def compute_qualities(self, rows: pa.Table) -> np.ndarray:
        """Return the score of each row of labels, or NaN."""


@dataclass(frozen=True)
class ExternalScores:
    """Scores that were computed elsewhere, matched to a run's rows."""

    values: np.ndarray  # For each row of the run; NaN if it has no score
    notes: tuple[str, ...] = ()
    training_digest: TrainingDigest | None = None

    def compute_qualities(self, rows: pa.Table) -> np.ndarray:
        """Return the score of each `_row`."""
        return self.values[rows["_row"].to_numpy()]


@dataclass(frozen=True)
class ModelScores:
    """A quality model, which is run on the evaluated images only."""

    predict: Callable[[pa.Table], np.ndarray]
    notes: tuple[str, ...] = ()
    training_digest: TrainingDigest | None = None

    def compute_qualities(self, rows: pa.Table) -> np.ndarray:
        """Run the model on the crop of each row."""
        return self.predict(rows)


def list_crop_columns(run: Run) -> list[str]:
    """Return the columns that a model needs, besides `dataset`, to read the crop of a row."""
    return ["sample_id", "uri", "box", "landmarks", *list_digest_columns(run)]
