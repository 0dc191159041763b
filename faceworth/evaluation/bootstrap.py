"""Confidence intervals of the normalised pAUC, from resampling subjects: one subject's pairs are not independent."""

import numpy as np

from faceworth.evaluation.edc import DISCARD_LIMIT

_RESAMPLE_COUNT = 400  # Ten resamples lie beyond each end of a 95% interval.
_MAX_GROUPS = 512  # Bounds the matrix of counts. Random groups of subjects are as independent as subjects.
_STEP_COUNT = 160  # Of the grid of ranks, which ends at twice the discard limit
_INTERVAL_QUANTILES = (0.025, 0.975)


class SubjectBootstrap:
    """One set of resamples of the subjects of some mated pairs. Beyond 512 subjects, random groups are resampled."""

    def __init__(self, pair_subjects: np.ndarray, seed: int) -> None:
        random = np.random.default_rng(seed)
        subjects, indices = np.unique(pair_subjects, return_inverse=True)
        self._group_count = max(min(len(subjects), _MAX_GROUPS), 1)
        self._groups = random.permutation(len(subjects))[indices] % self._group_count
        probabilities = np.full(self._group_count, 1 / self._group_count)
        resamples = random.multinomial(self._group_count, probabilities, _RESAMPLE_COUNT)
        self._weights = np.vstack([np.ones(self._group_count), resamples]).astype(np.float32)  # Row 0 is the sample.

    def resample_deviations(self, ranks: np.ndarray, is_error: np.ndarray) -> np.ndarray:
        """Return each resample's normalised pAUC minus the sample's, at a fixed threshold.

        Every call uses the same resamples, so the results of two qualities are paired. Resamples without an error are
        omitted, and there are none of a single subject.
        """
        if self._group_count < 2:
            return np.zeros(0)
        rank_counts = np.bincount(ranks)
        fractions_below = (np.cumsum(rank_counts) - rank_counts) / len(ranks)
        steps = np.minimum(fractions_below * _STEP_COUNT / (2 * DISCARD_LIMIT), _STEP_COUNT).astype(int)[ranks]
        pair_counts = self._count_remaining(self._groups, steps)
        error_counts = self._count_remaining(self._groups[is_error], steps[is_error])
        has_errors = error_counts[:, 0] > 0
        pair_counts = pair_counts[has_errors]
        rates = error_counts[has_errors] / np.maximum(pair_counts, 1)
        discards = np.minimum(1 - pair_counts / pair_counts[:, :1], DISCARD_LIMIT)
        areas = (np.diff(discards, append=DISCARD_LIMIT) * rates).sum(axis=1) / (rates[:, 0] * DISCARD_LIMIT)
        return areas[1:] - areas[0]

    def _count_remaining(self, groups: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return for each resample and step of the grid the number of pairs at or above that step."""
        column_count = _STEP_COUNT + 1
        counts = np.bincount(groups * column_count + steps, minlength=self._group_count * column_count)
        resampled_counts = self._weights @ counts.reshape(-1, column_count).astype(np.float32)
        return resampled_counts[:, ::-1].cumsum(axis=1)[:, ::-1]


def compute_interval(estimate: float, deviations: np.ndarray) -> tuple[float, float] | tuple[None, None]:
    """Return the 95% percentile interval, widened to contain `estimate`. Its ends are None without resamples."""
    if len(deviations) == 0:
        return None, None
    low, high = np.quantile(deviations, _INTERVAL_QUANTILES).tolist()
    return estimate + min(low, 0), estimate + max(high, 0)
