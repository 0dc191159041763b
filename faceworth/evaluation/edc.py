"""The error-versus-discard characteristic (EDC, also called ERC), as da/sec's reference implementation computes it.

Scores are similarities. A false non-match is a mated score below the threshold, and a false match a non-mated score
at or above it. Pairs are discarded from the lowest quality up, ties together. A pair's *rank* is the dense rank of its
quality, so every curve is a count by rank instead of a sort of all pairs.
"""

import math
from dataclasses import dataclass

import numpy as np

DISCARD_LIMIT = 0.2
MAX_PLOTTED_DISCARD = 0.5
OPERATING_POINTS = ("fnmr=0.05", "fmr=0.01", "fmr=0.001", "eer")
_MIN_PAIRS = 100
_MIN_FALSE_MATCHES = 10
_GRID_POINTS = 26  # Of the curves of d′ and the EER: one for every 2% discarded
_PLOT_POINTS = 201  # Finer than a figure resolves
_EER_THRESHOLDS = 4000  # Quantiles of the mated scores, which are densest among the lowest


class InsufficientPairsError(Exception):
    """There are too few pairs to estimate an operating point."""


@dataclass(frozen=True)
class Curve:
    """A step function: `values[i]` applies from `discard_fractions[i]` to the next point."""

    discard_fractions: np.ndarray
    values: np.ndarray

    def compute_area(self, limit: float = DISCARD_LIMIT) -> float:
        return float(np.diff(np.minimum(np.append(self.discard_fractions, 1), limit)) @ self.values)

    def downsample_for_plot(self) -> "Curve":
        grid = np.linspace(0, MAX_PLOTTED_DISCARD, _PLOT_POINTS)
        indices = np.unique(np.searchsorted(self.discard_fractions, grid, "right") - 1)
        return Curve(self.discard_fractions[indices], self.values[indices])


@dataclass(frozen=True)
class Comparisons:
    """The scores of a set of pairs, and their ranks under one quality measure."""

    scores: np.ndarray
    ranks: np.ndarray


def rank_qualities(qualities: np.ndarray) -> np.ndarray:
    """Return dense ranks. NaN ranks highest, so that the other image of a pair determines the pair's quality."""
    return np.unique(qualities, return_inverse=True)[1]


def compute_error_curve(ranks: np.ndarray, is_error: np.ndarray) -> Curve:
    """Return the error rate of the remaining pairs, against the fraction discarded."""
    is_occupied = np.bincount(ranks) > 0
    pair_counts = _sum_remaining(ranks)[is_occupied]
    return Curve((len(ranks) - pair_counts) / len(ranks), _sum_remaining(ranks, is_error)[is_occupied] / pair_counts)


def compute_oracle_curve(is_error: np.ndarray) -> Curve:
    """Return the best possible curve, which discards the errors first, one at a time."""
    discard_counts = np.arange(min(is_error.sum() + 1, len(is_error)))
    return Curve(discard_counts / len(is_error), (is_error.sum() - discard_counts) / (len(is_error) - discard_counts))


def compute_threshold(operating_point: str, *, mated: np.ndarray, non_mated: np.ndarray) -> float:
    """Return the decision threshold before any discard. Raises InsufficientPairsError."""
    metric, _, rate = operating_point.partition("=")
    if len(mated) < _MIN_PAIRS:
        raise InsufficientPairsError(f"too few pairs: {len(mated):,} mated, and {_MIN_PAIRS} are needed")
    if metric == "fnmr":
        return float(np.quantile(mated, float(rate)))
    min_count = math.ceil(_MIN_FALSE_MATCHES / float(rate)) if metric == "fmr" else _MIN_PAIRS
    if len(non_mated) < min_count:
        raise InsufficientPairsError(f"too few pairs: {len(non_mated):,} non-mated, and {min_count:,} are needed")
    if metric == "fmr":
        return float(np.quantile(non_mated, 1 - float(rate)))
    mated = np.sort(mated)
    non_mated = np.sort(non_mated)
    candidates = np.concatenate([mated, non_mated[non_mated >= mated[0]]])
    fnmr = np.searchsorted(mated, candidates) / len(mated)
    fmr = 1 - np.searchsorted(non_mated, candidates) / len(non_mated)
    return float(candidates[np.abs(fnmr - fmr).argmin()])


def compute_d_prime_curve(*, mated: Comparisons, non_mated: Comparisons) -> Curve:
    """Return d′ of the remaining pairs, against the fraction of mated pairs discarded."""
    min_ranks, discard_fractions = _find_grid_ranks(mated)
    means = []
    variances = []
    with np.errstate(divide="ignore", invalid="ignore"):
        for pairs in (mated, non_mated):
            scores = pairs.scores.astype(np.float64)
            count, total, sum_of_squares = (
                _sum_remaining(pairs.ranks, weights, min_ranks[-1] + 1)[min_ranks]
                for weights in (None, scores, scores**2)
            )
            means.append(total / count)
            variances.append(sum_of_squares / count - means[-1] ** 2)
        return Curve(discard_fractions, (means[0] - means[1]) / np.sqrt(variances[0] + variances[1]))


def compute_eer_curve(*, mated: Comparisons, non_mated: Comparisons) -> Curve:
    """Return the equal error rate of the remaining pairs, with the threshold chosen again at each step."""
    min_ranks, discard_fractions = _find_grid_ranks(mated)
    return Curve(discard_fractions, compute_eers(mated=mated, non_mated=non_mated, min_ranks=min_ranks))


def compute_eers(*, mated: Comparisons, non_mated: Comparisons, min_ranks: np.ndarray) -> np.ndarray:
    """Return the equal error rate of the pairs at or above each of `min_ranks`, which ascend from 0."""
    thresholds = np.unique(np.quantile(mated.scores, np.linspace(0, 1, _EER_THRESHOLDS) ** 2, method="lower"))
    bin_count = len(thresholds) + 1
    fractions_below = []
    for pairs in (mated, non_mated):
        steps = np.searchsorted(min_ranks, np.arange(pairs.ranks.max() + 1), "right")[pairs.ranks] - 1
        bins = np.zeros(len(steps), np.int64)
        is_binned = pairs.scores >= thresholds[0]
        bins[is_binned] = np.searchsorted(thresholds, pairs.scores[is_binned], "right")
        counts = np.bincount(steps * bin_count + bins, minlength=len(min_ranks) * bin_count).reshape(-1, bin_count)
        counts = counts[::-1].cumsum(axis=0)[::-1].cumsum(axis=1)
        fractions_below.append(counts[:, :-1] / np.where(counts[:, -1:], counts[:, -1:], np.nan))
    fnmr = fractions_below[0]
    fmr = 1 - fractions_below[1]
    return ((fnmr + fmr) / 2)[np.arange(len(min_ranks)), np.abs(fnmr - fmr).argmin(axis=1)]


def _sum_remaining(ranks: np.ndarray, weights: np.ndarray | None = None, min_length: int = 0) -> np.ndarray:
    """Return for each rank the sum of `weights` over the pairs at or above it."""
    return np.bincount(ranks, weights, min_length)[::-1].cumsum()[::-1]


def _find_grid_ranks(mated: Comparisons) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest rank that remains at each step of the grid, and the fraction of `mated` that is discarded."""
    discard_fractions = 1 - _sum_remaining(mated.ranks) / len(mated.ranks)
    grid = np.linspace(0, MAX_PLOTTED_DISCARD, _GRID_POINTS)
    min_ranks = np.unique(np.searchsorted(discard_fractions, grid, "right") - 1)
    min_ranks[0] = 0
    return min_ranks, discard_fractions[min_ranks]
