"""Confidence intervals of the normalised pAUC, from resampling subjects: one subject's pairs are not independent."""

import numpy as np

from faceworth.evaluation.edc import DISCARD_LIMIT, sum_to_end

_RESAMPLE_COUNT = 400  # Ten resamples lie beyond each end of a 95% interval.
_MAX_GROUPS = 512  # Bounds the matrix of counts. Random groups of subjects are as independent as subjects.
_GRID_LIMIT = 2 * DISCARD_LIMIT  # A resample may reach the discard limit at a higher rank than the sample does.
_STEP_COUNT = 160  # Of the grid of ranks: one for each 0.25% of the pairs
_INTERVAL_QUANTILES = (0.025, 0.975)


class SubjectBootstrap:
    """One set of resamples of the subjects of some mated pairs. Beyond 512 subjects, random groups are resampled."""

    def __init__(self, pair_subjects: np.ndarray, seed: int) -> None:
        random = np.random.default_rng(seed)
        subjects, subject_indices = np.unique(pair_subjects, return_inverse=True)
        self._group_count = int(np.clip(len(subjects), 1, _MAX_GROUPS))
        subject_groups = random.permutation(len(subjects)) % self._group_count
        self._pair_groups = subject_groups[subject_indices]

        probabilities = np.full(self._group_count, 1 / self._group_count)
        resample_weights = random.multinomial(self._group_count, probabilities, _RESAMPLE_COUNT)
        sample_weights = np.ones(self._group_count)
        self._weights = np.vstack([sample_weights, resample_weights]).astype(np.float32)

    def resample_deviations(self, ranks: np.ndarray, is_error: np.ndarray) -> np.ndarray:
        """Return each resample's normalised pAUC minus the sample's, at a fixed threshold.

        Every call uses the same resamples, so the results of two qualities are paired. Resamples without an error are
        omitted, and there are none of a single subject.
        """
        if self._group_count < 2:
            return np.zeros(0)
        steps = _assign_grid_steps(ranks)
        pair_counts = self._count_remaining(self._pair_groups, steps)
        error_counts = self._count_remaining(self._pair_groups[is_error], steps[is_error])
        has_errors = error_counts[:, 0] > 0
        areas = _compute_normalised_areas(pair_counts[has_errors], error_counts[has_errors])
        sample_area = areas[0]
        return areas[1:] - sample_area

    def _count_remaining(self, groups: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the number of pairs at or above each step, with a row for the sample and one for each resample."""
        column_count = _STEP_COUNT + 1
        flat_counts = np.bincount(groups * column_count + steps, minlength=self._group_count * column_count)
        group_counts = flat_counts.reshape(-1, column_count).astype(np.float32)
        return sum_to_end(self._weights @ group_counts, axis=1)


def compute_interval(estimate: float, deviations: np.ndarray) -> tuple[float, float] | tuple[None, None]:
    """Return the 95% percentile interval, widened to contain `estimate`. Its ends are None without resamples."""
    if len(deviations) == 0:
        return None, None
    low, high = np.quantile(deviations, _INTERVAL_QUANTILES).tolist()
    return estimate + min(low, 0), estimate + max(high, 0)


def _assign_grid_steps(ranks: np.ndarray) -> np.ndarray:
    """Return each pair's step of the grid, from the fraction of pairs with a lower rank."""
    rank_counts = np.bincount(ranks)
    fractions_below = (np.cumsum(rank_counts) - rank_counts) / len(ranks)
    steps_by_rank = np.minimum(fractions_below * _STEP_COUNT / _GRID_LIMIT, _STEP_COUNT).astype(int)
    return steps_by_rank[ranks]


def _compute_normalised_areas(pair_counts: np.ndarray, error_counts: np.ndarray) -> np.ndarray:
    """Return the normalised pAUC of each row of the numbers of pairs and errors that remain at each step."""
    error_rates = error_counts / np.maximum(pair_counts, 1)
    discard_fractions = np.minimum(1 - pair_counts / pair_counts[:, :1], DISCARD_LIMIT)
    step_widths = np.diff(discard_fractions, append=DISCARD_LIMIT)
    areas = (step_widths * error_rates).sum(axis=1)
    random_areas = error_rates[:, 0] * DISCARD_LIMIT
    return areas / random_areas
