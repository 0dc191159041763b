"""The interface of the images that qualities are evaluated on: those of a run's subjects, or of a protocol."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from faceworth.evaluation.pairs import PairSet
from faceworth.evaluation.results import ExclusionCounts
from faceworth.storage.run_reader import RunReader


@dataclass(frozen=True)
class ImageSelection(ABC):
    """Some rows of a run, and the pairs between them.

    Attributes:
        images: The rows, with `_row` and the columns that the qualities are computed from.
        exclusions: How many other rows or pairs were left out, by unit and reason.
        notes: What a reader of the results must know about the selection.
        reference_pair_count: How many of a protocol's mated pairs include a reference.
    """

    images: pa.Table
    exclusions: ExclusionCounts
    notes: list[str]
    reference_pair_count: int

    @property
    @abstractmethod
    def gated_indices(self) -> np.ndarray:
        """The indices of the `images` that a quality gate applies to."""

    @abstractmethod
    def select_qualities(self, qualities: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[str]]:
        """Return the `qualities` that have a value for enough of the `images` to be ranked, and notes on the others."""

    @abstractmethod
    def score_pairs(self, reader: RunReader, seed: int) -> Iterator[PairSet]:
        """Yield each comparator's scores of each kind of pairs. The kind that best predicts new data comes first."""
