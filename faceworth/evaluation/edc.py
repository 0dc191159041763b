"""The error-versus-discard characteristic (EDC, also called ERC), as da/sec's reference implementation computes it.

Scores are similarities. A false non-match is a mated score below the threshold, and a false match a non-mated score
at or above it. Pairs are discarded from the lowest quality up, ties together. A pair's *rank* is the dense rank of its
quality, so every curve is a count by rank instead of a sort of all pairs.
"""

import math
from dataclasses import dataclass

import numpy as np

DISCARD_LIMIT = 0.2  # The pAUC ends here: an application can seldom afford to discard more.
MAX_PLOTTED_DISCARD = 0.5  # Beyond this, few errors remain and the curves are mostly noise.
MIN_REMAINING_PAIRS = 30  # With fewer mated pairs, one error moves a rate by over 3 points.
FNMR_POINT = "fnmr=0.05"
EER_POINT = "eer"
OPERATING_POINTS = (FNMR_POINT, "fmr=0.01", "fmr=0.001", EER_POINT)
_MIN_PAIRS = 100  # At an FNMR of 0.05, they include five errors.
_MIN_FALSE_MATCHES = 10  # With fewer, the threshold of an FMR is mostly noise.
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
        """Return the area under the steps, from a discard fraction of 0 to `limit`."""
        step_edges = np.append(self.discard_fractions, 1)
        step_widths = np.diff(np.minimum(step_edges, limit))
        return float(step_widths @ self.values)

    def downsample_for_plot(self) -> "Curve":
        """Return the steps that apply at the points of a grid up to MAX_PLOTTED_DISCARD."""
        indices = _find_grid_steps(self.discard_fractions, _PLOT_POINTS)
        return Curve(self.discard_fractions[indices], self.values[indices])


@dataclass(frozen=True)
class Comparisons:
    """The scores of a set of pairs, and their ranks under one quality measure."""

    scores: np.ndarray
    ranks: np.ndarray


def rank_qualities(qualities: np.ndarray) -> np.ndarray:
    """Return dense ranks. NaN ranks highest, so that the other image of a pair determines the pair's quality."""
    _, ranks = np.unique(qualities, return_inverse=True)
    return ranks


def compute_error_curve(ranks: np.ndarray, is_error: np.ndarray) -> Curve:
    """Return the error rate of the remaining pairs, against the fraction discarded."""
    has_pairs = np.bincount(ranks) > 0
    pair_counts = _sum_remaining(ranks)[has_pairs]
    error_counts = _sum_remaining(ranks, is_error)[has_pairs]
    discard_fractions = (len(ranks) - pair_counts) / len(ranks)
    return Curve(discard_fractions, error_counts / pair_counts)


def compute_oracle_curve(is_error: np.ndarray) -> Curve:
    """Return the best possible curve, which discards the errors first, one at a time."""
    pair_count = len(is_error)
    error_count = is_error.sum()
    discard_counts = np.arange(min(error_count + 1, pair_count))
    error_rates = (error_count - discard_counts) / (pair_count - discard_counts)
    return Curve(discard_counts / pair_count, error_rates)


def compute_threshold(operating_point: str, *, mated: np.ndarray, non_mated: np.ndarray) -> float:
    """Return the decision threshold before any discard. Raises InsufficientPairsError."""
    _require_pairs(mated, "mated", _MIN_PAIRS)
    if operating_point == EER_POINT:
        _require_pairs(non_mated, "non-mated", _MIN_PAIRS)
        return _compute_eer_threshold(mated=mated, non_mated=non_mated)
    metric, _, rate_text = operating_point.partition("=")
    rate = float(rate_text)
    if metric == "fnmr":
        return float(np.quantile(mated, rate))
    _require_pairs(non_mated, "non-mated", math.ceil(_MIN_FALSE_MATCHES / rate))
    return float(np.quantile(non_mated, 1 - rate))


def compute_d_prime_curve(*, mated: Comparisons, non_mated: Comparisons) -> Curve:
    """Return d′ of the remaining pairs, against the fraction of mated pairs discarded."""
    min_ranks, discard_fractions = _find_grid_ranks(mated)
    with np.errstate(divide="ignore", invalid="ignore"):
        mated_means, mated_variances = _compute_remaining_moments(mated, min_ranks)
        non_mated_means, non_mated_variances = _compute_remaining_moments(non_mated, min_ranks)
        d_primes = (mated_means - non_mated_means) / np.sqrt(mated_variances + non_mated_variances)
    return Curve(discard_fractions, d_primes)


def compute_eer_curve(*, mated: Comparisons, non_mated: Comparisons) -> Curve:
    """Return the equal error rate of the remaining pairs, with the threshold chosen again at each step."""
    min_ranks, discard_fractions = _find_grid_ranks(mated)
    return Curve(discard_fractions, compute_eers(mated=mated, non_mated=non_mated, min_ranks=min_ranks))


def compute_eers(*, mated: Comparisons, non_mated: Comparisons, min_ranks: np.ndarray) -> np.ndarray:
    """Return the equal error rate of the pairs at or above each of `min_ranks`, which ascend from 0."""
    quantile_levels = np.linspace(0, 1, _EER_THRESHOLDS) ** 2
    thresholds = np.unique(np.quantile(mated.scores, quantile_levels, method="lower"))
    fnmr = _compute_fractions_below(mated, min_ranks, thresholds)
    fmr = 1 - _compute_fractions_below(non_mated, min_ranks, thresholds)
    threshold_indices = np.abs(fnmr - fmr).argmin(axis=1)
    mean_rates = (fnmr + fmr) / 2
    return mean_rates[np.arange(len(min_ranks)), threshold_indices]


def _require_pairs(scores: np.ndarray, description: str, min_count: int) -> None:
    """Raise InsufficientPairsError if there are fewer than `min_count` scores."""
    if len(scores) < min_count:
        raise InsufficientPairsError(f"too few pairs: {len(scores):,} {description}, and {min_count:,} are needed")


def _compute_eer_threshold(*, mated: np.ndarray, non_mated: np.ndarray) -> float:
    """Return the score at which the FNMR is nearest to the FMR."""
    mated = np.sort(mated)
    non_mated = np.sort(non_mated)
    candidates = np.concatenate([mated, non_mated[non_mated >= mated[0]]])
    fnmr = np.searchsorted(mated, candidates) / len(mated)
    fmr = 1 - np.searchsorted(non_mated, candidates) / len(non_mated)
    return float(candidates[np.abs(fnmr - fmr).argmin()])


def _compute_remaining_moments(pairs: Comparisons, min_ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of the scores at or above each of `min_ranks`."""
    scores = pairs.scores.astype(np.float64)
    rank_count = min_ranks[-1] + 1
    counts = _sum_remaining(pairs.ranks, None, rank_count)[min_ranks]
    sums = _sum_remaining(pairs.ranks, scores, rank_count)[min_ranks]
    sums_of_squares = _sum_remaining(pairs.ranks, scores**2, rank_count)[min_ranks]
    means = sums / counts
    return means, sums_of_squares / counts - means**2


def _compute_fractions_below(pairs: Comparisons, min_ranks: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the fraction of the remaining scores below each threshold, with a row for each of `min_ranks`.

    A row is NaN if no pair remains.
    """
    all_ranks = np.arange(pairs.ranks.max() + 1)
    steps_by_rank = np.searchsorted(min_ranks, all_ranks, "right") - 1
    steps = steps_by_rank[pairs.ranks]

    bin_count = len(thresholds) + 1
    bins = np.zeros(len(steps), np.int64)
    needs_search = pairs.scores >= thresholds[0]  # Most non-mated scores are below every threshold.
    bins[needs_search] = np.searchsorted(thresholds, pairs.scores[needs_search], "right")

    histogram = np.bincount(steps * bin_count + bins, minlength=len(min_ranks) * bin_count).reshape(-1, bin_count)
    remaining_histogram = sum_to_end(histogram, axis=0)
    cumulative_counts = remaining_histogram.cumsum(axis=1)
    totals = cumulative_counts[:, -1:]
    return cumulative_counts[:, :-1] / np.where(totals > 0, totals, np.nan)


def sum_to_end(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return for each index along `axis` the sum of `values` from that index to the end."""
    return np.flip(np.flip(values, axis).cumsum(axis), axis)


def _sum_remaining(ranks: np.ndarray, weights: np.ndarray | None = None, min_length: int = 0) -> np.ndarray:
    """Return for each rank the sum of `weights` over the pairs at or above it."""
    return sum_to_end(np.bincount(ranks, weights, min_length))


def _find_grid_steps(discard_fractions: np.ndarray, point_count: int) -> np.ndarray:
    """Return the distinct indices of the steps that apply at `point_count` points up to MAX_PLOTTED_DISCARD."""
    grid = np.linspace(0, MAX_PLOTTED_DISCARD, point_count)
    return np.unique(np.searchsorted(discard_fractions, grid, "right") - 1)


def _find_grid_ranks(mated: Comparisons) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest rank that remains at each step of the grid, and the fraction of `mated` that is discarded."""
    discard_fractions = 1 - _sum_remaining(mated.ranks) / len(mated.ranks)
    min_ranks = _find_grid_steps(discard_fractions, _GRID_POINTS)
    min_ranks[0] = 0  # The first step also keeps the non-mated pairs that rank below every mated one.
    return min_ranks, discard_fractions[min_ranks]
