"""The results of an evaluation."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from faceworth.evaluation.edc import Curve

# The kinds of pairs
PROTOCOL = "protocol"
PROBE_PROBE = "probe-probe"
PROBE_REFERENCE = "probe-reference"

# The names of the baseline curves, which stand beside the qualities' curves
RANDOM_CURVE = "_random"
ORACLE_CURVE = "_best"

type CurveKey = tuple[str, str, str]  # The kind of pairs, the comparator and the metric
type ExclusionCounts = Counter[tuple[str, str]]  # By unit (`probe`, `reference` or `pair`) and reason


@dataclass(frozen=True)
class PartialAuc:
    """The pAUC of one quality measure; lower is better. The field names are the keys of `evaluate --json`.

    If there are too few pairs, `note` says so and the numbers are None.
    """

    quality: str
    comparator: str
    pairs: str
    operating_point: str
    pauc: float | None = None
    pauc_normalised: float | None = None
    pauc_normalised_low: float | None = None  # The 95% interval, from a bootstrap over subjects
    pauc_normalised_high: float | None = None
    best_quality: str | None = None  # The quality with the lowest pAUC on the same errors
    pauc_difference: float | None = None  # `pauc_normalised` minus that of `best_quality`
    pauc_difference_low: float | None = None  # Its 95% interval, with both qualities on the same resamples
    pauc_difference_high: float | None = None
    pauc_random: float | None = None
    pauc_best: float | None = None
    starting_fnmr: float | None = None
    threshold: float | None = None
    note: str | None = None

    def format_value(self) -> str:
        """Return the normalised pAUC with its interval, or a dash."""
        if self.pauc_normalised is None:
            return "-"
        if self.pauc_normalised_low is None:
            return f"{self.pauc_normalised:.3f}"
        return f"{self.pauc_normalised:.3f} [{self.pauc_normalised_low:.2f}, {self.pauc_normalised_high:.2f}]"

    def format_difference(self) -> str:
        """Return the difference from the best quality with its interval, `best`, or a dash."""
        if self.pauc_difference is None:
            return "-"
        if self.quality == self.best_quality:
            return "best"
        if self.pauc_difference_low is None:
            return f"{self.pauc_difference:+.3f}"
        return f"{self.pauc_difference:+.3f} [{self.pauc_difference_low:+.3f}, {self.pauc_difference_high:+.3f}]"


@dataclass(frozen=True)
class QualityThreshold:
    """The effect of accepting only the images with `quality >= min_quality`.

    The field names are the keys of `evaluate --json`, and of a trained model's metadata.

    Attributes:
        quality: The quality's name.
        comparator: The comparator whose errors `fnmr` counts.
        discard: The fraction of the evaluated probes, or of a protocol's images, below `min_quality`.
        min_quality: The lowest accepted quality. The other figures hold for exactly this number.
        fnmr: The fraction of the remaining mated pairs that score below `threshold`.
        pairs: The kind of those pairs.
        threshold: The comparator's decision threshold, which gives an FNMR of 0.05 before any image is discarded.
        mated_count: The number of remaining mated pairs: those of which no image is discarded.
    """

    quality: str
    comparator: str
    discard: float
    min_quality: float
    fnmr: float
    pairs: str
    threshold: float
    mated_count: int

    def format_min_quality(self) -> str:
        """Return the shortest text that parses to exactly `min_quality`."""
        return repr(self.min_quality).removesuffix(".0")


@dataclass
class Evaluation:
    """The result of `faceworth.evaluate`.

    Attributes:
        qualities: The names of the quality measures.
        comparators: The names of the comparators whose errors they predict.
        notes: Remarks on what was left out, on unmatched ids and on sampling.
        edc: One entry for each quality, comparator, kind of pair and operating point.
        curves: (kind of pair, comparator, metric) -> quality -> curve. A metric is `FNMR at <operating point>`,
            `FMR at <operating point>`, `d′` or `EER`.
        scores: (kind of pair, comparator) -> the mated and the non-mated scores.
        image_curves: As `curves`, against the fraction of images discarded.
        exclusions: (`probe`, `reference` or `pair`, reason) -> how many were left out.
        images: The `_row` and `dataset` of the protocol's images, or else of the evaluated probes.
        image_qualities: Quality -> its value for each of `images`, or NaN.
        reference_pair_count: How many of a protocol's mated pairs include a reference.
        thresholds: The effect of several gates, by quality, then `min_quality`, then comparator. They are measured on
            the first of `pair_kinds` that has enough mated pairs.
        source_names: The qualities from `--quality` and `--model`, as opposed to the run's own columns.
    """

    qualities: list[str]
    comparators: list[str]
    notes: list[str] = field(default_factory=list)
    edc: list[PartialAuc] = field(default_factory=list)
    curves: dict[CurveKey, dict[str, Curve]] = field(default_factory=dict)
    scores: dict[tuple[str, str], tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    image_curves: dict[CurveKey, dict[str, Curve]] = field(default_factory=dict)
    exclusions: ExclusionCounts = field(default_factory=Counter)
    images: pa.Table = field(default_factory=lambda: pa.table({}))
    image_qualities: dict[str, np.ndarray] = field(default_factory=dict)
    reference_pair_count: int = 0
    thresholds: list[QualityThreshold] = field(default_factory=list)
    source_names: list[str] = field(default_factory=list)

    @property
    def pair_kinds(self) -> list[str]:
        """Those of `protocol`, `probe-probe` and `probe-reference` that were evaluated."""
        return list(dict.fromkeys(kind for kind, _ in self.scores))

    def describe_pairs(self, pair_kind: str) -> str:
        """Return what a reader must know about one of `pair_kinds`, for a heading."""
        if pair_kind == PROBE_PROBE:
            return "not used to compute the labels"
        if pair_kind == PROBE_REFERENCE:
            return "circular for utilities"
        if self.reference_pair_count > 0:
            return "as listed; circular for utilities"
        return "as listed"

    def get_entries(self, pair_kind: str, operating_point: str) -> list[PartialAuc]:
        """Return the entries of `edc` for one of `pair_kinds` and one operating point."""
        return [entry for entry in self.edc if entry.pairs == pair_kind and entry.operating_point == operating_point]

    def get_pauc_table(self, pair_kind: str) -> dict[str, list[PartialAuc]]:
        """Return each quality's entries for one of `pair_kinds`, with the best quality first."""
        return group_by_quality(entry for entry in self.edc if entry.pairs == pair_kind)


def group_by_quality(entries: Iterable[PartialAuc]) -> dict[str, list[PartialAuc]]:
    """Return each quality's `entries`, with the lowest sum of normalised pAUCs first."""
    groups: dict[str, list[PartialAuc]] = {}
    for entry in entries:
        groups.setdefault(entry.quality, []).append(entry)
    ranked_qualities = sorted(groups, key=lambda quality: _sum_normalised_paucs(groups[quality]))
    return {quality: groups[quality] for quality in ranked_qualities}


def _sum_normalised_paucs(entries: Iterable[PartialAuc]) -> float:
    return sum(entry.pauc_normalised for entry in entries if entry.pauc_normalised is not None)
