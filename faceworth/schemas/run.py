"""run.json: the record of a finished run. The field names are part of the storage format."""

import math
from dataclasses import dataclass, field
from typing import Any

from faceworth.schemas.job import Input

FORMAT_VERSION = 3


@dataclass(frozen=True)
class Calibration:
    """One comparator's score statistics, which determine its utilities and their scale."""

    mated_count: int
    mated_mean: float
    mated_variance: float
    non_mated_count: int
    non_mated_mean: float
    non_mated_variance: float
    lowest_utility: float
    highest_utility: float
    d_prime: float

    @property
    def combined_std(self) -> float:
        """The denominator of d′ and of every utility: the square root of the sum of both variances."""
        return math.sqrt(self.mated_variance + self.non_mated_variance)


@dataclass(frozen=True)
class Run:
    """The contents of run.json, which docs/output.md describes. Nested JSON objects are dictionaries."""

    format_version: int
    id: str
    fingerprint: str
    finished: str
    versions: dict[str, str]
    options: dict[str, Any]
    inputs: list[dict[str, Any]]
    detector: dict[str, Any]
    comparators: dict[str, dict[str, Any]]
    on_top: dict[str, dict[str, Any]]
    device: str
    precision: str
    calibration: dict[str, Calibration]
    counts: dict[str, Any]
    tables: dict[str, str]
    # Format 1 has none of these.
    notes: list[str] = field(default_factory=list)
    checksums: dict[str, str] = field(default_factory=dict)
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    corrections: dict[str, int] = field(default_factory=dict)  # From `count_corrections`; empty without a table

    @property
    def has_corrections(self) -> bool:
        """Whether the run has stored at least one row of `--corrections`."""
        return any(self.corrections.values())

    @property
    def sources(self) -> list[Input]:
        """`inputs` as typed values."""
        return [Input(**fields) for fields in self.inputs]

    @property
    def has_images(self) -> bool:
        """False for a run on given embeddings."""
        return self.sources[0].has_images

    @property
    def has_labels(self) -> bool:
        """False for the output of `score`."""
        return self.options.get("command") != "score"

    @property
    def rows_directory(self) -> str:
        """The subdirectory of the output that has one row for each image."""
        return "labels" if self.has_labels else "qualities"

    @property
    def variant_count(self) -> int:
        """The number of rows that `--augment` added."""
        return self.counts.get("variants", 0)

    @property
    def variant_columns(self) -> list[str]:
        """The columns that `find_variants` needs, if the run has any variant."""
        return ["source_sample_id"] if self.variant_count else []

    @property
    def labelled_count(self) -> int:
        """The number of rows with a label, variants included."""
        return sum(self.counts["band"].values())

    @property
    def dimensions(self) -> dict[str, int]:
        """The embedding dimension of each comparator."""
        return {name: comparator["width"] for name, comparator in self.comparators.items()}
